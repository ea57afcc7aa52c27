# @package _global_
# Writes metrics.csv in the run's folder, as a run does when no logger is chosen.
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: ""
  version: ""

trainer:
  logger: ${logger}
