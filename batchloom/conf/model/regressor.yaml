# Like the classifier, for targets that are numbers. It predicts in the units of the file.
_target_: batchloom.models.regressor.Regressor.for_data
_partial_: true
_convert_: all

input_key: null  # by default `x`, else the larger of the first two fields
label_key: null  # by default `y`, else the other of those two
width: 16  # channels of the first convolution
hidden: 128  # units of each hidden linear layer
lr: 0.005
weight_decay: 0.05
