# nnU-Net's preprocessed cases: CASE.b2nd and CASE_seg.b2nd. The label -1 lies outside the scanned region.
defaults: [hdf5, _self_]

train:
  join:
    image: ${oc.select:data_dir,data}/nnUNetPlans_3d_fullres/*[!g].b2nd  # all but *_seg.b2nd
    label: ${oc.select:data_dir,data}/nnUNetPlans_3d_fullres/*_seg.b2nd
val: 0.2
row_axis: null
patch: [32, 64, 64]
patch_stride: [16, 32, 32]
eval_patch_stride: ${.patch}
patch_jitter: true
batch_size: 4
