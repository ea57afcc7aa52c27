"""The Lightning face: splits, hooks and checkpoints. Subclasses only build datasets."""
