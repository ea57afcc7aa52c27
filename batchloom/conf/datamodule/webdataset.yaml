# Tar shards, with a field for each suffix. Where samples have no `jpg`, replace `transform` or set it to null.
defaults: [zarr, _self_]

transform:
  - {_target_: batchloom.transforms.DecodeImage, field: jpg, apply_exif_orientation: true}
  - {_target_: batchloom.transforms.RandomResizedCrop, field: jpg, size: 224}
  - {_target_: batchloom.transforms.RandomFlip, field: jpg}
