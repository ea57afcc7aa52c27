# @package _global_
# The classifier on Fashion-MNIST, which is converted from its IDX files to HDF5 on the first run.
defaults:
  - override /datamodule: hdf5
  - override /model: classifier

prepare:
  _target_: batchloom.demos.fashion_mnist.convert
  source: /usr/share/datasets/fashion-mnist  # the folder of the four IDX files
  target: ${data_dir}/fashion_mnist

datamodule:
  train: ${prepare.target}/train.h5
  val: 0.05
  test: ${prepare.target}/test.h5
  batch_size: 128

trainer:
  max_epochs: 6
