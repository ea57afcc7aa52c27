# A small recurrent language model, for datamodule=language_model.
_target_: batchloom.models.lstm.LSTM.for_data
_partial_: true
_convert_: all

embedding: 64
hidden: 192
layers: 1
dropout: 0.0
lr: 0.01
weight_decay: 0.1
sample_length: 400  # tokens to generate and print after training
