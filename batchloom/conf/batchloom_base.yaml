# What train.py and `batchloom train` share. Its name is long so that it clashes with none of an app's own.
defaults:
  - _self_
  - datamodule: digits
  - model: classifier
  - trainer: default

seed: 0
ckpt_path: null  # a checkpoint to resume from; `last` is this run folder's own, if it has one yet
data_dir: data  # where experiments keep the files that they make
prepare: null  # a `_target_` to call before the data is opened

# Given to the Trainer. Set one to null to leave it out.
callbacks:
  checkpoint:
    _target_: batchloom.models.checkpoint.LastCheckpoint
    path: ${hydra:runtime.output_dir}/checkpoints/last.ckpt
    every_n_steps: 1000
  monitor:
    _target_: batchloom.DataMonitor
    every_n_steps: null
    warn_above: 0.25

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}${oc.env:BATCHLOOM_RUN_TAG,""}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}${oc.env:BATCHLOOM_RUN_TAG,""}
  output_subdir: null  # batchloom writes .hydra itself, without secrets and without replacing an earlier run's
  job:
    name: train
  job_logging:
    formatters:
      message:
        format: "%(message)s"
    handlers:
      console:
        formatter: message
