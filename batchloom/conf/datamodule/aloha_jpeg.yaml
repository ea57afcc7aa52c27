# As `aloha`, where each frame is a JPEG that is padded to the longest of its episode.
defaults: [aloha, _self_]

ragged: pad
transform:
  - _target_: batchloom.transforms.DecodeImage
    field: [cam_high, cam_left_wrist, cam_right_wrist]
