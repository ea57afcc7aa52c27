# @package _global_
# Needs `pip install wandb`.
logger:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${hydra:runtime.output_dir}
  project: batchloom
  name: null
  id: null  # the id of an earlier run, to continue it
  offline: false

trainer:
  logger: ${logger}
