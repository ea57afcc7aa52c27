"""Transforms of whole batches."""

from batchloom.transforms.geometry import RandomFlip

__all__ = ["RandomFlip"]
