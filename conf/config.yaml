# The config of train.py. Copy this folder and train.py to start a project of your own.
# Settings added here override batchloom's base config, and an experiment overrides both.
defaults:
  - batchloom_base
  - logger: null
  - _self_
  - experiment: null

hydra:
  searchpath: [pkg://batchloom.conf]
