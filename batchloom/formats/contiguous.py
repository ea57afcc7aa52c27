"""Arrays stored as plain bytes in one run: contiguous HDF5, NPY, stored NPZ members and raw binary."""

import numpy as np

from batchloom.formats.array import Array
from batchloom.formats.storage import in_one_piece
from batchloom.io.files import File, Unreadable


class ContiguousArray(Array):
    method = "mapped: stored uncompressed in one run"
    encoded = False

    def __init__(
        self,
        file: File,
        name: str,
        shape: tuple[int, ...],
        stored: np.dtype,
        offset: int,
        fortran: bool = False,
    ) -> None:
        super().__init__(file, name, shape + stored.shape, stored.base, (1,) * len(shape + stored.shape))
        self.offset = offset
        self.fortran = fortran
        self.storage = in_one_piece(self.shape, self.stored.itemsize, offset, fortran)
        if offset + self.nbytes > file.size:
            raise Unreadable(
                f"the shape {self.shape} needs {offset + self.nbytes} bytes but the file has {file.size}: "
                "it is truncated. Copy or write it again"
            )
