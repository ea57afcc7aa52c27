"""Benchmarks. Run each from the checkout, as `python -m benchmarks.NAME`.

Some modules only serve the others: `measuring` times and prints, `workloads` makes the files, `readers` and `rivals`
have what batchloom is compared with, `presets` builds loaders from configs, and `resnet` has a model to train.
"""
