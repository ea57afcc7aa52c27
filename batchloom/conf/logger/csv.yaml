# @package _global_
# metrics.csv in the run's folder, as without a choice.
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: ""
  version: ""

trainer:
  logger: ${logger}
