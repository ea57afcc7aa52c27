"""What the benchmarks of the presets share: a preset's arguments, and counts of the bytes that an epoch decodes."""

import math

import h5py
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from batchloom import HDF5DataModule


def preset_arguments(preset, folder, overrides=()):
    """The preset's arguments for `HDF5DataModule`. Nothing is held out, since the per-sample Datasets read it all."""
    all_overrides = [f"datamodule={preset}", f"data_dir='{folder}'", "datamodule.val=null", *overrides]
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        config = compose("batchloom_train", all_overrides)
    return dict(instantiate(config.datamodule).hparams)


def new_loader(arguments):
    """A training loader that opens its files anew."""
    return HDF5DataModule(**arguments).train_dataloader()


def bytes_decoded_in_an_epoch(arguments):
    with new_loader(arguments) as loader:
        for _ in loader:
            pass
        return loader.stats()["bytes_decoded"]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def chunk_bytes(paths, share_read):
    """What the compressed chunks in these files decode to. `share_read(array)` is the part of an array to count."""
    sizes = []

    def add_size(name, item):
        if isinstance(item, h5py.Dataset) and item.compression:
            array_bytes = item.id.get_num_chunks() * math.prod(item.chunks) * item.dtype.itemsize
            sizes.append(share_read(item) * array_bytes)

    for path in paths:
        with h5py.File(path) as file:
            file.visititems(add_size)
    return int(sum(sizes))
