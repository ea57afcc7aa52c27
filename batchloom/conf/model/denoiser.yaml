# A small speech enhancer, for datamodule=speech.
_target_: batchloom.models.denoiser.Denoiser.for_data
_partial_: true
_convert_: all

hidden: 96
lr: 0.003
