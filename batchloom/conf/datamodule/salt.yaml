# Jets as salt reads them: the compound tables `jets` of (jet,) and `tracks` of (jet, track).
defaults: [hdf5, _self_]

train:
  path: ${oc.select:data_dir,data}/jets/pp_output_train.h5
  where: ["jets.pt_btagJes > 20000", "jets.eta_btagJes > -2.5", "jets.eta_btagJes < 2.5"]
val:
  path: ${oc.select:data_dir,data}/jets/pp_output_val.h5
  where: ${..train.where}
fields:
  jet: [jets.pt_btagJes, jets.eta_btagJes]
  tracks:
    path:
      - tracks.d0
      - tracks.z0SinTheta
      - tracks.dphi
      - tracks.deta
      - tracks.qOverP
      - tracks.IP3D_signed_d0_significance
      - tracks.IP3D_signed_z0_significance
      - tracks.numberOfPixelHits
      - tracks.numberOfSCTHits
    stack_axis: -1
  valid: tracks.valid
  y: jets.flavour_label
batch_size: 1000
