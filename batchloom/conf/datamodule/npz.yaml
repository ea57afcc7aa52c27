# Arrays in NPZ and NPY files. The keys are the arguments of batchloom.NPZDataModule, at their defaults.
defaults: [common, _self_]

_target_: batchloom.NPZDataModule
train: null
val: null
test: null
predict: null

fields: null
row_axis: 0
ragged: null
balance: null
window: null
stride: 1
window_axis: 0
window_pad: null
decode: null
align: true
patch: null
patch_stride: null
eval_patch_stride: null
patch_jitter: false
