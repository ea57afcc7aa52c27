# @package _global_
# Needs `pip install tensorboard`.
logger:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${hydra:runtime.output_dir}
  name: ""
  version: ""
  default_hp_metric: false

trainer:
  logger: ${logger}
