# ANI-1x: a group for each molecule, with a row for each conformation. Energies that were not computed are NaN.
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/ani1x-release.h5
  where: energy is finite
val: 0.1
split_by: group
fields:
  coordinates: "*/coordinates"
  atomic_numbers: {path: "*/atomic_numbers", static: true}
  energy: "*/wb97x_dz.energy"
ragged: pad
batch_size: 512
