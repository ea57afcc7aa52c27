# @package _global_
# Copy this file, change it, and run it by its name: python train.py experiment=example
defaults:
  - override /datamodule: digits  # for your own files: hdf5 or npz, with `train` and `fields` below
  - override /model: classifier

datamodule:
  batch_size: 64
  transform:
    - {_target_: batchloom.transforms.RandomCrop, field: x, size: 8, padding: 1}

model:
  width: 32

trainer:
  max_epochs: 30
