# The config of `batchloom train`.
defaults:
  - batchloom_base
  - logger: null
  - _self_
  - experiment: null
