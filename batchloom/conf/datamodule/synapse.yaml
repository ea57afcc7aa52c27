# Synapse as TransUNet prepares it: each NPZ is one slice.
defaults: [npz, _self_]

train: ${oc.select:data_dir,data}/Synapse/train_npz
fields: [image, label]
row_axis: null
