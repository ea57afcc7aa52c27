"""Damages files at random and reads them. Run as `python file_fuzzing.py FOLDER ROUNDS [FIRST_SEED]`.

It is a process of its own so that it can cap its memory and time, and so that a crash is a result.
"""

import contextlib
import faulthandler
import io
import json
import os
import resource
import sys
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from batchloom import DataError, HDF5Dataset
from batchloom.storage.store import Store

VALUES = np.random.default_rng(0).integers(7, size=(48, 50)).astype("<i4")
NUMBERS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x40", b"\x40\0\0\0", b"\xff" * 8]
WORDS = [b"-", b"99999999999", b"0", b"(", b"[" * 300, b"'O'", b"L", b",", b"'", b"\\", b"\n", b"~", b"#", b'"', b"\0"]
CODECS = {
    "gzip": {"compression": "gzip", "shuffle": True},
    "fletcher32": {"fletcher32": True},
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4(nbytes=1000)),
    "blosc": dict(hdf5plugin.Blosc()),
    "blosc2": dict(hdf5plugin.Blosc2()),
    "bitshuffle": dict(hdf5plugin.Bitshuffle()),
    "zstd with fletcher32": {"fletcher32": True, **hdf5plugin.Zstd()},
}
UNCHECKED = ("zstd", "lz4", "blosc", "blosc2", "bitshuffle")  # no checksum, so wrong values can pass


def damaged(rng, data, spots):
    """`data` with a few changes at some of the `spots`."""
    data = bytearray(data)
    for at in sorted(rng.choice(spots, rng.integers(1, 4)), reverse=True):
        kind = rng.integers(10)
        if kind < 4:
            data[at : at + 1] = [byte ^ 1 << rng.integers(8) for byte in data[at : at + 1]]
        elif kind < 7:
            number = NUMBERS[rng.integers(len(NUMBERS))]
            data[at : at + len(number)] = number
        elif kind < 9:
            word = WORDS[rng.integers(len(WORDS))]
            replaced = len(word) if kind == 7 else 0
            data[at : at + replaced] = word
        else:
            del data[at : at + pick(rng, [1, 4, len(data)])]
    return bytes(data)


def pick(rng, options):
    return options[rng.integers(len(options))]


def read(path, full_check=False):
    dataset = HDF5Dataset(path, ["x"])
    with dataset, Store() as files:
        for array in dataset._fields()[0].arrays if full_check else ():
            array.verify(files)
        return np.array([sample["x"] for sample in dataset.__getitems__(range(len(dataset)))])


def npy_bytes(version=(1, 0)):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, VALUES, version)
    return stream.getvalue()


def zipped(member, method):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive, archive.open("x.npy", "w", force_zip64=True) as target:
        target.write(member)
    return stream.getvalue()


def fuzz_zip(rng, folder):
    method = pick(rng, [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 2 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
    data = zipped(npy_bytes(), method)
    spots = pick(rng, [range(190), range(len(data) - 75, len(data)), range(len(data))])
    (folder / "a.npz").write_bytes(damaged(rng, data, spots))
    np.testing.assert_array_equal(read(folder / "a.npz", full_check=True), VALUES, strict=True)


def fuzz_npy_header(rng, folder):
    """No checksum covers it, and a damaged header may be another valid one: NumPy says what is right."""
    data = damaged(rng, npy_bytes(pick(rng, [(1, 0), (2, 0), (3, 0)])), range(pick(rng, [80, 128])))
    (folder / "a.npy").write_bytes(data)
    (folder / "a.npz").write_bytes(zipped(data, zipfile.ZIP_DEFLATED))
    found = read(folder / pick(rng, ["a.npy", "a.npz"]))
    expected = np.load(io.BytesIO(data))
    assert found.tolist() == expected.tolist() or expected.dtype.kind in "SU"


def fuzz_chunk(rng, folder):
    codec = pick(rng, list(CODECS))
    with h5py.File(folder / "a.h5", "w") as file:
        array = file.create_dataset("x", data=VALUES, chunks=(16, 50), **CODECS[codec])
        chunk = array.id.read_direct_chunk((16, 0))[1]
        array.id.write_direct_chunk((16, 0), damaged(rng, chunk, range(pick(rng, [20, len(chunk)]))) or b"\0")
    found = read(folder / "a.h5")
    sure = np.r_[:16, 32:48] if codec in UNCHECKED else np.r_[:48]
    np.testing.assert_array_equal(found[sure], VALUES[sure], strict=True)


def fuzz_list(rng, folder):
    """Damage may comment a line out or cut the list short, but each line left means its own file."""
    parts = {"first é.npy": VALUES[:5], "second.npy": VALUES[5:9]}
    if not (folder / "second.npy").exists():
        for name, values in parts.items():
            np.save(folder / name, values)
    data = '# shards\r\n"first é.npy"\r\nsecond.npy \r\n'.encode(pick(rng, ["utf-8", "utf-8-sig", "utf-16"]))
    data = damaged(rng, data, range(len(data)))
    (folder / "list.txt").write_bytes(data.translate(None, b"/\\*?"))  # no other folders, no globs
    assert read(folder / "list.txt").tolist() in [values.tolist() for values in (VALUES[:9], *parts.values())]


def main(folder, rounds, first=0):
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + 2**29,) * 2)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    outcomes = Counter()
    for fuzz in (fuzz_zip, fuzz_npy_header, fuzz_chunk, fuzz_list):
        own = folder / fuzz.__name__
        home = own / "home"
        home.mkdir(parents=True, exist_ok=True)
        os.environ["HOME"] = str(home)
        with contextlib.chdir(own):
            for seed in range(first, first + rounds):
                faulthandler.dump_traceback_later(30, exit=True)
                try:
                    fuzz(np.random.default_rng(seed), own)
                    outcomes[f"{fuzz.__name__} read"] += 1
                except DataError:
                    outcomes[f"{fuzz.__name__} refused"] += 1
                except Exception as error:
                    outcomes[f"{fuzz.__name__} FAILED at seed {seed}: {error!r:.200}"] += 1
    print(json.dumps(outcomes, indent=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
