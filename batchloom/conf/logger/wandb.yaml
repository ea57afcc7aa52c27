# @package _global_
# Needs `pip install wandb`.
logger:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${hydra:runtime.output_dir}
  project: batchloom
  name: null
  id: null  # of a run to go on with
  offline: false

trainer:
  logger: ${logger}
