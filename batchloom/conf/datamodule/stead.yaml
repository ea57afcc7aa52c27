# STEAD: each array under data/ is one trace, and its labels are its attributes.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/STEAD/chunk*.hdf5
val: 0.05
test: 0.1
fields:
  x: data/*
  y: data/*@trace_category
row_axis: null
