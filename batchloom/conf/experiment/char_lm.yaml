# @package _global_
# A character model of the reference pages that come with Python.
defaults:
  - override /datamodule: char_rnn
  - override /model: lstm

prepare:
  _target_: batchloom.demos.python_docs.write
  target: ${data_dir}/python_docs.h5

datamodule:
  train: ${prepare.target}
  batch_size: 32

trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
