"""The token file of `experiment=finetune`, made from the user's examples when they or the tokenizer change."""

import logging
import os
from pathlib import Path

import h5py

from batchloom.config_values import launch_folder
from batchloom.datasets.language_model.tokenizing import text_files
from batchloom.datasets.language_model.tokenizing_examples import ExampleKeys, write_examples
from batchloom.errors import DataError
from batchloom.io.writing import atomically
from batchloom.models.causal_lm import model_source
from batchloom.sampling.hashing import digest

log = logging.getLogger("lightning.pytorch.batchloom")

_MADE_FROM = "made_from"  # an attribute: the digest of all that the file follows from


def write(
    target: str, source: str | None, tokenizer: str, prompt_key: str, response_key: str, messages_key: str | None
) -> None:
    """All examples go to `train`, so that the DataModule's fractions hold some out."""
    if source is None:
        raise ValueError("experiment=finetune needs examples. Add prepare.source=FILE, in JSON Lines or Parquet.")
    files = text_files([os.path.join(launch_folder(), os.path.expanduser(source))])
    keys = ExampleKeys(prompt_key, response_key) if messages_key is None else ExampleKeys(messages=messages_key)
    tokenizer = model_source(tokenizer)
    tokenizer_files = sorted(map(str, Path(tokenizer).glob("*"))) if os.path.isdir(tokenizer) else []
    stamps = [(file, os.path.getsize(file), os.stat(file).st_mtime_ns) for file in files + tokenizer_files]
    made_from = digest(stamps, tokenizer, keys.names)
    path = Path(launch_folder(), os.path.expanduser(target))
    if path.exists() and _made_from(path) == made_from:
        return
    with atomically(path) as temporary:
        written = write_examples(files, temporary, tokenizer, keys, val=0, test=0)
        with h5py.File(temporary, "a") as file:
            file.attrs[_MADE_FROM] = made_from
    for note in written.notes:
        log.warning("%s", note)


def _made_from(path: Path) -> str:
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            if _MADE_FROM in file.attrs:
                return str(file.attrs[_MADE_FROM])
    raise DataError(f"{path}: this experiment did not write it, and will not replace it. Set prepare.target.")
