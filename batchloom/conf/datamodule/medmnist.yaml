# MedMNIST: one NPZ holds all three splits.
defaults: [npz, _self_]

train: ${oc.select:data_dir,data}/pathmnist.npz
val: ${.train}
test: ${.train}
fields:
  x: "{split}_images"
  y: "{split}_labels"
