"""Where batches go, from the `device` option and the Trainer."""

from dataclasses import dataclass

import torch

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Destination:
    device: torch.device | None = None  # None where nothing says, which means the host
    gpu: torch.device | None = None  # the CUDA device that memory is pinned for
    moves_all: bool = False  # whether what the hand-over leaves is moved too, as a Trainer otherwise does


def check_device(device: object) -> None:
    if device == "auto":
        return
    try:
        torch.device(device if isinstance(device, str | torch.device) else "")
    except RuntimeError:
        raise ValueError(f"device={device!r} is not valid. Give 'auto', 'cpu', or a device like 'cuda:0'.") from None


def destination_of(asked: str, trainers: torch.device | None, hooks_want_host: bool) -> Destination:
    """`trainers` is the device of the running Trainer, if there is one."""
    trainers_gpu = trainers if trainers is not None and trainers.type == "cuda" else None
    if asked == "auto":
        return Destination(_HOST if trainers_gpu is not None and hooks_want_host else trainers, trainers_gpu)
    device = torch.device(asked)
    if device.type == "cuda":
        device = _present_gpu(device)
        return Destination(device, device, moves_all=True)
    if device.type != "cpu":
        return Destination(device, moves_all=True)
    if trainers is None and torch.cuda.is_available():
        return Destination(_HOST, _present_gpu(torch.device("cuda")))
    return Destination(_HOST, trainers_gpu)


def _present_gpu(device: torch.device) -> torch.device:
    """With its number, since each thread has a current device of its own."""
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"device={str(device)!r} is not there: torch finds {count} CUDA devices. Set device='auto'.")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
