"""Benchmarks. Run each from the checkout, as `python -m benchmarks.NAME`.

Four modules are shared by the others: `measuring` times and prints, `workloads` makes the files, `readers` has the
hand-written readers that batchloom is compared with, and `resnet` has a model to train.
"""
