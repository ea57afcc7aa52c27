seed_everything: 0
data:
  train: digits.h5
  val: 0.2
  fields: [x, y]
  batch_size: 64
trainer:
  max_epochs: 5
  log_every_n_steps: 10
