# @package _global_
# The click model, on synthetic click histories that are written on the first run.
defaults:
  - override /datamodule: click_history
  - override /model: clicks

prepare:
  _target_: batchloom.demos.clicks.write
  target: ${data_dir}/click_history

datamodule:
  train: ${prepare.target}/train_*_processed.npz
  val: 0.1
  test: ${prepare.target}/test_*_processed.npz
  batch_size: 128
  long_seq_split: "0:30"
  search_mode: cate

trainer:
  max_epochs: 2
