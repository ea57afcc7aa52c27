"""Speech samples a second beside deepfilterdataloader 0.5.6, on the same files, threads and options.

That loader needs an environment of its own, with NumPy 1 and no torch:

    python3.10 -m venv dfenv && dfenv/bin/pip install --no-deps deepfilterdataloader==0.5.6 'numpy<2'
    python -m benchmarks.speech --python dfenv/bin/python
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import soundfile

from batchloom import Loader, SpeechDataset
from batchloom.demos import speech
from batchloom.loading.machine import default_threads

SAMPLE_RATE = 48_000
SAMPLE_SECONDS = 5.0
BATCH_SIZE = 8

# A codec, and `p_reverb`. The other loader reverberates less often than it is asked to, so only with p_reverb=0 do both
# have exactly the same work.
CASES = (("pcm", 0.0), ("pcm", 0.2), ("flac", 0.0), ("vorbis", 0.0))

# The synthetic corpus. Its recordings are both shorter and longer than a sample, so that some are joined or tiled and
# some are cropped.
RECORDING_COUNTS = {"speech": 8, "noise": 8, "rir": 2}
SYNTHESIZERS = {"speech": speech.voice, "noise": speech.noise, "rir": speech.room}
MIN_RECORDING_SECONDS = 2
MAX_RECORDING_SECONDS = 12
PEAK_AMPLITUDE = 16_000  # about half the range of int16

# This runs in the other loader's Python, and prints a `TimedEpoch` as JSON.
DEEPFILTER_SCRIPT = """
import json, sys, time
from libdfdata import _FdDataLoader

folder, config, sample_rate, options = json.loads(sys.argv[1])
loader = _FdDataLoader(folder, config, sample_rate, **options)

samples = 0
wall_started = time.perf_counter()
cpu_started = time.process_time()
loader.start_epoch("train", 0)
try:
    while True:
        samples += len(loader.get_batch()[0])
except StopIteration:
    print(json.dumps([samples, time.perf_counter() - wall_started, time.process_time() - cpu_started]))
loader.cleanup()
"""


class TimedEpoch(NamedTuple):
    """The samples of one epoch, and the time that they took."""

    samples: int
    wall_seconds: float
    cpu_seconds: float  # of all threads


def write_corpus(config: Path, codec: str, samples: int) -> None:
    """Write a `dataset.cfg` whose epoch has about this many samples, and its files beside it."""
    rng = np.random.default_rng(0)
    entries = []
    for role, recording_count in RECORDING_COUNTS.items():
        name = f"{role}_{codec}.hdf5"
        _write_recordings(config.parent / name, role, codec="pcm" if role == "rir" else codec, rng=rng)
        repeats = samples // recording_count if role == "speech" else 1
        entries.append([name, repeats])
    config.write_text(json.dumps({"train": entries, "valid": entries, "test": entries}))


def _write_recordings(path: Path, role: str, codec: str, rng: np.random.Generator) -> None:
    with h5py.File(path, "w") as file:
        file.attrs.update(sr=SAMPLE_RATE, max_freq=SAMPLE_RATE // 2, codec=codec, dtype="int16")
        for number in range(RECORDING_COUNTS[role]):
            signal = SYNTHESIZERS[role](rng, SAMPLE_RATE)
            if role != "rir":
                seconds = rng.uniform(MIN_RECORDING_SECONDS, MAX_RECORDING_SECONDS)
                signal = np.resize(signal, int(seconds * SAMPLE_RATE))
            pcm = (signal * PEAK_AMPLITUDE / np.abs(signal).max()).astype(np.int16)

            recording = file.create_dataset(f"{role}/{number}", data=_encode(pcm, codec))
            recording.attrs["n_samples"] = [len(pcm)]


def _encode(pcm: np.ndarray, codec: str) -> np.ndarray:
    if codec == "pcm":
        return pcm[np.newaxis]  # one channel
    stream = io.BytesIO()
    soundfile.write(stream, pcm, SAMPLE_RATE, format="FLAC" if codec == "flac" else "OGG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def time_batchloom(config: Path, folder: Path, p_reverb: float, threads: int) -> TimedEpoch:
    dataset = SpeechDataset(config, folder, seconds=SAMPLE_SECONDS, p_reverb=p_reverb)
    loader = Loader(dataset, batch_size=BATCH_SIZE, num_threads=threads)

    wall_started = time.perf_counter()
    cpu_started = time.process_time()
    samples = sum(len(batch["snr"]) for batch in loader)
    return TimedEpoch(samples, time.perf_counter() - wall_started, time.process_time() - cpu_started)


def time_deepfilter(python: str, config: Path, folder: Path, p_reverb: float, threads: int) -> TimedEpoch:
    options = {
        "fft_size": 960,
        "hop_size": 480,
        "nb_erb": 32,
        "min_nb_erb_freqs": 2,
        "nb_spec": 96,
        "norm_alpha": 0.99,
        "max_len_s": SAMPLE_SECONDS,
        "p_reverb": p_reverb,
        "seed": 0,
        "batch_size": BATCH_SIZE,
        "num_threads": threads,
        "prefetch": BATCH_SIZE * threads,
    }
    arguments = json.dumps([str(folder), str(config), SAMPLE_RATE, options])
    output = subprocess.check_output([python, "-c", DEEPFILTER_SCRIPT, arguments], text=True)
    json_line = next(line for line in output.splitlines() if line.startswith("["))
    return TimedEpoch(*json.loads(json_line))


def print_comparison(codec: str, p_reverb: float, batchloom: TimedEpoch, deepfilter: TimedEpoch) -> None:
    if batchloom.samples != deepfilter.samples:
        raise SystemExit(f"The epochs differ: {batchloom.samples} and {deepfilter.samples} samples.")

    batchloom_rate = batchloom.samples / batchloom.wall_seconds
    deepfilter_rate = deepfilter.samples / deepfilter.wall_seconds
    cpu_ratio = deepfilter.cpu_seconds / batchloom.cpu_seconds
    print(
        f"{codec:7} {p_reverb:8} {batchloom_rate:12.1f} {deepfilter_rate:13.1f} "
        f"{batchloom_rate / deepfilter_rate:6.2f} {cpu_ratio:18.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python that has deepfilterdataloader")
    parser.add_argument("--data", type=Path, help="a folder with dataset_{pcm,flac,vorbis}.cfg; by default synthetic")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--samples", type=int, default=128, help="in an epoch of the synthetic files")
    args = parser.parse_args()

    print(
        f"{SAMPLE_SECONDS} s at {SAMPLE_RATE} Hz, batches of {BATCH_SIZE}, {args.threads} threads, "
        f"{os.cpu_count()} cores"
    )
    print("codec   p_reverb  batchloom/s  deepfilter/s  ratio  ratio by CPU time")
    with tempfile.TemporaryDirectory() as temporary:
        data_folder = args.data or Path(temporary)
        for codec, p_reverb in CASES:
            config = Path(temporary, f"dataset_{codec}.cfg")
            if args.data:  # a copy, since the other loader writes a cache beside its config
                shutil.copyfile(args.data / config.name, config)
            elif not config.exists():
                write_corpus(config, codec, args.samples)

            batchloom = time_batchloom(config, data_folder, p_reverb, args.threads)
            deepfilter = time_deepfilter(args.python, config, data_folder, p_reverb, args.threads)
            print_comparison(codec, p_reverb, batchloom, deepfilter)


if __name__ == "__main__":
    main()
