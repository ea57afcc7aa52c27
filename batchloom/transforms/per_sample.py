"""`PerSample`, which gives other libraries' transforms a place in the list."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from batchloom.config_values import plain
from batchloom.errors import check_choice, listed
from batchloom.near_misses import KnownKeywords, check_spelling
from batchloom.opaque import hide_fields
from batchloom.transforms.base import Key, is_channels_last, names_classes
from batchloom.transforms.batches import batch_as_dict, rebuild_batch


@dataclass(eq=False)
class PerSample(KnownKeywords):
    """Runs a function on each sample, at its place in the list, with the global generators seeded for the sample.

    It runs in the loader's `num_workers` processes, or without those in the thread that iterates.

    Args:
        function: It takes a sample, as a dict or tuple of tensors without any padding, and returns it.
        field: If set, the function takes and returns only that field's tensor. The fields of a list get the same
            seed. A transform of albumentations gets the field as its `image`, in HWC order. Of a list, one that is
            named like a mask is the `mask` of the first other.
        evaluate: Whether it also runs in evaluation.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> from batchloom import Loader, NPZDataset
        >>> from batchloom.transforms import PerSample
        >>> np.savez("zeros.npz", x=np.zeros((4, 3), np.float32))
        >>> noise = PerSample(lambda x: x + torch.randn_like(x), "x")
        >>> first, again = (next(iter(Loader(NPZDataset("zeros.npz"), transform=noise))) for _ in range(2))
        >>> bool(first["x"].all()), torch.equal(first["x"], again["x"])
        (True, True)
    """

    function: Callable[..., Any]
    field: Key | list[Key] | None = None
    evaluate: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        check_spelling(self, name)
        super().__setattr__(name, value)
        if name == "function":
            self._takes_image = isinstance(value, albumentations_classes())

    def __post_init__(self) -> None:
        hide_fields(type(self))
        self.field = plain(self.field)
        if isinstance(self.function, type) or not callable(self.function):
            raise ValueError(
                f"PerSample's function={self.function!r:.200} is not valid. Give a function or a callable object "
                "first, and then the field."
            )
        if self.field is not None and not (self.fields and all(type(key) in (str, int) for key in self.fields)):
            raise ValueError(
                f"PerSample's field={self.field!r:.200} is not valid. Give a batch key, or a list of them."
            )
        if self.field is None and self._takes_image:
            raise ValueError(f"{self} needs the `field` that holds the image.")
        check_choice("PerSample's evaluate", self.evaluate, (False, True))

    @property
    def fields(self) -> list[Key]:
        """The keys in `field`, as a list even if there is one or none."""
        return self.field if isinstance(self.field, list) else [] if self.field is None else [self.field]

    def apply(self, sample: Any, seed_rngs: Callable[[], None], may_lack_fields: bool) -> Any:
        """The sample after the function."""
        if self.field is None:
            seed_rngs()
            return self._call(sample)
        fields = batch_as_dict(sample, self)
        keys = [key for key in self.fields if key in fields]
        if len(keys) < len(self.fields) and not may_lack_fields:
            raise ValueError(
                f"{self} needs a value of {listed(self.fields)} for each sample, but those have {listed(fields)}."
            )
        if self._takes_image:
            return rebuild_batch(fields | self._augmented(fields, keys, seed_rngs), like=sample)
        for key in keys:
            seed_rngs()
            fields[key] = self._call(fields[key])
        return rebuild_batch(fields, like=sample)

    def _call(self, value: Any) -> Any:
        result = self.function(value)
        if result is None:
            raise ValueError(f"{self} returned None. It must return the {'field' if self.fields else 'sample'}.")
        return result

    def _augmented(self, fields: dict[Any, Any], keys: list[Key], seed_rngs: Callable[[], None]) -> dict[Key, Any]:
        """These fields after albumentations. It neither blends nor recolours what it gets as a `mask`."""
        images = [key for key in keys if not names_classes(key)] or keys
        masks = [key for key in keys if key not in images]
        calls = [{"image": images[0], "mask": mask} for mask in masks]
        calls += [{"image": key} for key in images[bool(masks) :]]

        made: dict[Key, Any] = {}
        for call in calls:
            seed_rngs()
            results = self.function(**{target: self._as_image(key, fields[key]) for target, key in call.items()})
            made |= {key: _laid_out_like(fields[key], results[target]) for target, key in call.items()}
        return made

    def _as_image(self, key: Key, pixels: Any) -> np.ndarray:
        if getattr(pixels, "ndim", None) not in (2, 3):
            found = tuple(pixels.shape) if isinstance(pixels, torch.Tensor) else type(pixels).__name__
            raise ValueError(
                f"{self} takes one image of two or three axes, but {key!r} is {found}. "
                "For encoded files, put DecodeImage first. For videos and volumes, call it in a function of your own."
            )
        array = pixels.numpy()
        if not _is_planar(array):
            return np.ascontiguousarray(array)
        image = np.empty((*array.shape[1:], len(array)), array.dtype)
        for channel, plane in enumerate(array):  # five times as fast as a transposed copy
            image[..., channel] = plane
        return image

    def __str__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"PerSample({name})" if self.field is None else f"PerSample({name}, {self.field!r})"


def albumentations_classes() -> tuple[type, ...]:
    """Those of its pipelines and transforms, or none if the program has not imported it."""
    albumentations = sys.modules.get("albumentations")
    return tuple(filter(None, (getattr(albumentations, name, None) for name in ("BaseCompose", "BasicTransform"))))


def _is_planar(pixels: torch.Tensor | np.ndarray) -> bool:
    return pixels.ndim == 3 and not is_channels_last(pixels.shape)


def _laid_out_like(pixels: torch.Tensor, result: Any) -> torch.Tensor:
    """albumentations gives HWC arrays, unless its last step makes a tensor."""
    if isinstance(result, torch.Tensor):
        return result
    if _is_planar(pixels):
        result = np.atleast_3d(result).transpose(2, 0, 1)
    return torch.from_numpy(np.ascontiguousarray(result))
