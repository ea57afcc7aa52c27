"""Transforms of whole batches. Shapes and axes are those of one sample, and images are CHW or HW."""

from batchloom.transforms.axes import Permute, Reshape
from batchloom.transforms.decoding import DecodeImage
from batchloom.transforms.geometry import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from batchloom.transforms.values import Cast, Normalize, Scale, SubtractMean

__all__ = [
    "Cast",
    "CenterCrop",
    "DecodeImage",
    "Normalize",
    "Permute",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Reshape",
    "Resize",
    "Scale",
    "SubtractMean",
]
