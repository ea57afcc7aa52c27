"""Arrays stored as plain bytes in one run: contiguous HDF5, NPY, stored NPZ members and raw binary."""

import math
from collections.abc import Sequence

import numpy as np

from batchloom.ranges import Ints
from batchloom.sizes import MIB
from batchloom.storage.array import Array, Box
from batchloom.storage.files import Bytes, File, OpenFiles, Unreadable, maps_allowed

_PIECE_BYTES = 4 * MIB


class ContiguousArray(Array):
    method = "mapped: stored uncompressed in one run"
    encoded = False
    mappable = True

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
        self.offset, self.fortran = offset, fortran
        if offset + self.nbytes > file.size:
            raise Unreadable(
                f"the shape {self.shape} needs {offset + self.nbytes} bytes but the file has {file.size}: "
                "it is truncated. Copy or write it again"
            )

    def view(self, files: OpenFiles) -> np.ndarray:
        try:
            data = files.mapped(self.file)
        except (Unreadable, OSError) as error:
            raise self.error(error) from error
        return np.ndarray(self.shape, self.stored, data, self.offset, order="F" if self.fortran else "C")

    def read_runs(self, starts: Ints, files: OpenFiles, targets: Sequence[Bytes]) -> None:
        """Fill each target with the stored bytes from its row on. Not for Fortran order."""
        offsets = self.offset + starts * (self.nbytes // self.shape[0])
        try:
            files.read_each(self.file, offsets.tolist(), targets)
        except (Unreadable, OSError) as error:
            raise self.error(error) from error

    def _read(self, box: Box, files: OpenFiles, out: np.ndarray) -> None:
        shape, target = (self.shape[::-1], out.T) if self.fortran else (self.shape, out)
        stored_box = box[::-1] if self.fortran else box
        partial = [axis for axis, length in enumerate(target.shape) if length < shape[axis]]
        one_run = math.prod(target.shape[: max(partial, default=0)]) == 1
        if one_run or not maps_allowed():
            self._pread(self.offset, shape, stored_box, files, target)
        else:
            out[...] = self.view(files)[box]
            files.count(bytes_read=out.size * self.stored.itemsize)

    def _pread(self, offset: int, shape: tuple[int, ...], box: Box, files: OpenFiles, out: np.ndarray) -> None:
        if not shape:
            return self._pread(offset, (1,), (slice(0, 1),), files, out[None])
        row_bytes = math.prod(shape[1:]) * self.stored.itemsize
        offset += box[0].start * row_bytes
        whole_rows = out.shape[1:] == shape[1:]
        if whole_rows and out.dtype == self.stored and out.flags.c_contiguous:
            files.read_into(self.file, offset, out.reshape(-1).view(np.uint8))
        elif len(shape) > 1 and (row_bytes > _PIECE_BYTES or (len(out) == 1 and not whole_rows)):
            for row in range(len(out)):
                self._pread(offset + row * row_bytes, shape[1:], box[1:], files, out[row])
        else:
            step = max(1, _PIECE_BYTES // row_bytes)
            for row in range(0, len(out), step):
                part = out[row : row + step]
                data = files.read(self.file, offset + row * row_bytes, len(part) * row_bytes)
                part[...] = data.view(self.stored).reshape(-1, *shape[1:])[(slice(None), *box[1:])]
