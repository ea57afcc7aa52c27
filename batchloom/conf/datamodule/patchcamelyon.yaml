# PatchCamelyon, after gunzip: images and labels are in separate files.
defaults: [hdf5, _self_]

train:
  join:
    x: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_train_x.h5
    y: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_train_y.h5
val:
  join:
    x: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_valid_x.h5
    y: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_valid_y.h5
test:
  join:
    x: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_test_x.h5
    y: ${oc.select:data_dir,data}/pcam/camelyonpatch_level_2_split_test_y.h5
