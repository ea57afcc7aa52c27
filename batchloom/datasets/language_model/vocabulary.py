"""What a token file says of its ids, in its attributes or in a JSON file beside it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchloom.errors import DataError
from batchloom.formats.paths import decode_text
from batchloom.io.locations import is_file, size_of, with_suffix
from batchloom.io.store import peek
from batchloom.sizes import MIB

FORMAT_KEY, FORMAT = "batchloom_format", 1
EOS_KEY = "eos_token_id"
OFFSETS_SUFFIX = "_offsets"  # of the array that says where each example starts, and then where the last one ends
END_OF_DOCUMENT = b"<|endoftext|>"
MAX_JSON_BYTES = 64 * MIB
_MAX_SIZE = 2**32
_OUR_KEYS = re.compile(r"""["'“](idx_to_token|token_to_idx|vocab_size)["'”]""")


@dataclass(frozen=True)
class Vocabulary:
    """`size` ids from `first`, which is None where only their number is known."""

    origin: str
    size: int
    first: int | None = None
    tokens: tuple[bytes, ...] = field(default=(), repr=False)  # as UTF-8
    tokenizer: str = field(default="", repr=False)  # a Hugging Face tokenizer.json, instead of `tokens`

    def size_after(self, shift: int) -> int:
        """One more than the largest id, once `shift` is taken from each."""
        return self.size if self.first is None else self.first + self.size - shift

    def decode(self, stored: Sequence[int]) -> str:
        places = [value - (self.first or 0) for value in stored]
        if outside := [value for value, place in zip(stored, places, strict=True) if not 0 <= place < self.size]:
            raise ValueError(f"The vocabulary of {self.origin} has no id {outside[0]}.")
        if self.tokenizer:
            return tokenizers_library().Tokenizer.from_str(self.tokenizer).decode(places, skip_special_tokens=False)
        return b"".join(self.tokens[place] for place in places).decode(errors="replace")


def tokenizers_library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise ImportError("Hugging Face tokenizers need `pip install tokenizers huggingface-hub`.") from None
    return tokenizers


def byte_vocabulary(origin: str) -> Vocabulary:
    return Vocabulary(origin, 256, 0, _BYTES)


_BYTES = tuple(bytes([value]) for value in range(256))


def widest(vocabularies: Iterable[Vocabulary | None]) -> Vocabulary | None:
    """The one that covers all the others. Files in which an id means different things are refused."""
    best = None
    for other in filter(None, vocabularies):
        if best is not None and _conflict(best, other):
            raise DataError(
                f"{other.origin}: its vocabulary differs from that of {best.origin}, so one id would mean two "
                "tokens. Tokenize the texts in one run, or with one tokenizer."
            )
        if best is None or (other.first is not None, other.size) > (best.first is not None, best.size):
            best = other
    return best


def _conflict(left: Vocabulary, right: Vocabulary) -> bool:
    if left.first is None or right.first is None:
        return False
    shared = min(left.size, right.size)
    return (left.first, left.tokenizer, left.tokens[:shared]) != (right.first, right.tokenizer, right.tokens[:shared])


def attributes_of(vocabulary: Vocabulary) -> dict[str, Any]:
    """What `read_vocabulary` reads back."""
    attributes = {FORMAT_KEY: FORMAT, "vocab_size": vocabulary.size}
    if vocabulary.tokenizer:
        return attributes | {"tokenizer_json": vocabulary.tokenizer}
    tokens = [list(token) if len(token) == 1 and token[0] > 127 else token.decode() for token in vocabulary.tokens]
    return attributes | {"vocabulary": json.dumps({"idx_to_token": tokens})}


def read_vocabulary(path: str, attributes: Mapping[str, Any]) -> Vocabulary | None:
    """From the file's attributes, else from the JSON file of the same name."""
    if FORMAT_KEY not in attributes:
        beside = _read_beside(with_suffix(path, ".json"))
        if "vocab_size" in attributes and beside is None:
            return Vocabulary(path, _size(path, attributes["vocab_size"]))
        return beside
    if not np.array_equal(version := attributes[FORMAT_KEY], FORMAT):
        raise DataError(f"{path}: it has format version {version}, and this batchloom reads {FORMAT}. Upgrade it.")
    if isinstance(tokenizer := attributes.get("tokenizer_json"), str):
        return Vocabulary(path, _size(path, attributes.get("vocab_size")), 0, tokenizer=tokenizer)
    return _parse(path, str(attributes.get("vocabulary")))


def _read_beside(path: str) -> Vocabulary | None:
    """None where there is no such file, or it is about something else."""
    if not is_file(path) or size_of(path) > MAX_JSON_BYTES:
        return None
    try:
        text = decode_text(peek(path, 0, size_of(path))).rstrip("\x1a")
    except (OSError, UnicodeDecodeError) as error:
        raise _damaged(path, f"it cannot be read ({error})") from None
    return _parse(path, text) if _OUR_KEYS.search(text) else None


def _parse(path: str, text: str) -> Vocabulary | None:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON ({error})") from None
    if not isinstance(found, dict):
        return None
    listed, inverse = found.get("idx_to_token"), found.get("token_to_idx")
    if listed is None and inverse is None:
        return Vocabulary(path, _size(path, found["vocab_size"])) if "vocab_size" in found else None
    try:
        tables = [] if inverse is None else [[(_id(key), _bytes(token)) for token, key in inverse.items()]]
        if listed is not None:
            pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
            tables.append([(_id(key), _bytes(token)) for key, token in pairs])
    except (AttributeError, TypeError, ValueError) as error:
        raise _damaged(path, f"it does not map ids to strings or lists of bytes ({error!s:.100})") from None
    table = sorted(tables[0])
    if table != sorted(tables[-1]):
        raise _damaged(path, "`idx_to_token` and `token_to_idx` disagree")
    ids = [key for key, _ in table]
    if not ids or ids[0] not in (0, 1) or ids != list(range(ids[0], ids[0] + len(ids))):
        raise _damaged(path, "its ids do not run from 0 or 1 without gaps")
    return Vocabulary(path, len(ids), ids[0], tuple(token for _, token in table))


def _id(key: Any) -> int:
    return int(str(key).removesuffix(".0"))  # through text, so that 1.5 and true are refused


def _bytes(token: Any) -> bytes:
    if isinstance(token, list):
        return bytes(token)
    if escaped := re.fullmatch(r"\[(12[89]|1[3-9]\d|2[0-4]\d|25[0-5])\]", token):  # torch-rnn's bytes mode
        return bytes([int(escaped[1])])
    return token.encode()


def _size(path: str, value: Any) -> int:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if type(value) not in (int, float) or not 0 < value <= _MAX_SIZE or value % 1:
        raise _damaged(path, f"its `vocab_size` is {value!r:.50}, not a whole number from 1 to {_MAX_SIZE}")
    return int(value)


def _damaged(path: str, cause: str) -> DataError:
    return DataError(f"{path}: {cause}. Repair the vocabulary, or remove it and set `vocab_size`.")
