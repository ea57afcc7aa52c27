"""What a checkpoint knows of the data that it was trained on, so that no evaluation scores a trained row."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from batchloom.datamodules.ranks import is_fitting, is_running
from batchloom.datamodules.splits import SPLITS, UNNAMED, SplitsMixin
from batchloom.datasets.language_model.dataset import LanguageModelDataset
from batchloom.datasets.provenance import files_of
from batchloom.datasets.wrappers import Subset
from batchloom.loading.file_order import FileOrder
from batchloom.loading.measuring import KnownStatistics
from batchloom.loading.snapshot import Derived
from batchloom.loading.state import is_state
from batchloom.released import old_trained_split, old_training_fields
from batchloom.sampling.hashing import digest

# In a DataModule's state, beside the keys of its loader's state.
SPLIT_KEY = "batchloom_split"
STATISTICS_KEY = "batchloom_normalize"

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
        if SPLIT_KEY in state:
            return cls(**state[SPLIT_KEY])
        return cls(**old_trained_split(state)) if is_state(state) or STATISTICS_KEY in state else None

    def state_dict(self) -> dict[str, Any]:
        return {SPLIT_KEY: asdict(self)}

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


class TrainedSplitMixin(SplitsMixin):
    """The part of `DataModule` that holds its splits to those of the latest fit, or of a checkpoint loaded since."""

    _statistics: KnownStatistics
    _trained: TrainedSplit | None = None
    _trained_on: Derived[None]  # what `train` was built from at that time

    def _describe_training(self) -> TrainedSplit:
        """The training split as it is open now."""
        if not self._open_splits.is_current("train", self._spec_of("train")):
            return self._trained or TrainedSplit(old_defaults=self._old_defaults)
        train = self._open_splits["train"][UNNAMED].original
        described = TrainedSplit.of(train, self._fractions(), (self.split_seed, self.split_by))
        return replace(described, fields=self._training_fields(), old_defaults=self._old_defaults)

    def _remember_training(self, trained: TrainedSplit | None) -> None:
        self._trained = trained
        self._trained_on.accept(self._spec_of("train"))

    def _has_other_training_data(self) -> bool:
        return not self._trained_on.holds(self._spec_of("train"))

    def _saved_training_fields(self) -> dict[str, Any]:
        """`_training_fields` as in training, which stand in for its files unless `train` has been changed since."""
        if self._trained is None or is_fitting(self.trainer) or self._has_other_training_data():
            return {}
        return self._trained.fields

    def _check_as_trained(self, split: str) -> None:
        """Refuse to evaluate a fraction that was not held out of the latest fit, or of a checkpoint's."""
        if self._trained is None or is_fitting(self.trainer) or not self.strict_resume or self._statistics.is_awaited:
            return
        if not is_running(self.trainer) and self._has_other_training_data():
            return  # the user has moved on to other data, and no model is known to be involved
        train = self._data_of("train").original
        now = TrainedSplit.of(train, self._fractions(), (self.split_seed, self.split_by))
        difference = self._trained.difference(split, now, train)
        if difference is not None:
            raise ValueError(
                f"{split}={getattr(self, split)} may have rows that were trained on: {difference}. Give the data and "
                f"options of the checkpoint's run, or give `{split}` files of its own. If the model has never seen "
                "this data, set strict_resume=False."
            )

    def _load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Take up all of a checkpoint but its position. It may come early, to have the files opened as in training."""
        state = _find_module_state(checkpoint)
        self._load_training(state)
        if self._trained is not None and not self._trained.fields:
            self._trained.fields = old_training_fields(checkpoint)

    def _use_defaults_of(self, checkpoint: Mapping[str, Any]) -> None:
        """Call it before `setup`, if that must succeed before a fit loads the checkpoint."""
        trained = TrainedSplit.in_state(_find_module_state(checkpoint))
        self._old_defaults = trained is not None and trained.old_defaults

    def _load_training(self, state: Mapping[str, Any]) -> None:
        trained = TrainedSplit.in_state(state)
        self._remember_training(trained)
        # A fit with `strict_resume=False` may be on other data, so it measures for itself.
        if self.strict_resume or not is_fitting(self.trainer):
            self._statistics.load(state.get(STATISTICS_KEY, {}))
        if trained is None:
            return

        if trained.old_defaults != self._old_defaults:
            self._old_defaults = trained.old_defaults
            self._invalidate_all()
        for split in SPLITS:
            if not self._is_part_of_train(split) and "train" in self._dependencies_of(split):
                self._invalidate(split)

    def _drop_outdated_statistics(self) -> None:
        """Training data that is assigned after a checkpoint was loaded is measured as usual."""
        if self._statistics.is_loaded and self._has_other_training_data():
            self._statistics.load({})

    def _check_same_files(self) -> None:
        """Refuse to resume where the same options now hold out other rows."""
        if self._trained is None or not self.strict_resume:
            return
        before, now = self._trained, self._describe_training()
        if before.has_moved_files(now):
            cause, remedy = "the files are listed in another order", "List them as they were"
        elif (before.fractions, before.division) == (now.fractions, now.division) and before.samples != now.samples:
            cause, remedy = "the values of `split_by`, the episodes or the chunks have changed", "Restore them"
        else:
            return
        raise ValueError(
            f"Cannot resume: {cause}, so other rows would be held out. {remedy}. "
            "To go on regardless, set strict_resume=False."
        )


def _find_module_state(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """The DataModule's state, or an empty dict. Lightning files it under a class's name, which may have changed."""
    for value in checkpoint.values():
        if isinstance(value, Mapping) and (is_state(value) or STATISTICS_KEY in value or SPLIT_KEY in value):
            return value
    return {}


def _name_checksums(dataset: Any) -> np.ndarray:
    """Files are known by their paths below the folder that they share, so that the folder may move."""
    paths = [str(file.path) for file in files_of(dataset)]
    folder = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071 - also for URLs
    return np.array([zlib.crc32(os.fsencode(path[len(folder) :])) for path in paths], _NAME_DTYPE)
