# Images in a subfolder for each class, as `image`, `label` and `name`. Evaluation gets the centre of each image.
defaults: [zarr, _self_]

transform:
  - {_target_: batchloom.transforms.DecodeImage, field: image, apply_exif_orientation: true}
  - {_target_: batchloom.transforms.RandomResizedCrop, field: image, size: 224}
  - {_target_: batchloom.transforms.RandomFlip, field: image}
