# A small CNN for images, or an MLP for anything else. Its sizes and classes come from the data.
_target_: batchloom.models.classifier.Classifier.for_data
_partial_: true
_convert_: all

input_key: null  # by default `x`, else the larger of the first two fields
label_key: null  # by default `y`, else the other of those two
width: 16  # channels of the first convolution
hidden: 128  # units of each hidden linear layer
lr: 0.005
weight_decay: 0.05
