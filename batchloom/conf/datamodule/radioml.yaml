# RadioML 2018.01A: I/Q frames, a one-hot modulation and the SNR.
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/GOLD_XYZ_OSC.0001_1024.hdf5
  rows: null  # a subset, such as "::4"
val: 0.1
test: 0.1
fields:
  x: X
  y: "Y"
  snr: Z
