"""Turning text into ids: by bytes, by characters, or with a Hugging Face tokenizer."""

import json
import operator
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np

from batchloom.datasets.language_model.vocabulary import (
    END_OF_DOCUMENT,
    Vocabulary,
    byte_vocabulary,
    tokenizers_library,
)
from batchloom.errors import DataError
from batchloom.formats.paths import decode_text

_CONTEXT = 64  # characters
_LONGEST_UNCUT = 2**20
# Where no tokenizer's pieces reach across, best first: before a space between words, and at the start of a line.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))


class Example(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray  # true for the tokens to learn


class Encoder(ABC):
    """`eos` is the id that ends each document, or None if they are not separated."""

    eos: int | None

    @abstractmethod
    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one text that comes in pieces. Where it was cut makes no difference."""

    def documents(self, texts: list[str]) -> Iterator[np.ndarray]:
        """The ids of each of many short texts."""
        return (np.concatenate([*self.stream([text])]) for text in texts)

    def pair(self, prompt: str, response: str) -> tuple[np.ndarray, int]:
        """The ids of both with nothing between, and how many of them are the prompt's."""
        prompt_ids, response_ids = self.documents([prompt, response])
        return np.concatenate([prompt_ids, response_ids]), len(prompt_ids)

    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """Complete once all the text was seen."""


class ByteEncoder(Encoder):
    def __init__(self, separate: bool) -> None:
        self.eos = 256 if separate else None

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def vocabulary(self) -> Vocabulary:
        tokens = byte_vocabulary("").tokens + (END_OF_DOCUMENT,) * (self.eos is not None)
        return Vocabulary("", len(tokens), 0, tokens)


class CharacterEncoder(Encoder):
    """Numbers the characters in order of first appearance."""

    def __init__(self, separate: bool) -> None:
        self.eos = 0 if separate else None
        self._tokens = [END_OF_DOCUMENT] * separate
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        for piece in pieces:
            points = np.frombuffer(piece.encode("utf-32-le"), "<u4")
            for point in dict.fromkeys(points[self._ids[points] < 0].tolist()):
                self._ids[point] = len(self._tokens)
                self._tokens.append(chr(point).encode())
            yield self._ids[points]

    def vocabulary(self) -> Vocabulary:
        return Vocabulary("", len(self._tokens), 0, tuple(self._tokens))


class HuggingFaceEncoder(Encoder):
    """`name` is a model on the Hugging Face Hub, a folder with a `tokenizer.json`, or that file."""

    def __init__(self, name: str, separate: bool, eos_token: str | None) -> None:
        library, path = tokenizers_library(), _tokenizer_file(name, "tokenizer.json")
        if path is None:
            raise DataError(f"--tokenizer {name!r} has no tokenizer.json. Save one with `save_pretrained`.")
        try:
            with open(path, "rb") as stream:
                self._tokenizer = library.Tokenizer.from_str(decode_text(stream.read()))
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"{path}: it is not a tokenizer that `tokenizers` can read ({error}).") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.eos = None
        if separate:
            token = eos_token or _configured_eos(name, self._tokenizer)
            self.eos = None if token is None else self._tokenizer.token_to_id(token)
            if self.eos is None:
                cause = f"has no token {token!r}" if token else "names no token that ends a document"
                raise ValueError(f"The tokenizer {name!r} {cause}. Choose one with --eos-token.")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        context = ""
        for text in _between_words(pieces):
            # Some tokenizers mark the start of a text, so it is shown what came before.
            known, ids = self._encode(context), self._encode(context + text)
            yield np.array(ids[len(known) :] if ids[: len(known)] == known else self._encode(text), np.uint32)
            context = text[-_CONTEXT:]

    def documents(self, texts: list[str]) -> Iterator[np.ndarray]:
        return (np.array(each.ids, np.uint32) for each in self._tokenizer.encode_batch(texts, add_special_tokens=False))

    def pair(self, prompt: str, response: str) -> tuple[np.ndarray, int]:
        """The prompt keeps the ids that it has alone, as when a model is asked, unless that would change the text."""
        prompt_ids = self._encode(prompt)
        joined = self._encode(prompt + response)
        shared = shared_length(prompt_ids, joined)
        if shared < len(prompt_ids):  # a token reaches across
            apart = prompt_ids + self._encode(response)
            # Tokenizers that mark the start of a text would put a space between.
            if self._tokenizer.decode(apart) == self._tokenizer.decode(joined):
                return np.array(apart, np.uint32), len(prompt_ids)
        return np.array(joined, np.uint32), shared

    def follow(self, tokenizer: Any) -> None:
        """Take the vocabulary of a tokenizer that transformers loaded, if its config has added tokens."""
        if tokenizer.get_vocab() != self._tokenizer.get_vocab():
            self._tokenizer = tokenizer

    def vocabulary(self) -> Vocabulary:
        return Vocabulary("", max(self._tokenizer.get_vocab().values()) + 1, 0, tokenizer=self._tokenizer.to_str())


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the start that both have."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _between_words(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        rest += piece
        cut = next(chain((match.end() for pattern in _CUTS if (match := pattern.match(rest))), [0]))
        if cut := cut or len(rest) * (len(rest) > _LONGEST_UNCUT):
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _tokenizer_file(name: str, file: str) -> str | None:
    path = os.path.expanduser(name)
    if os.path.isfile(path) and file == "tokenizer.json":
        return path
    if os.path.exists(path):
        path = os.path.join(path if os.path.isdir(path) else os.path.dirname(path), file)
        return path if os.path.isfile(path) else None
    if name.endswith(".json"):
        raise DataError(f"{name}: there is no such file. Check --tokenizer.")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise ImportError("A tokenizer from the Hugging Face Hub needs `pip install huggingface-hub`.") from None
    try:
        return hf_hub_download(name, file)
    except Exception as error:  # its HTTP client's errors share no base with its own
        if file != "tokenizer.json" and isinstance(error, EntryNotFoundError):
            return None
        raise DataError(
            f"--tokenizer {name!r} is not 'chars', 'bytes' or a path, and its {file} cannot be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200})."
        ) from None


def _configured_eos(name: str, tokenizer: Any) -> str | None:
    for file, key in (("tokenizer_config.json", "eos_token"), ("config.json", "eos_token_id")):
        if path := _tokenizer_file(name, file):
            try:
                with open(path, "rb") as stream:
                    value = json.loads(decode_text(stream.read())).get(key)
            except (ValueError, AttributeError) as error:
                raise DataError(f"{path}: it is not a JSON object ({error}). Repair it, or set --eos-token.") from None
            value = value.get("content") if isinstance(value, dict) else value
            if isinstance(value, str):
                return value
            if isinstance(value, int) and 0 <= value < tokenizer.get_vocab_size():
                return tokenizer.id_to_token(value)
    return None
