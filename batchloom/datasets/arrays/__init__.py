"""Samples that are rows, windows, steps or patches of named arrays: `HDF5Dataset` and `NPZDataset`.

Start at `dataset.py`. At set-up, `field_specs` parses `fields`, `catalog` finds their arrays in the files, and
`row_choice`, `timeline` and `patching` work out which samples there are. For each batch, a `SampleField` for each key
requests the stored rows and assembles them.
"""

from batchloom.datasets.arrays.dataset import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options

__all__ = ["ArrayDataset", "HDF5Dataset", "NPZDataset", "check_array_options"]
