# MATLAB v7.3: X is a 1-by-N cell array, or has the samples on its last dimension. Y is a column of N labels.
# HDF5 shows MATLAB's dimensions in reverse, so the samples are on the first axis of X and the second of Y.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/train.mat
val: 0.1
fields:
  x: {path: X, row_axis: 0}
  y: {path: Y, row_axis: 1}
ragged: pad
