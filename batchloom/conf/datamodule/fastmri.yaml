# fastMRI: a file for each volume and a sample for each slice. Volumes differ in the shape of kspace.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/fastmri/singlecoil_train
val: ${oc.select:data_dir,data}/fastmri/singlecoil_val
fields:
  kspace: kspace
  target: reconstruction_esc  # reconstruction_rss for multi-coil data
  max: "@max"
  acquisition: "@acquisition"
ragged: pad
split_by: file
batch_size: 4
