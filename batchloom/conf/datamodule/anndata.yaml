# Single cells in AnnData files: dense rows of the sparse counts, and codes for the cell types of all files.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/cells/*.h5ad
val: 0.1
test: 0.1
split_by:
  field: obs/donor_id
fields:
  x: X
  y: obs/cell_type
