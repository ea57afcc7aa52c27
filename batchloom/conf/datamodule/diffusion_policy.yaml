# Diffusion Policy's Push-T: a Zarr store with all episodes end to end.
# A sample is 16 steps, of which one may lie before its episode and seven after it.
defaults: [zarr, _self_]

train:
  path: ${oc.select:data_dir,data}/pusht/pusht_cchi_v7_replay.zarr
  episodes: {ends: meta/episode_ends}
val: 0.02  # of the episodes
fields:
  image: {path: data/img, steps: "-1:15", pad: edge}
  agent_pos: {path: data/state, steps: "-1:15", pad: edge, select: ":2"}
  action: {path: data/action, steps: "-1:15", pad: edge}
  executed: {path: data/action, steps: "0:8"}  # it has no `pad`, so these steps are all real
transform:
  - {_target_: batchloom.transforms.Permute, field: image, dims: [0, 3, 1, 2]}
  - {_target_: batchloom.transforms.Scale, field: image, factor: 0.00392156862745098}  # 1 / 255
batch_size: 64
