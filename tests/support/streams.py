"""Datasets as users write them, whose samples show the state of the global random generators."""

import io
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset


def noisy(row):
    return {"y": row, "noise": random.random() + np.random.rand() + torch.rand(()).item()}


class Noisy:
    def __len__(self):
        return 23

    def __getitem__(self, row):
        return noisy(row)


class Forgetful(IterableDataset):
    def __iter__(self):
        return map(noisy, range(23))


class Stream(IterableDataset):
    """Goes on from loaded state, and starts again after its end."""

    def __init__(self):
        self.at = self.start = 0

    def __iter__(self):
        self.at = self.start
        self.start = 0
        while self.at < 23:
            self.at += 1
            yield noisy(self.at - 1)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class SizedStream(Stream):
    def __len__(self):
        return 23


def with_noise(batch, rng):
    return batch | {"noise": rng.normal()}


def through_disk(state):
    """`state` as it comes back from a checkpoint."""
    stored = io.BytesIO()
    torch.save(state, stored)
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
