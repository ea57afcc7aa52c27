"""Deciding where batches go, from the `device` option and the Trainer."""

from dataclasses import dataclass

import torch

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Destination:
    """Where a loader puts its batches.

    Attributes:
        device: Their device. It is None if neither the option nor a Trainer names one; they then stay on the host.
        gpu: The CUDA device that memory is pinned for. Batches may still stay on the host, for others to copy.
        moves_all: Whether the loader also moves what is not a dense tensor, which is otherwise left to the Trainer.
    """

    device: torch.device | None = None
    gpu: torch.device | None = None
    moves_all: bool = False

    @property
    def on_gpu(self) -> bool:
        """Whether the loader itself copies batches to a CUDA device."""
        return self.gpu is not None and self.device == self.gpu


def check_device(device: object) -> None:
    """Raise unless this is a valid value of the `device` option."""
    if device != "auto" and not _names_a_device(device):
        raise ValueError(f"device={device!r} is not valid. Give 'auto', 'cpu', or a device like 'cuda:0'.")


def _names_a_device(value: object) -> bool:
    if not isinstance(value, str | torch.device):
        return False
    try:
        torch.device(value)
    except RuntimeError:
        return False
    return True


def destination_of(option: str, trainer_device: torch.device | None, hooks_want_host: bool) -> Destination:
    """The destination for a value of the `device` option. `trainer_device` is None unless a Trainer is running."""
    trainer_gpu = None
    if trainer_device is not None and trainer_device.type == "cuda":
        trainer_gpu = trainer_device

    if option == "auto":
        if trainer_gpu is not None and hooks_want_host:
            return Destination(_HOST, trainer_gpu)
        return Destination(trainer_device, trainer_gpu)

    device = torch.device(option)
    if device.type == "cuda":
        gpu = _numbered_gpu(device)
        return Destination(gpu, gpu, moves_all=True)
    if device.type != "cpu":
        return Destination(device, moves_all=True)

    # "cpu" gives host batches, pinned for the GPU that they are likely to be copied to.
    if trainer_device is None and torch.cuda.is_available():
        return Destination(_HOST, _numbered_gpu(torch.device("cuda")))
    return Destination(_HOST, trainer_gpu)


def _numbered_gpu(device: torch.device) -> torch.device:
    """The CUDA device, which must exist, with its number. A bare "cuda" could mean another device on each thread."""
    count = torch.cuda.device_count()
    index = 0 if device.index is None else device.index
    if index >= count:
        raise ValueError(f"device={str(device)!r} is not there: torch finds {count} CUDA devices. Set device='auto'.")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
