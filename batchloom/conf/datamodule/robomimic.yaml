# robomimic: a group for each demonstration, cut into windows that are padded at its end.
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/robomimic/lift/ph/low_dim_v141.hdf5
  groups: mask/train
val:
  path: ${..train.path}
  groups: mask/valid
fields:
  eef_pos: data/*/obs/robot0_eef_pos
  eef_quat: data/*/obs/robot0_eef_quat
  gripper_qpos: data/*/obs/robot0_gripper_qpos
  object: data/*/obs/object
  actions: data/*/actions
window: 10
window_pad: edge
