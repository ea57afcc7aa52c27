# The config of `batchloom train`.
defaults:
  - batchloom_base
  - _self_
  - experiment: null
