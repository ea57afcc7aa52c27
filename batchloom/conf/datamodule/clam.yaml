# CLAM: a file of tile features for each slide, and a table with each slide's patient and label.
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/clam/h5_files
  table:
    path: ${oc.select:data_dir,data}/clam/labels.csv
    key: slide_id
val: 0.1
test: 0.1
split_by: {field: "@case_id"}
fields: {features: features, coords: coords, y: "@label"}
row_axis: null
ragged: list
batch_size: 1
