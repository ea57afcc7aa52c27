# ACT and ALOHA: a file for each episode. A sample is one moment, with the actions from there on.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/aloha/episode_*.hdf5
val: 0.2
split_by: file
fields:
  qpos: observations/qpos
  cam_high: observations/images/cam_high
  cam_left_wrist: observations/images/cam_left_wrist
  cam_right_wrist: observations/images/cam_right_wrist
  action: {path: action, steps: "0:100", pad: 0}
batch_size: 8
