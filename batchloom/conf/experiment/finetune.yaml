# @package _global_
# Fine-tunes `model.name` on the responses in prepare.source=FILE. It holds pairs or chats.
defaults:
  - override /datamodule: language_model
  - override /model: causal_lm

prepare:
  _target_: batchloom.demos.finetune.write
  target: ${data_dir}/finetune.h5
  source: null
  tokenizer: ${model.name}
  prompt_key: null  # without any keys, the first example says which they are
  response_key: null
  messages_key: null
  eos_token: null
  encoding: utf-8

datamodule:
  train: ${prepare.target}
  val: 0.1
  examples: pack
  mask: true
  batch_format: hf
  seq_len: 511
  batch_size: 2

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0

hydra:
  job_logging:
    loggers:  # these would log every request to the Hub
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
