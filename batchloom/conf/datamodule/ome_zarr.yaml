# 3-D segmentation from OME-Zarr 0.4 or 0.5: a store for each image, with one mask under `labels`.
# Both are read at their finest level. Axes of time and channel come whole.
defaults: [zarr, _self_]

train: ${oc.select:data_dir,data}/ome/*.zarr
val: 0.1
fields: {image: /, label: labels/*}
row_axis: null
patch: [32, 64, 64]
patch_stride: [16, 32, 32]
eval_patch_stride: ${.patch}
patch_jitter: true
batch_size: 4
