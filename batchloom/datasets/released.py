"""The digests of datasets that version 1 of the saved state holds, where they differ from today's."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchloom.datasets.base import Dataset
from batchloom.sampling.hashing import digest


def released_digests(dataset: Dataset, parts: Sequence[object], window: Any, stride: Any) -> dict[str, str]:
    """A table from old digests to new ones. `parts` are what the dataset's identity digests before its window.

    Version 1 digested `window` and `stride` as they were passed, and NumPy's integers give other digests than Python's.
    """
    if not window or (type(window) is int and type(stride) is int):
        return {}
    samples = copy.copy(dataset.layout.samples)
    samples.stride = stride
    layout = replace(dataset.layout, samples=samples, reach=window)
    return {digest(*parts, window): dataset.identity, layout.fingerprint: dataset.layout.fingerprint}
