# A small click-through model, for datamodule=click_history.
_target_: batchloom.models.clicks.ClickModel.for_data
_partial_: true
_convert_: all

buckets: 4096  # rows of each embedding table; ids share them by remainder
width: 8
hidden: 64
use_history: true  # false masks every event
lr: 0.005
