"""The global random generators of a model, as for dropout, so that a resumed run draws what an unbroken one would."""

import json
import random
import time
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from batchloom.loading.machine import is_distributed
from batchloom.loading.stages.seeding import seed_global_rngs
from batchloom.sampling.hashing import key_of

_DEVICES_WITH_GENERATOR = ("cuda", "mps", "xpu")
_SECONDS_TO_WAIT = 120  # for all ranks to come to the same checkpoint
_SECONDS_TO_WAIT_AFTER_FAULT = 5  # then some may never come
_SECONDS_BETWEEN_LOOKS = 0.005


@dataclass(frozen=True)
class GeneratorStates:
    """The states of Python's generator, of NumPy's, and of torch's on the CPU and on the model's device."""

    python: Any
    numpy: Any
    by_device_type: dict[str, torch.Tensor]

    @classmethod
    def now(cls, device: torch.device) -> Self:
        states = {"cpu": torch.get_rng_state()}
        if device.type in _DEVICES_WITH_GENERATOR:
            states[device.type] = torch.get_device_module(device).get_rng_state(device)
        return cls(random.getstate(), np.random.get_state(legacy=False), states)

    def restore(self, device: torch.device) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.by_device_type["cpu"])
        if device.type != "cpu" and device.type in self.by_device_type:
            torch.get_device_module(device).set_rng_state(self.by_device_type[device.type], device)

    def as_text(self) -> str:
        """The form that checkpoints hold."""
        by_device_type = {name: state.numpy().tobytes().hex() for name, state in self.by_device_type.items()}
        return json.dumps([self.python, self.numpy, by_device_type], default=np.ndarray.tolist)

    @classmethod
    def from_text(cls, text: str) -> Self:
        (version, words, spare_normal), numpy, by_device_type = json.loads(text)
        states = {
            name: torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            for name, state in by_device_type.items()
        }
        return cls((version, tuple(words), spare_normal), numpy, states)


def seed_for_validation(trainer: Any) -> None:
    """Give a validation within a fit draws of its own. A resume may skip it, so it must not use up training's."""
    seed = int(key_of(torch.initial_seed(), "validation", trainer.global_step))
    seed_global_rngs(seed)
    device = trainer.strategy.root_device
    if device.type in _DEVICES_WITH_GENERATOR:
        torch.get_device_module(device).manual_seed(seed)


def texts_by_rank(trainer: Any, states: GeneratorStates) -> list[str | None]:
    """What a checkpoint holds: this rank's states, and on rank 0 those of all ranks that save it too.

    They travel through the process group's store. In a collective, rank 0 would wait for a rank that has failed, and
    the checkpoint would be lost.
    """
    texts: list[str | None] = [None] * trainer.world_size
    texts[trainer.global_rank] = states.as_text()
    if trainer.world_size == 1 or not is_distributed():
        return texts

    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"batchloom/generators/{trainer.global_step}/{rank}" for rank in range(trainer.world_size)]
    if not trainer.is_global_zero:
        store.set(keys[trainer.global_rank], states.as_text())
        return texts

    deadline = time.monotonic() + (_SECONDS_TO_WAIT_AFTER_FAULT if trainer.interrupted else _SECONDS_TO_WAIT)
    while not store.check(keys[1:]) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    for rank in range(1, trainer.world_size):
        if store.check([keys[rank]]):
            texts[rank] = store.get(keys[rank]).decode()
            store.delete_key(keys[rank])
    return texts
