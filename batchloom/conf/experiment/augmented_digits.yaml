# @package _global_
# Augmentation that runs unchanged with trainer=cpu, trainer=gpu and datamodule.backend=dali.
defaults:
  - override /datamodule: digits

datamodule:
  transform:
    - {_target_: batchloom.transforms.Resize, field: x, size: 16}
    - {_target_: batchloom.transforms.RandomCrop, field: x, size: 16, padding: 1}
    - {_target_: batchloom.transforms.Normalize, field: x}  # measured on the training split
