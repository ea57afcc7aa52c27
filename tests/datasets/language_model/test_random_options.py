"""Random options and files of tokens, against plain NumPy slicing."""

import pickle
import random

import numpy as np
import pytest
from support import write_h5
from support.cases import seeds

from batchloom import DataError, LanguageModelDataset, Loader


def store(rng, path, tokens, mask):
    """Write the arrays in some format that can hold them."""
    kinds = ["plain", "gzip", "npz", "deflated"]
    if mask is None:
        kinds += ["npy", "fortran"]
        if tokens.ndim == 1:
            kinds.append("bin")
    kind = rng.choice(kinds)

    if kind == "bin":
        tokens.astype("u2").tofile(path.with_suffix(".bin"))
        return str(path.with_suffix(".bin"))

    tokens = tokens.astype(rng.choice(["u1", "i2", ">u2", "u4", "i8"]))
    if kind in ("npy", "fortran"):
        np.save(path.with_suffix(".npy"), np.asfortranarray(tokens) if kind == "fortran" else tokens)
        return str(path.with_suffix(".npy"))

    arrays = {"train": tokens}
    if mask is not None:
        arrays["train_mask"] = mask
    if kind in ("npz", "deflated"):
        save = np.savez if kind == "npz" else np.savez_compressed
        save(path.with_suffix(".npz"), **arrays)
        return str(path.with_suffix(".npz"))

    chunks = tuple(rng.randint(1, min(side, 40)) for side in tokens.shape)
    storage = {"chunks": chunks, "compression": "gzip"} if kind == "gzip" else {}
    return write_h5(path.with_suffix(".h5"), storage, **arrays)


def sliced(run, weights, start, seq_len, one_based, preinputs, batch_format, eos_token_id):
    """The sample whose window, with any preinputs, begins at `start`."""
    if one_based:
        run = run - 1
    if preinputs:
        start += seq_len
    window = slice(start, start + seq_len + 1)
    if batch_format == "hf":
        labels = run[window] if weights is None else np.where(weights[window], run[window], -100)
        sample = {"input_ids": run[window], "labels": labels}
    else:
        sample = {"inputs": run[window][:-1], "targets": run[window][1:]}
        if weights is not None:
            sample["mask"] = weights[window][1:]
        if preinputs:
            sample["preinputs"] = run[start - seq_len : start]
    if eos_token_id is not None:
        sample["position_ids"] = positions = [0]
        for token in next(iter(sample.values()))[:-1]:
            positions.append(0 if token == eos_token_id else positions[-1] + 1)
    return {key: list(values) for key, values in sample.items()}


def by_index(loader):
    return [
        (int(index), {key: values[row].tolist() for key, values in batch.items() if key != "index"})
        for batch in loader
        for row, index in enumerate(batch["index"])
    ]


@pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:.*files are too short")
@pytest.mark.parametrize("seed", seeds(150, quick=30))
def test_every_option_against_slicing(tmp_path, seed, monkeypatch):
    rng = random.Random(seed)
    values = np.random.default_rng(seed)
    monkeypatch.setenv("BATCHLOOM_NO_MMAP", rng.choice("001"))
    seq_len = rng.randint(1, 9)
    hf = rng.random() < 0.3
    masked = rng.random() < 0.4
    options = {
        "seq_len": seq_len,
        "one_based": rng.random() < 0.5,
        "preinputs": not hf and rng.random() < 0.4,
        "batch_format": "hf" if hf else "shifted",
        "eos_token_id": rng.choice([None, 3]),
    }
    offset = rng.choice([0, 0, 1, 11, "random", "random"])
    first = 0 if offset == "random" else offset
    length = 2 * seq_len + 1 if options["preinputs"] else seq_len + 1

    paths = []
    runs = []
    width = first + length + rng.choice([0, 0, 2, 30])
    for file in range(rng.randint(1, 4)):
        size = rng.choice([rng.randint(1, 40), rng.randint(1, 3000)])
        if file == 0:
            size += first + length  # so that there is at least one window
        shape = (rng.randint(1, 30), width) if rng.random() < 0.3 else (size,)
        tokens = values.integers(1, 9, shape)
        mask = values.integers(0, 3, shape).astype("f4") / 2 if masked else None
        paths.append(store(rng, tmp_path / str(file), tokens, mask))
        rows = np.atleast_2d(tokens)
        runs += zip(rows, np.atleast_2d(mask) if masked else [None] * len(rows), strict=True)
    try:
        dataset = LanguageModelDataset(paths, dtype="uint16", offset=offset, mask=masked, **options)
    except DataError as error:
        assert (hf, masked, offset) == (True, True, "random")
        assert "nothing to learn" in str(error)
        return

    def expected(move):
        samples = []
        for run, weights in runs:
            starts = range(first, len(run) - length + 1, seq_len)
            if offset == "random" and starts:
                room = min(seq_len, len(run) - length + 1)
                starts = [start + move % room for start in starts if start + room - 1 + length <= len(run)]
            samples += [sliced(run, weights, start, **options) for start in starts]
        return list(enumerate(sample for sample in samples if not hf or set(sample["labels"][1:]) != {-100}))

    small = max(4 * sum(column.least_bytes for column in dataset._fields()), 3000)
    settings = {
        "batch_size": rng.randint(3, 40),
        "shuffle": rng.choice(["global", "blocks", False]),
        "memory_limit": rng.choice([small, "1GiB"]),
        "block_size": rng.choice([None, 50]),
        "num_threads": rng.choice([0, 2]),
        "return_index": True,
        "seed": seed,
    }
    trained = sorted(by_index(Loader(dataset, **settings)), key=lambda pair: pair[0])
    assert any(trained == expected(move) for move in range(seq_len if offset == "random" else 1))
    assert by_index(Loader(dataset, training=False, **settings)) == expected(0)
    last = pickle.loads(pickle.dumps(dataset))[-1]
    assert {key: value.tolist() for key, value in last.items()} == expected(0)[-1][1]
