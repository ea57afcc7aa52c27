# ModelNet40 as PointNet ships it. The lists' paths start with data/, so run from the folder above that.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/modelnet40_ply_hdf5_2048/train_files.txt
val: 0.1
test: ${oc.select:data_dir,data}/modelnet40_ply_hdf5_2048/test_files.txt
fields:
  x: data
  y: label
