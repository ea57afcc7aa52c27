"""The UCI handwritten digits, by E. Alpaydin and C. Kaynak. See digits.LICENSE."""

from pathlib import Path


def path() -> str:
    """The path of an HDF5 file of handwritten digits that comes with batchloom.

    It has `x`, 1,797 images of 8 by 8 values from 0 to 16, and their digits `y`.

    Example:
        >>> from batchloom import HDF5Dataset
        >>> from batchloom.demos import digits
        >>> len(HDF5Dataset(digits.path()))
        1797
    """
    return str(Path(__file__).with_name("digits.h5"))
