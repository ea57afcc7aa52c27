"""What a checkpoint knows of the data that it was trained on, so that no evaluation scores a trained row."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from batchloom.datamodules.saved_statistics import STATE_KEY as STATISTICS_KEY
from batchloom.datasets.language_model.dataset import LanguageModelDataset
from batchloom.datasets.provenance import files_of
from batchloom.datasets.subset import Subset
from batchloom.loading.file_order import FileOrder
from batchloom.loading.state import is_state
from batchloom.sampling.hashing import digest

STATE_KEY = "batchloom_split"

_NAME_DTYPE = np.dtype("<u4")


@dataclass
class TrainedSplit:
    """The training split of a run, as plain values. Checkpoints hold these fields, so their names never change.

    Attributes:
        fractions: Those that were held out, by split.
        division: A digest of the data that they were held out of, with `split_seed` and `split_by`.
        samples: A digest of the samples that were left to train on.
        names: A checksum of each file's name, in order and in hexadecimal.
        fields: What other splits take from the training data: its ragged keys, categories and coordinates.
        old_defaults: Whether the run began before the defaults in CHANGELOG.md changed.
        loader_state: Stands in for the first four in a checkpoint from that time.
    """

    fractions: dict[str, float] = field(default_factory=dict)
    division: str = ""
    samples: str = ""
    names: str = ""
    fields: dict[str, Any] = field(default_factory=dict)
    old_defaults: bool = False
    loader_state: dict[str, Any] | None = None

    @classmethod
    def of(cls, train: Any, fractions: dict[str, float], options: tuple[Any, ...]) -> Self:
        """Describe a training dataset. `options` are those that choose the samples of the fractions."""
        if not (fractions and isinstance(train, Subset)):
            return cls()
        # Which tokens are held out does not depend on `seq_len`, but their samples do.
        counts_tokens = isinstance(train.dataset, LanguageModelDataset)
        return cls(
            fractions=fractions,
            division=digest(train.dataset.identity, *options),
            samples="" if counts_tokens else digest(*train.chosen.for_digest()),
            names=_name_checksums(train).tobytes().hex(),
        )

    @classmethod
    def in_state(cls, state: Mapping[str, Any]) -> Self | None:
        """The one in a DataModule's state, or None if that is empty."""
        if STATE_KEY in state:
            return cls(**state[STATE_KEY])
        if is_state(state):
            return cls(old_defaults=True, loader_state={key: state.get(key) for key in ("data", "files")})
        return cls(old_defaults=True, loader_state={}) if STATISTICS_KEY in state else None

    def state_dict(self) -> dict[str, Any]:
        return {STATE_KEY: asdict(self)}

    def difference(self, split: str, now: "TrainedSplit", train: Any) -> str | None:
        """Why the fraction `split` may have rows that were trained on, or None. `now` describes today's `train`."""
        if self.loader_state is not None:
            return self._difference_from_loader_state(train)

        # `test` is held out first, so it does not depend on `val`.
        for name in dict.fromkeys((split, "test")):
            if self.fractions.get(name) != now.fractions.get(name):
                return f"training held out {name}={self.fractions.get(name)}"
        if self.division != now.division:
            return "the data, its samples, `split_seed` or `split_by` differ from those of training"
        if self.has_moved_files(now):
            return "the files differ from those of training"
        if self.fractions == now.fractions and self.samples != now.samples:
            return "training held out other samples"
        return None

    def has_moved_files(self, now: "TrainedSplit") -> bool:
        """Whether a file has another place in the list than it had. One that was only renamed has not."""
        before, after = (np.frombuffer(bytes.fromhex(split.names), _NAME_DTYPE) for split in (self, now))
        if len(before) != len(after):
            return False
        differs = before != after
        return bool(np.isin(after[differs], before[differs]).any())

    def _difference_from_loader_state(self, train: Any) -> str | None:
        state = self.loader_state or {}
        if not isinstance(state.get("data"), Mapping):
            return None
        file_order = FileOrder.of([file.path for file in files_of(train)])
        if state["data"].get("fingerprint") != train.identity or file_order.contradicts(
            FileOrder(state["files"] or {})
        ):
            return "the data or the fractions differ from those of training"
        return None


def find_module_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The DataModule's state, or an empty dict. Lightning files it under a class's name, which may have changed."""
    for value in checkpoint.values():
        if isinstance(value, Mapping) and (is_state(value) or STATISTICS_KEY in value or STATE_KEY in value):
            return value
    return {}


def _name_checksums(dataset: Any) -> np.ndarray:
    """Files are known by their paths below the folder that they share, so that the folder may move."""
    paths = [str(file.path) for file in files_of(dataset)]
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071 - also for URLs
    return np.array([zlib.crc32(os.fsencode(path[len(folder) :])) for path in paths], _NAME_DTYPE)
