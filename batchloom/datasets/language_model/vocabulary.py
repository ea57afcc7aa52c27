"""What a token file says of its ids, in its attributes or in a JSON file beside it."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchloom.errors import DataError
from batchloom.sizes import MIB
from batchloom.storage.files import optional_file
from batchloom.storage.list_files import decode_text
from batchloom.storage.locations import with_suffix
from batchloom.storage.store import peek

# The attributes and the arrays of the files that `batchloom tokenize` writes.
FORMAT_KEY = "batchloom_format"
FORMAT_VERSION = 1
EOS_KEY = "eos_token_id"
MASK_SUFFIX = "_mask"
OFFSETS_SUFFIX = "_offsets"  # of the array that says where each example starts, and then where the last one ends

IGNORED_LABEL = -100  # what torch's cross entropy, and so Hugging Face's models, pass over
BYTE_TOKENS = tuple(bytes([value]) for value in range(256))

_MAX_JSON_BYTES = 64 * MIB  # a larger JSON file beside the tokens is not taken for their vocabulary
_MAX_VOCAB_SIZE = 2**32
# Any quotes count, so that a vocabulary with broken syntax is reported instead of being passed over.
_VOCABULARY_KEYS = re.compile(r"""["'“](idx_to_token|token_to_idx|vocab_size)["'”]""")
# torch-rnn's bytes mode writes a byte from 128 to 255 as its number in brackets.
_ESCAPED_BYTE = re.compile(r"\[(12[89]|1[3-9]\d|2[0-4]\d|25[0-5])\]")

TokenTable = list[tuple[int, bytes]]  # each id with its token, sorted


@dataclass(frozen=True)
class Vocabulary:
    """`size` consecutive ids from `first_id` on, and their text. If only their number is known, `first_id` is None."""

    path: str  # of the file that it came from, for messages
    size: int
    first_id: int | None = None
    tokens: tuple[bytes, ...] = field(default=(), repr=False)  # as UTF-8
    tokenizer_json: str = field(default="", repr=False)  # of a Hugging Face tokenizer, instead of `tokens`

    def size_after(self, shift: int) -> int:
        """One more than the largest id, once `shift` is taken from each."""
        if self.first_id is None:
            return self.size
        return self.first_id + self.size - shift

    def decode(self, stored_ids: Sequence[int]) -> str:
        first_id = 0 if self.first_id is None else self.first_id
        for stored_id in stored_ids:
            if not first_id <= stored_id < first_id + self.size:
                raise ValueError(f"The vocabulary of {self.path} has no id {stored_id}.")

        indices = [stored_id - first_id for stored_id in stored_ids]
        if self.tokenizer_json:
            return _tokenizer_from(self.tokenizer_json).decode(indices, skip_special_tokens=False)
        return b"".join(self.tokens[index] for index in indices).decode(errors="replace")


@functools.lru_cache(maxsize=1)
def _tokenizer_from(tokenizer_json: str) -> Any:
    return import_tokenizers().Tokenizer.from_str(tokenizer_json)


def import_tokenizers() -> Any:
    """Hugging Face's `tokenizers`, which is optional."""
    try:
        import tokenizers
    except ImportError:
        raise ImportError("A Hugging Face tokenizer needs `pip install tokenizers huggingface-hub`.") from None
    return tokenizers


def byte_vocabulary(path: str) -> Vocabulary:
    """The vocabulary of a text file whose bytes are its ids."""
    return Vocabulary(path, size=len(BYTE_TOKENS), first_id=0, tokens=BYTE_TOKENS)


def widest_vocabulary(vocabularies: Iterable[Vocabulary | None]) -> Vocabulary | None:
    """The one that covers all the others. Files in which an id means different things are refused."""
    widest = None
    for vocabulary in vocabularies:
        if vocabulary is None:
            continue
        if widest is not None and _conflict(widest, vocabulary):
            raise DataError(
                f"{vocabulary.path}: its vocabulary differs from that of {widest.path}, so one id would mean two "
                "tokens. Tokenize the texts in one run, or with one tokenizer."
            )
        if widest is None or _preference(vocabulary) > _preference(widest):
            widest = vocabulary
    return widest


def _preference(vocabulary: Vocabulary) -> tuple[bool, int]:
    """A vocabulary that has its tokens comes before a bare size, and then the larger comes first."""
    return vocabulary.first_id is not None, vocabulary.size


def _conflict(left: Vocabulary, right: Vocabulary) -> bool:
    if left.first_id is None or right.first_id is None:
        return False
    shared = min(left.size, right.size)
    return (
        left.first_id != right.first_id
        or left.tokenizer_json != right.tokenizer_json
        or left.tokens[:shared] != right.tokens[:shared]
    )


def attributes_of(vocabulary: Vocabulary) -> dict[str, Any]:
    """The attributes of a token file from which `read_vocabulary` reads it back."""
    attributes = {FORMAT_KEY: FORMAT_VERSION, "vocab_size": vocabulary.size}
    if vocabulary.tokenizer_json:
        return attributes | {"tokenizer_json": vocabulary.tokenizer_json}
    tokens = [_token_to_json(token) for token in vocabulary.tokens]
    return attributes | {"vocabulary": json.dumps({"idx_to_token": tokens})}


def read_vocabulary(path: str, attributes: Mapping[str, Any]) -> Vocabulary | None:
    """A token file's vocabulary: from its attributes, or else from the JSON file of the same name."""
    if FORMAT_KEY in attributes:
        return _read_own_format(path, attributes)
    vocabulary = _read_json_file(with_suffix(path, ".json"))
    if vocabulary is None and "vocab_size" in attributes:
        return Vocabulary(path, _checked_size(path, attributes["vocab_size"]))
    return vocabulary


def _read_own_format(path: str, attributes: Mapping[str, Any]) -> Vocabulary | None:
    version = attributes[FORMAT_KEY]
    if not np.array_equal(version, FORMAT_VERSION):
        raise DataError(
            f"{path}: it has format version {version}, and this batchloom reads {FORMAT_VERSION}. Upgrade it."
        )
    tokenizer_json = attributes.get("tokenizer_json")
    if isinstance(tokenizer_json, str):
        size = _checked_size(path, attributes.get("vocab_size"))
        return Vocabulary(path, size, first_id=0, tokenizer_json=tokenizer_json)
    return _parse_json(path, str(attributes.get("vocabulary")))


def _read_json_file(path: str) -> Vocabulary | None:
    """None where there is no such file, or it is about something else."""
    file = optional_file(path)
    if file is None or file.size > _MAX_JSON_BYTES:
        return None
    try:
        text = decode_text(peek(path, 0, file.size))
    except (OSError, UnicodeDecodeError) as error:
        raise _damaged(path, f"it cannot be read ({error})") from None
    return _parse_json(path, text) if _VOCABULARY_KEYS.search(text) else None


def _parse_json(path: str, text: str) -> Vocabulary | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        return None

    tables = _token_tables(path, content)
    if tables:
        if tables[0] != tables[-1]:
            raise _damaged(path, "`idx_to_token` and `token_to_idx` disagree")
        return _from_table(path, tables[0])
    if "vocab_size" in content:
        return Vocabulary(path, _checked_size(path, content["vocab_size"]))
    return None


def _token_tables(path: str, content: dict[str, Any]) -> list[TokenTable]:
    """A table for each of `token_to_idx` and `idx_to_token` that the JSON has."""
    token_to_idx = content.get("token_to_idx")
    idx_to_token = content.get("idx_to_token")
    tables = []
    try:
        if token_to_idx is not None:
            tables.append(_parse_table((key, token) for token, key in token_to_idx.items()))
        if idx_to_token is not None:
            pairs = enumerate(idx_to_token) if isinstance(idx_to_token, list) else idx_to_token.items()
            tables.append(_parse_table(pairs))
    except (AttributeError, TypeError, ValueError) as error:
        raise _damaged(path, f"it does not map ids to strings or lists of bytes ({error!s:.100})") from None
    return tables


def _parse_table(ids_and_tokens: Iterable[tuple[Any, Any]]) -> TokenTable:
    return sorted((_id_from_json(key), _token_from_json(token)) for key, token in ids_and_tokens)


def _from_table(path: str, table: TokenTable) -> Vocabulary:
    ids = [token_id for token_id, _ in table]
    if not ids or ids[0] not in (0, 1) or ids != list(range(ids[0], ids[0] + len(ids))):
        raise _damaged(path, "its ids do not run from 0 or 1 without gaps")
    return Vocabulary(path, size=len(ids), first_id=ids[0], tokens=tuple(token for _, token in table))


def _id_from_json(key: Any) -> int:
    return int(str(key).removesuffix(".0"))  # through text, so that 1.5 and true are refused


def _token_from_json(token: Any) -> bytes:
    if isinstance(token, list):
        return bytes(token)
    if escaped := _ESCAPED_BYTE.fullmatch(token):
        return bytes([int(escaped[1])])
    return token.encode()


def _token_to_json(token: bytes) -> str | list[int]:
    is_text = len(token) != 1 or token.isascii()  # a lone byte above 127 is not valid UTF-8
    return token.decode() if is_text else list(token)


def _checked_size(path: str, value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if type(value) not in (int, float) or not 0 < value <= _MAX_VOCAB_SIZE or value % 1:
        raise _damaged(path, f"its `vocab_size` is {value!r:.50}, not a whole number from 1 to {_MAX_VOCAB_SIZE}")
    return int(value)


def _damaged(path: str, cause: str) -> DataError:
    return DataError(f"{path}: {cause}. Repair the vocabulary, or remove it and set `vocab_size`.")
