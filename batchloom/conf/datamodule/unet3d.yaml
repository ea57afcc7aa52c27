# 3-D segmentation as pytorch-3dunet stores it: a file for each volume, with `raw` and `label` of one shape.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/volumes/train
val: ${oc.select:data_dir,data}/volumes/val
fields: [raw, label]
row_axis: null
patch: [32, 64, 64]
patch_stride: [16, 32, 32]
eval_patch_stride: ${.patch}
patch_jitter: true
transform:
  - {_target_: batchloom.transforms.RandomFlip, field: [raw, label], axis: [-3, -2, -1]}
batch_size: 4
