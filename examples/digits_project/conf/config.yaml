defaults:
  - datamodule: hdf5
  - _self_

hydra:
  searchpath: [pkg://batchloom.conf]

seed: 0
lr: 0.01

datamodule:
  train: digits.h5
  val: 0.2
  fields: [x, y]
  batch_size: 64

trainer:
  max_epochs: 5
  log_every_n_steps: 10
