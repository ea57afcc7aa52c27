"""Files with random types, chunks and filters."""

import h5py
import hdf5plugin
import numpy as np

DTYPES = ["u1", "i2", ">i2", "u2", "i4", ">u4", "i8", "f2", "f4", ">f4", "f8", "c8", "?"]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "lzf"},
    dict(hdf5plugin.Zstd()),
    {"shuffle": True, **hdf5plugin.LZ4()},
    dict(hdf5plugin.LZ4(nbytes=64)),
    dict(hdf5plugin.Blosc()),
    dict(hdf5plugin.Blosc2()),
    dict(hdf5plugin.Bitshuffle()),
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_values(rng, shape, dtype):
    return (rng.integers(0, 2 if dtype == "?" else pick(rng, [3, 120]), shape)).astype(dtype)


def write_random_file(rng, stem, arrays):
    kind = pick(rng, ["h5", "h5", "h5", "stored", "deflated"])
    if kind != "h5":
        arrays = {key: np.asfortranarray(v) if rng.random() < 0.3 else v for key, v in arrays.items()}
        (np.savez if kind == "stored" else np.savez_compressed)(f"{stem}.npz", **arrays)
        return f"{stem}.npz"
    settings = {"libver": pick(rng, ["earliest", "latest"]), "userblock_size": pick(rng, [0, 0, 512])}
    with h5py.File(f"{stem}.h5", "w", **settings) as file:
        for key, values in arrays.items():
            options = {}
            if values.size and rng.random() < 0.8:
                chunks = [n if rng.random() < 0.4 else rng.integers(1, min(n, 40) + 1) for n in values.shape]
                options = {"chunks": tuple(chunks), **pick(rng, FILTERS)}
            file.create_dataset(key, data=values, **options)
    return f"{stem}.h5"
