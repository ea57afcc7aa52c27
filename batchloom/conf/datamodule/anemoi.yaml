# ECMWF's anemoi: a Zarr store whose `data` is (date, variable, member, cell).
# The input is this date and the one before, and the target is the next. No sample touches a missing date.
defaults: [zarr, _self_]

train:
  path: ${oc.select:data_dir,data}/anemoi.zarr
  where: is_missing == 0
val: 0.1
fields:
  x: {path: data, steps: [-1, 0]}
  y: {path: data, steps: [1]}
transform:  # to (date, member, cell, variable)
  - {_target_: batchloom.transforms.Permute, field: [x, y], dims: [0, 2, 3, 1]}
batch_size: 2
