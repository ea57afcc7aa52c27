# Tar shards, with a field for each suffix. For PNG, set `fields: {jpg: png, cls: cls}`; without images, `transform: null`.
defaults: [zarr, _self_]

transform:
  - {_target_: batchloom.transforms.DecodeImage, field: jpg, apply_exif_orientation: true}
  - {_target_: batchloom.transforms.RandomResizedCrop, field: jpg, size: 224}
  - {_target_: batchloom.transforms.RandomFlip, field: jpg}
