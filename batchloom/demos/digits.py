"""The UCI handwritten digits, by E. Alpaydin and C. Kaynak. See digits.LICENSE."""

from pathlib import Path


def path() -> str:
    """An HDF5 file with `x`, 1,797 images of 8 by 8 values from 0 to 16, and their digits `y`."""
    return str(Path(__file__).with_name("digits.h5"))
