# @package _global_
# The denoiser, on synthetic voices, noises and rooms that are written on the first run.
defaults:
  - override /datamodule: speech
  - override /model: denoiser

prepare:
  _target_: batchloom.demos.speech.write
  target: ${data_dir}/speech

datamodule:
  config: ${prepare.target}/dataset.cfg
  batch_size: 16
  seconds: 1.0
  snrs: [-5, 0, 5, 10]
  sr: 8000
  fft_size: 256
  hop_size: 128
  nb_erb: 24
  nb_spec: 96

trainer:
  max_epochs: 10
  gradient_clip_val: 5
  log_every_n_steps: 12
