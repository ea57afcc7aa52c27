"""Keeps the result of a test independent of the tests that ran before it in the same process."""

import contextlib
import logging
import os
import random
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

# An earlier test may have left a Loader in mid-epoch. Its threads end only when the collector finds it.
THREADS_OF_EARLIER_TESTS = weakref.WeakSet()


@pytest.fixture(autouse=True)
def isolated_process_state():
    """Seeds the global generators, and undoes what Lightning and Hydra change for the whole process."""
    THREADS_OF_EARLIER_TESTS.update(threading.enumerate())
    with restored_process_state():
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


@contextlib.contextmanager
def restored_process_state():
    """For fixtures that outlive a test, and so run outside `isolated_process_state`."""
    with _restored_environment(), _restored_logging(), _restored_signal_handlers(), _restored_torch_loader():
        yield


@contextlib.contextmanager
def _restored_environment():
    """`seed_everything` and Lightning's launchers set variables, and the commands extend the module path."""
    variables = dict(os.environ)
    module_path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = module_path
        if dict(os.environ) != variables:
            os.environ.clear()
            os.environ.update(variables)


@contextlib.contextmanager
def _restored_logging():
    """Hydra replaces the root logger's handlers, and the commands change Lightning's level."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    levels = {logger: logger.level for logger in (root, logging.getLogger("lightning.pytorch"))}
    try:
        yield
    finally:
        root.handlers[:] = handlers
        for logger, level in levels.items():
            logger.setLevel(level)


@contextlib.contextmanager
def _restored_signal_handlers():
    """A Trainer installs handlers of its own, and does not always remove them."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _restored_torch_loader():
    """Lightning wraps these methods while it calls a `*_dataloader` hook, and leaves them wrapped if the hook raises.

    A DataLoader that is made afterwards with positional arguments can then no longer be given another sampler.
    """
    classes = (DataLoader, BatchSampler)
    attributes = {cls: dict(vars(cls)) for cls in classes}
    try:
        yield
    finally:
        for cls in classes:
            for method in ("__init__", "__setattr__", "__delattr__"):
                _restore_attribute(cls, method, attributes[cls])
                _restore_attribute(cls, f"__old{method}", attributes[cls])


def _restore_attribute(cls, name, original):
    if vars(cls).get(name) is original.get(name):
        return
    if name in original:
        setattr(cls, name, original[name])
    else:
        delattr(cls, name)
