# A small causal transformer, for datamodule=language_model.
_target_: batchloom.models.transformer.Transformer.for_data
_partial_: true
_convert_: all

width: 96
layers: 2
heads: 4
dropout: 0.0
lr: 0.005
weight_decay: 0.1
sample_length: 400  # tokens to generate and print after training
