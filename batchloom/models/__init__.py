"""Small LightningModules for `train.py`."""
