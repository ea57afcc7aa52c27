# The Well: arrays of (trajectory, time, ...), cut into windows along time.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/turbulent_radiative_layer_2D/data/train
val: ${oc.select:data_dir,data}/turbulent_radiative_layer_2D/data/valid
test: ${oc.select:data_dir,data}/turbulent_radiative_layer_2D/data/test
fields:
  density: t0_fields/density
  pressure: t0_fields/pressure
  velocity: t1_fields/velocity
window: 5  # such as four steps in and one out
window_axis: 1
split_by: group
batch_size: 4
