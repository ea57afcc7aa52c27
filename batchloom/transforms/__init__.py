"""Transforms of whole batches, for the `transform` option of a Loader or a DataModule.

Shapes and axes are those of one sample, without the batch axis. Images are CHW or HW.

Every transform takes a `field`: a batch key, or a position such as 0 where batches are tuples. The
fields of a list get the same random draws, so that an image and its mask are cropped and flipped alike.

A bad argument raises `ValueError` when the transform is made. A field that does not suit the transform raises
`ValueError` at the first batch that shows it, and the message names the sample.
"""

from batchloom.transforms.axes import Permute, Reshape
from batchloom.transforms.decoding import DecodeImage
from batchloom.transforms.geometry import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from batchloom.transforms.per_sample import PerSample
from batchloom.transforms.values import Cast, Normalize, Scale, SubtractMean

__all__ = [
    "Cast",
    "CenterCrop",
    "DecodeImage",
    "Normalize",
    "PerSample",
    "Permute",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Reshape",
    "Resize",
    "Scale",
    "SubtractMean",
]
