"""The DataModules, which serve datasets to Lightning, and the callbacks around them. Start at `base.py`."""
