"""Finding the files of a Hugging Face tokenizer, which is named by a model on the Hub, a folder or a file."""

import json
import os
from typing import Any

from batchloom.errors import DataError
from batchloom.formats.list_files import decode_text

TOKENIZER_FILE = "tokenizer.json"
# The files and keys that may name the token that ends a document, in the order in which they are tried.
_EOS_SETTINGS = (("tokenizer_config.json", "eos_token"), ("config.json", "eos_token_id"))


def find_tokenizer_file(name: str, file: str) -> str | None:
    """The local path of one of the tokenizer's files, downloaded if need be. None if it has no such file."""
    path = os.path.expanduser(name)
    if os.path.isfile(path) and file == TOKENIZER_FILE:
        return path
    if os.path.exists(path):
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        path = os.path.join(folder, file)
        return path if os.path.isfile(path) else None
    if name.endswith(".json"):
        raise DataError(f"{name}: there is no such file. Check --tokenizer.")
    return _download(name, file)


def configured_eos_token(name: str, tokenizer: Any) -> str | None:
    """The token that ends a document, if the config files of the tokenizer `name` give it as text or as an id."""
    for file, key in _EOS_SETTINGS:
        path = find_tokenizer_file(name, file)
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


def _read_setting(path: str, key: str) -> Any:
    try:
        with open(path, "rb") as stream:
            return json.loads(decode_text(stream.read())).get(key)
    except (ValueError, AttributeError) as error:
        raise DataError(f"{path}: it is not a JSON object ({error}). Repair it, or set --eos-token.") from None


def _download(name: str, file: str) -> str | None:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise ImportError("A tokenizer from the Hugging Face Hub needs `pip install huggingface-hub`.") from None

    try:
        return hf_hub_download(name, file)
    except Exception as error:  # its HTTP client's errors share no base with its own
        if file != TOKENIZER_FILE and isinstance(error, EntryNotFoundError):
            return None
        first_line = str(error).strip().partition("\n")[0]
        raise DataError(
            f"--tokenizer {name!r} is not 'chars', 'bytes' or a path, and its {file} cannot be fetched from the "
            f"Hugging Face Hub ({type(error).__name__}: {first_line:.200})."
        ) from None
