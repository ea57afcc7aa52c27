"""Turning text into ids: by bytes, by characters, or with a Hugging Face tokenizer from the Hub or a disk."""

import json
import operator
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.language_model.vocabulary import BYTE_TOKENS, Vocabulary, import_tokenizers
from batchloom.errors import DataError
from batchloom.storage.list_files import decode_text

BUILT_IN_TOKENIZERS = ("chars", "bytes")

_END_OF_DOCUMENT = b"<|endoftext|>"  # the text of the id that the built-in tokenizers end documents with
_UNSEEN = -1  # the id of a character that has not come yet
_CONTEXT_CHARACTERS = 64  # of the text before a piece, which a Hugging Face tokenizer is shown along with it
_MAX_UNCUT_CHARACTERS = 2**20  # a longer text with no safe cut is cut anyway, to bound the memory
# Each matches up to the last place that no token reaches across. The first that matches is used.
_SAFE_CUTS = (
    re.compile(r".*\S(?= \S)", re.DOTALL),  # before a space between words
    re.compile(r".*\S\n(?=\w)", re.DOTALL),  # at the start of a line
)

_TOKENIZER_FILE = "tokenizer.json"
# The files and keys that may name the token that ends a document, in the order in which they are tried.
_EOS_SETTINGS = (("tokenizer_config.json", "eos_token"), ("config.json", "eos_token_id"))


class TokenizedExample(NamedTuple):
    """The ids of one example, and which of them a model is to learn."""

    ids: np.ndarray
    mask: np.ndarray  # true for the tokens to learn
    notes: Collection[str] = ()  # sentences for the user, without their full stops


class Encoder(ABC):
    """Turns text into ids, and adds no special ones.

    Attributes:
        eos: The id that the caller is to put after each document, or None if documents are not separated.
    """

    eos: int | None

    @abstractmethod
    def encode_stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one text that comes in pieces. Where it was cut makes no difference."""

    def encode_batch(self, texts: list[str]) -> Iterator[np.ndarray]:
        """The ids of each of many short texts."""
        for text in texts:
            yield np.concatenate(list(self.encode_stream([text])))

    def encode_pair(self, prompt: str, response: str) -> tuple[np.ndarray, int]:
        """The ids of both with nothing between, and how many of them are the prompt's."""
        prompt_ids, response_ids = self.encode_batch([prompt, response])
        return np.concatenate([prompt_ids, response_ids]), len(prompt_ids)

    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """The vocabulary, which is complete only once all the text was encoded."""


def make_encoder(name: str, *, separate: bool, eos_token: str | None) -> Encoder:
    """The encoder for `--tokenizer`. With `separate`, it has an id that ends documents."""
    if name not in BUILT_IN_TOKENIZERS:
        return HuggingFaceEncoder(name, separate=separate, eos_token=eos_token)
    if eos_token:
        raise ValueError(
            f"--eos-token is for Hugging Face tokenizers. With {name!r}, documents end in an id of their own."
        )
    return CharacterEncoder(separate) if name == "chars" else ByteEncoder(separate)


class ByteEncoder(Encoder):
    """Takes the bytes of UTF-8 for the ids. The end of a document is the id after those."""

    def __init__(self, separate: bool) -> None:
        self.eos = len(BYTE_TOKENS) if separate else None

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for piece in pieces:
            yield np.frombuffer(piece.encode(), np.uint8)

    def vocabulary(self) -> Vocabulary:
        tokens = BYTE_TOKENS if self.eos is None else (*BYTE_TOKENS, _END_OF_DOCUMENT)
        return Vocabulary(path="", size=len(tokens), first_id=0, tokens=tokens)


class CharacterEncoder(Encoder):
    """Numbers the characters in order of first appearance. The end of a document is the id before those."""

    def __init__(self, separate: bool) -> None:
        self.eos = 0 if separate else None
        self._tokens = [_END_OF_DOCUMENT] if separate else []
        self._ids_by_code_point = np.full(sys.maxunicode + 1, _UNSEEN, np.int32)

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for piece in pieces:
            code_points = np.frombuffer(piece.encode("utf-32-le"), "<u4")
            unseen = code_points[self._ids_by_code_point[code_points] == _UNSEEN]
            for code_point in dict.fromkeys(unseen.tolist()):  # each once, in order
                self._ids_by_code_point[code_point] = len(self._tokens)
                self._tokens.append(chr(code_point).encode())
            yield self._ids_by_code_point[code_points]

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(path="", size=len(self._tokens), first_id=0, tokens=tuple(self._tokens))


class HuggingFaceEncoder(Encoder):
    """Uses a tokenizer of Hugging Face's. `name` is a model on the Hub, a `tokenizer.json`, or its folder."""

    def __init__(self, name: str, *, separate: bool, eos_token: str | None) -> None:
        self._tokenizer = _load_tokenizer(name)
        self.eos = self._find_eos(name, eos_token) if separate else None

    def _find_eos(self, name: str, eos_token: str | None) -> int:
        token = eos_token if eos_token else _configured_eos_token(name, self._tokenizer)
        eos = None if token is None else self._tokenizer.token_to_id(token)
        if eos is None:
            cause = f"has no token {token!r}" if token else "names no token that ends a document"
            raise ValueError(f"The tokenizer {name!r} {cause}. Choose one with --eos-token.")
        return eos

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        context = ""
        for text in _recut_between_words(pieces):
            yield np.array(self._encode_after(context, text), np.uint32)
            context = text[-_CONTEXT_CHARACTERS:]

    def _encode_after(self, context: str, text: str) -> list[int]:
        """The ids of `text` where it follows `context`. Some tokenizers would else mark it as the start of a text."""
        context_ids = self._encode(context)
        joined_ids = self._encode(context + text)
        if joined_ids[: len(context_ids)] == context_ids:
            return joined_ids[len(context_ids) :]
        return self._encode(text)

    def encode_batch(self, texts: list[str]) -> Iterator[np.ndarray]:
        for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False):
            yield np.array(encoding.ids, np.uint32)

    def encode_pair(self, prompt: str, response: str) -> tuple[np.ndarray, int]:
        """The prompt keeps the ids that it has alone, as when a model is asked, unless that would change the text."""
        prompt_ids = self._encode(prompt)
        joined_ids = self._encode(prompt + response)
        shared_length = common_prefix_length(prompt_ids, joined_ids)
        if shared_length < len(prompt_ids):  # a token reaches from the prompt into the response
            separate_ids = prompt_ids + self._encode(response)
            # Tokenizers that mark the start of a text would put a space between the two.
            if self._tokenizer.decode(separate_ids) == self._tokenizer.decode(joined_ids):
                return np.array(separate_ids, np.uint32), len(prompt_ids)
        return np.array(joined_ids, np.uint32), shared_length

    def adopt_added_tokens(self, tokenizer: Any) -> None:
        """Switch to the same tokenizer as transformers loaded it, if its config has added tokens to the vocabulary."""
        if tokenizer.get_vocab() != self._tokenizer.get_vocab():
            self._tokenizer = tokenizer

    def vocabulary(self) -> Vocabulary:
        largest_id = max(self._tokenizer.get_vocab().values())
        return Vocabulary(path="", size=largest_id + 1, first_id=0, tokenizer_json=self._tokenizer.to_str())


def common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    matches = map(operator.eq, left, right)
    return len(list(takewhile(bool, matches)))


def _load_tokenizer(name: str) -> Any:
    """A `tokenizers.Tokenizer` that neither truncates nor pads."""
    tokenizers = import_tokenizers()
    path = _find_tokenizer_file(name, _TOKENIZER_FILE)
    if path is None:
        raise DataError(f"--tokenizer {name!r} has no tokenizer.json. Save one with `save_pretrained`.")
    try:
        with open(path, "rb") as stream:
            tokenizer = tokenizers.Tokenizer.from_str(decode_text(stream.read()))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path}: it is not a tokenizer that `tokenizers` can read ({error}).") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _recut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only where no token reaches across."""
    pending = ""
    for piece in pieces:
        pending += piece
        cut = _last_safe_cut(pending)
        if cut:
            yield pending[:cut]
            pending = pending[cut:]
    yield pending


def _last_safe_cut(text: str) -> int:
    """How many characters can be tokenized without seeing what follows. 0 means to wait for more."""
    for pattern in _SAFE_CUTS:
        if match := pattern.match(text):
            return match.end()
    return len(text) if len(text) > _MAX_UNCUT_CHARACTERS else 0


def _find_tokenizer_file(name: str, file: str) -> str | None:
    """The local path of one of the tokenizer's files, downloaded if need be. None if it has no such file."""
    path = os.path.expanduser(name)
    if os.path.isfile(path) and file == _TOKENIZER_FILE:
        return path
    if os.path.exists(path):
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        path = os.path.join(folder, file)
        return path if os.path.isfile(path) else None
    if name.endswith(".json"):
        raise DataError(f"{name}: there is no such file. Check --tokenizer.")
    return _download(name, file)


def _configured_eos_token(name: str, tokenizer: Any) -> str | None:
    """The token that ends a document, if the config files of the tokenizer `name` give it as text or as an id."""
    for file, key in _EOS_SETTINGS:
        path = _find_tokenizer_file(name, file)
        if path is None:
            continue
        value = _read_setting(path, key)
        if isinstance(value, dict):  # a token with its options
            value = value.get("content")
        if isinstance(value, str):
            return value
        if isinstance(value, int) and 0 <= value < tokenizer.get_vocab_size():
            return tokenizer.id_to_token(value)
    return None


def generation_stop_ids(name: str) -> list[int]:
    """The ids at which the model of the tokenizer `name` stops generating, if its files say."""
    path = _find_tokenizer_file(name, "generation_config.json")
    value = None if path is None else _read_setting(path, "eos_token_id")
    return [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]


def _read_setting(path: str, key: str) -> Any:
    try:
        with open(path, "rb") as stream:
            return json.loads(decode_text(stream.read())).get(key)
    except (ValueError, AttributeError) as error:
        raise DataError(f"{path}: it is not a JSON object ({error}). Repair or remove it.") from None


def _download(name: str, file: str) -> str | None:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise ImportError("A tokenizer from the Hugging Face Hub needs `pip install huggingface-hub`.") from None

    try:
        return hf_hub_download(name, file)
    except Exception as error:  # its HTTP client's errors share no base with its own
        if file != _TOKENIZER_FILE and isinstance(error, EntryNotFoundError):
            return None
        first_line = str(error).strip().partition("\n")[0]
        raise DataError(
            f"--tokenizer {name!r} is not 'chars', 'bytes' or a path, and its {file} cannot be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}: {first_line:.200})."
        ) from None
