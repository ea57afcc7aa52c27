# PDEBench, 2-D compressible flow: arrays of (trajectory, time, x, y), at every second grid point in x and y.
defaults: [hdf5, _self_]

train: ${oc.select:data_dir,data}/pdebench/2D_CFD_Rand_M0.1_Eta0.01_Zeta0.01_periodic_128_Train.hdf5
val: 0.1
split_by: group  # whole trajectories
window_axis: 1
stride: 21  # the steps of a trajectory, so that each gives one sample
fields:
  x:
    path: [density, pressure, Vx, Vy]
    steps: "0:10"
    select: "::2, ::2"
    stack_axis: -1
  y:
    path: ${..x.path}
    steps: "10:21"
    select: ${..x.select}
    stack_axis: -1
  grid_x: {path: x-coordinate, static: true, select: "::2"}
  grid_y: {path: y-coordinate, static: true, select: "::2"}
batch_size: 8
