"""Samples that are rows, windows, steps or patches of named arrays: `HDF5Dataset` and `NPZDataset`.

Start at `dataset.py`, whose constructor goes through these stages:

1. `field_specs` parses `fields`, and `scanning` opens each file once to make a `Catalog` of their arrays.
2. `row_choice` applies the sources' `rows` and `where`.
3. Each batch key gets a `FieldDraft`, which applies its `select` and learns its steps and patch axes.
4. `episodes` and `patching` work out which samples there are, and `layouts` how they lie in the chunks.
5. Each draft becomes a `SampleField`, which requests and assembles that key for every batch.
"""

from batchloom.datasets.arrays.dataset import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options

__all__ = ["ArrayDataset", "HDF5Dataset", "NPZDataset", "check_array_options"]
