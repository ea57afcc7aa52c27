"""The token file of `experiment=finetune`, made from the user's examples when they or the tokenizer change."""

import logging
import os
from pathlib import Path

import h5py

from batchloom.config_values import launch_path
from batchloom.errors import DataError
from batchloom.models.causal_lm import model_source
from batchloom.sampling.hashing import digest
from batchloom.storage.writing import atomically
from batchloom.tokenizing import ExampleKeys, text_files, write_examples

log = logging.getLogger("lightning.pytorch.batchloom")

_DIGEST_ATTRIBUTE = "made_from"  # of the token file: the digest of the inputs that it was made from


def write(
    target: str, source: str | None, tokenizer: str, prompt_key: str, response_key: str, messages_key: str | None
) -> None:
    """Tokenize examples for fine-tuning into one HDF5 file, unless it is up to date.

    The file is written again when the examples, the tokenizer or the keys change. All examples go to `train`, so that
    the DataModule's fractions can hold some out.

    Args:
        target: The token file to write.
        source: The examples, in JSON Lines or Parquet.
        tokenizer: A model on the Hugging Face Hub, or a folder from `save_pretrained`.
        prompt_key: The key of each example's prompt.
        response_key: The key of each example's response.
        messages_key: The key of each example's chat messages. If it is not None, it replaces the other two.

    Raises:
        DataError: `target` exists, and this function did not write it.

    Example:
        This downloads the tokenizer.

        >>> from pathlib import Path
        >>> from batchloom.demos import finetune
        >>> _ = Path("sums.jsonl").write_text('{"prompt": "2 + 2 =", "response": " 4"}')
        >>> finetune.write("sums.h5", "sums.jsonl", "gpt2", "prompt", "response", None)  # doctest: +SKIP
        >>> Path("sums.h5").exists()  # doctest: +SKIP
        True
    """
    if source is None:
        raise ValueError("experiment=finetune needs examples. Add prepare.source=FILE, in JSON Lines or Parquet.")

    files = text_files([str(launch_path(source))])
    keys = ExampleKeys(prompt_key, response_key) if messages_key is None else ExampleKeys(messages=messages_key)
    tokenizer = model_source(tokenizer)
    stamps = _file_stamps(files + _tokenizer_files(tokenizer))
    inputs_digest = digest(stamps, tokenizer, keys.names)

    path = launch_path(target)
    if path.exists() and _saved_digest(path) == inputs_digest:
        return

    with atomically(path) as temporary:
        written = write_examples(files, temporary, tokenizer, keys, val=0, test=0)
        with h5py.File(temporary, "a") as file:
            file.attrs[_DIGEST_ATTRIBUTE] = inputs_digest
    for note in written.notes:
        log.warning("%s", note)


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
