# One device of the best kind present. Add any other Trainer argument with +trainer.NAME=VALUE.
_target_: lightning.pytorch.Trainer
_convert_: all

accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true

max_epochs: 20
max_steps: -1
max_time: null
accumulate_grad_batches: 1
gradient_clip_val: null

limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
val_check_interval: null
check_val_every_n_epoch: 1
num_sanity_val_steps: 2
fast_dev_run: false
overfit_batches: 0
deterministic: null

enable_progress_bar: null  # a bar on a terminal, and plain lines in a log file
enable_model_summary: true
log_every_n_steps: 50
default_root_dir: ${hydra:runtime.output_dir}
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: ""
  version: ""
