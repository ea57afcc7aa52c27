# Arrays in Zarr stores. The keys are the arguments of batchloom.ArrayDataModule, which are those of `hdf5`.
defaults: [hdf5, _self_]

_target_: batchloom.ArrayDataModule
