# Columns of Parquet or Arrow files, or of a folder from `save_to_disk`. The keys are those of `hdf5`.
defaults: [hdf5, _self_]

_target_: batchloom.ArrayDataModule
