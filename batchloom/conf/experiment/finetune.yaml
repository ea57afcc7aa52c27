# @package _global_
# Fine-tunes `model.name` on the responses in prepare.source=FILE. For chats, add prepare.messages_key=messages.
defaults:
  - override /datamodule: language_model
  - override /model: causal_lm

prepare:
  _target_: batchloom.demos.finetune.write
  target: ${data_dir}/finetune.h5
  source: null
  tokenizer: ${model.name}
  prompt_key: prompt
  response_key: response
  messages_key: null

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
