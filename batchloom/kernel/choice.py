"""Which kernel does the work."""

import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from batchloom.kernel import twin
from batchloom.kernel.libraries import lzf_of_h5py
from batchloom.kernel.native import NativeKernel
from batchloom.kernel.tables import Bytes, LoadTotals, Source
from batchloom.ranges import Ints

BUILT = Path(__file__).with_name("libkernel.so")


class Kernel(Protocol):
    """What the compiled kernel and the module `twin` have in common. The latter documents the functions."""

    name: str

    def load(self, plan: Ints, sources: Sequence[Source], targets: Sequence[Bytes]) -> LoadTotals: ...

    def gather(
        self,
        spans: Ints,
        sources: Sequence[np.ndarray],
        starts: Ints,
        valid: Ints | None,
        block_ids: Ints | None,
        out: np.ndarray,
        done: np.ndarray,
    ) -> int: ...


@functools.cache
def _built_kernel() -> NativeKernel | None:
    if not BUILT.exists():
        return None
    try:
        return NativeKernel(BUILT)
    except (OSError, AttributeError) as error:
        warnings.warn(f"{BUILT} cannot be used ({error}), so reading is slower. Install batchloom again.", stacklevel=2)
        return None


def native_kernel() -> NativeKernel | None:
    """The compiled kernel, if it was built and is not turned off."""
    turned_off = os.environ.get("BATCHLOOM_NO_KERNEL", "") not in ("", "0")
    return None if turned_off else _built_kernel()


def kernel() -> Kernel:
    """The compiled kernel where there is one, else its NumPy twin."""
    return native_kernel() or twin


def decodes_lzf() -> bool:
    return native_kernel() is not None or lzf_of_h5py() is not None
