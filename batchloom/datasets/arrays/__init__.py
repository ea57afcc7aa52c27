"""Samples that are rows, windows, steps or patches of named arrays: `ArrayDataset`.

Start at `dataset.py`, whose constructor goes through these stages:

1. `field_specs` parses `fields`, and `scanning` opens each file once to make a `Catalog` of their arrays.
   `lookup` adds the columns of `table_fields`, and later finds what `where`, `split_by` and `episodes` name.
2. `row_choice` applies the sources' `rows` and `where`.
3. Each batch key gets a `FieldDraft`, which applies its `select` and learns its steps and patch axes.
4. `episodes` and `patching` work out which samples there are, and `layouts` how they lie in the chunks.
   `episode_ends` reads a source's `episodes`, and `overhangs` allows for arrays that are longer than the rest.
5. Each draft becomes a `SampleField`, which requests and assembles that key for every batch.

`units` tells which samples `split_by` keeps together.
"""

from batchloom.datasets.arrays.dataset import ArrayDataset, HDF5Dataset, NPZDataset, check_array_options

__all__ = ["ArrayDataset", "HDF5Dataset", "NPZDataset", "check_array_options"]
