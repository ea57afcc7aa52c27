# Caffe's and Mocha's HDF5 layers: a text file names one HDF5 file on each line.
defaults: [hdf5, _self_]

train: train.txt
fields: [data, label]
