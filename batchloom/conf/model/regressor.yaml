_target_: batchloom.models.regressor.Regressor.for_data
_partial_: true
_convert_: all

input_key: null  # by default `x`, else the first field
label_key: null  # by default `y`, else the next field
width: 16  # channels of the first convolution
hidden: 128
lr: 0.005
weight_decay: 0.05
