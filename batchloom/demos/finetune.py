"""The token file of `experiment=finetune`, made from the user's examples when they or the tokenizer change."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from batchloom.config_values import launch_path
from batchloom.errors import DataError
from batchloom.models.causal_lm import model_source
from batchloom.sampling.hashing import digest
from batchloom.storage.writing import atomically
from batchloom.tokenizing import ExampleKeys, text_files, usual_keys, write_examples

log = logging.getLogger("lightning.pytorch.batchloom")

_DIGEST_ATTRIBUTE = "made_from"  # of the token file: the digest of the inputs that it was made from
_FLAG = re.compile(r"--((?:prompt|response|messages)-key|eos-token|encoding|tokenizer)( (?=cp1252|instruction))?")


def write(
    target: str,
    source: str | None,
    tokenizer: str,
    prompt_key: str | None = None,
    response_key: str | None = None,
    messages_key: str | None = None,
    eos_token: str | None = None,
    encoding: str = "utf-8",
) -> None:
    """Tokenize examples for fine-tuning into one HDF5 file, unless it is up to date.

    The file is written again when the examples, the tokenizer or the keys change. All examples go to `train`, so that
    the DataModule's fractions can hold some out.

    Args:
        target: The token file to write.
        source: The examples, in JSON, Parquet or Arrow. Where no key is given, the first one says which they have.
        tokenizer: A model on the Hugging Face Hub, or a folder from `save_pretrained`.
        prompt_key: The key of each example's prompt.
        response_key: The key of each example's response.
        messages_key: The key of each example's chat messages. If it is not None, it replaces the other two.
        eos_token: The token that ends an answer, in place of the one in the tokenizer's config.
        encoding: Of text with no byte-order mark.

    Raises:
        DataError: `target` exists, and this function did not write it.

    Example:
        This downloads the tokenizer.

        >>> from pathlib import Path
        >>> from batchloom.demos import finetune
        >>> _ = Path("sums.jsonl").write_text('{"prompt": "2 + 2 =", "response": " 4"}')
        >>> finetune.write("sums.h5", "sums.jsonl", "gpt2")  # doctest: +SKIP
        >>> Path("sums.h5").exists()  # doctest: +SKIP
        True
    """
    if source is None:
        raise ValueError("experiment=finetune needs examples. Add prepare.source=FILE, in JSON, Parquet or Arrow.")

    tokenizer = model_source(tokenizer)
    with _naming_overrides():
        files = text_files([str(launch_path(source))])
        keys = None if messages_key is None else ExampleKeys(messages=messages_key)
        if not (keys or prompt_key or response_key):
            keys = usual_keys(files, tokenizer, encoding, may_be_documents=False)
        keys = keys or ExampleKeys(prompt_key or "prompt", response_key or "response")
        stamps = _file_stamps(files + _tokenizer_files(tokenizer))
        inputs_digest = digest(stamps, tokenizer, keys.names, eos_token, encoding)

        path = launch_path(target)
        if path.exists() and _saved_digest(path) == inputs_digest:
            return

        with atomically(path) as temporary:
            written = write_examples(
                files, temporary, tokenizer, keys, val=0, test=0, encoding=encoding, eos_token=eos_token
            )
            with h5py.File(temporary, "a") as file:
                file.attrs[_DIGEST_ATTRIBUTE] = inputs_digest
    for note in written.notes:
        log.warning("%s", note)


@contextlib.contextmanager
def _naming_overrides() -> Iterator[None]:
    """Errors name the flags of `batchloom tokenize`, which here are overrides."""

    def override(flag: re.Match[str]) -> str:
        name = "prepare." + flag[1].replace("-", "_")
        return f"{name}=" if flag[2] else name

    try:
        yield
    except (DataError, ValueError) as error:
        error.args = (_FLAG.sub(override, str(error)),)
        raise


def _tokenizer_files(tokenizer: str) -> list[str]:
    """The files in a tokenizer's folder. A name on the Hub has none."""
    if not os.path.isdir(tokenizer):
        return []
    return sorted(str(path) for path in Path(tokenizer).glob("*"))


def _file_stamps(files: list[str]) -> list[tuple[str, int, int]]:
    """Each file's path, size and modification time."""
    stamps = []
    for file in files:
        status = os.stat(file)
        stamps.append((file, status.st_size, status.st_mtime_ns))
    return stamps


def _saved_digest(path: Path) -> str:
    """The digest that `write` left in this file. A file without one is the user's own, and must not be replaced."""
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            if _DIGEST_ATTRIBUTE in file.attrs:
                return str(file.attrs[_DIGEST_ATTRIBUTE])
    raise DataError(f"{path}: this experiment did not write it, and will not replace it. Set prepare.target.")
