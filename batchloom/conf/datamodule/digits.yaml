# The 1,797 UCI handwritten digits that ship with batchloom.
defaults: [hdf5, _self_]

train:
  _target_: batchloom.demos.digits.path
val: 0.15
test: 0.15
