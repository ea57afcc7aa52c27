"""Memory whose surroundings show a read or a write outside it."""

import ctypes
import mmap

import numpy as np

PAGE = mmap.PAGESIZE
GUARD_BYTE = 0xA5
NO_ACCESS = 0


class Guards:
    """Each array touches a page that cannot be accessed, at its end or at its start, and has guard bytes at the other.

    A read or a write in the page ends the process, also inside a library. `check` finds a write to the bytes.
    """

    def __init__(self, at_end):
        self.at_end = at_end
        self.margins = []

    def empty(self, size):
        inner = -(-size // PAGE) * PAGE + PAGE
        memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
        for page in (memory[:PAGE], memory[-PAGE:]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(PAGE), NO_ACCESS) == 0
        usable = memory[PAGE:-PAGE]
        margin, array = np.split(usable, [inner - size]) if self.at_end else np.split(usable, [size])[::-1]
        margin[:] = GUARD_BYTE
        self.margins.append(margin)
        return array

    def copy(self, values):
        if values is None:
            return None
        array = self.empty(values.nbytes).view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    def check(self):
        assert all((margin == GUARD_BYTE).all() for margin in self.margins), "a guard byte was overwritten"
