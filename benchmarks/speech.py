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

import h5py
import numpy as np
import soundfile

from batchloom import Loader, SpeechDataset
from batchloom.demos import speech
from batchloom.loading.machine import default_threads

SR, SECONDS, BATCH = 48000, 5.0, 8
# The other loader reverberates less often than it is asked to, so only p_reverb=0 is exactly the same work.
CASES = (("pcm", 0.0), ("pcm", 0.2), ("flac", 0.0), ("vorbis", 0.0))

THEIRS = """
import json, sys, time
from libdfdata import _FdDataLoader

folder, config, sr, options = json.loads(sys.argv[1])
loader = _FdDataLoader(folder, config, sr, **options)
samples, wall, cpu = 0, time.perf_counter(), time.process_time()
loader.start_epoch("train", 0)
try:
    while True:
        samples += len(loader.get_batch()[0])
except StopIteration:
    print(json.dumps([samples, time.perf_counter() - wall, time.process_time() - cpu]))
loader.cleanup()
"""


def write_corpus(folder: Path, codec: str, samples: int) -> Path:
    """Recordings of 2 to 12 s, so that some are cropped and some joined or tiled."""
    rng, entries = np.random.default_rng(0), []
    for role, make, count in (("speech", speech.voice, 8), ("noise", speech.noise, 8), ("rir", speech.room, 2)):
        stored_as = "pcm" if role == "rir" else codec
        with h5py.File(folder / f"{role}_{codec}.hdf5", "w") as file:
            file.attrs.update(sr=SR, max_freq=SR // 2, codec=stored_as, dtype="int16")
            for number in range(count):
                signal = make(rng, SR)
                signal = signal if role == "rir" else np.resize(signal, int(rng.uniform(2, 12) * SR))
                values = (signal * 16000 / np.abs(signal).max()).astype(np.int16)
                stored = values[None] if stored_as == "pcm" else encode(values, codec)
                file.create_dataset(f"{role}/{number}", data=stored).attrs["n_samples"] = [len(values)]
        entries.append([f"{role}_{codec}.hdf5", samples // count if role == "speech" else 1])
    config = folder / f"dataset_{codec}.cfg"
    config.write_text(json.dumps(dict.fromkeys(("train", "valid", "test"), entries)))
    return config


def encode(values: np.ndarray, codec: str) -> np.ndarray:
    stream = io.BytesIO()
    soundfile.write(stream, values, SR, format="FLAC" if codec == "flac" else "OGG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def ours(config: Path, folder: Path, p_reverb: float, threads: int) -> tuple[int, float, float]:
    dataset = SpeechDataset(config, folder, seconds=SECONDS, p_reverb=p_reverb)
    loader = Loader(dataset, batch_size=BATCH, num_threads=threads)
    wall, cpu = time.perf_counter(), time.process_time()
    samples = sum(len(batch["snr"]) for batch in loader)
    return samples, time.perf_counter() - wall, time.process_time() - cpu


def theirs(python: str, config: Path, folder: Path, p_reverb: float, threads: int) -> tuple[int, float, float]:
    options = {"fft_size": 960, "hop_size": 480, "nb_erb": 32, "min_nb_erb_freqs": 2, "nb_spec": 96, "norm_alpha": 0.99}
    options |= {"max_len_s": SECONDS, "p_reverb": p_reverb, "seed": 0}
    options |= {"batch_size": BATCH, "num_threads": threads, "prefetch": BATCH * threads}
    arguments = json.dumps([str(folder), str(config), SR, options])
    done = subprocess.run([python, "-c", THEIRS, arguments], stdout=subprocess.PIPE, text=True, check=True)
    return tuple(json.loads(next(line for line in done.stdout.splitlines() if line.startswith("["))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="a Python that has deepfilterdataloader")
    parser.add_argument("--data", type=Path, help="a folder with dataset_{pcm,flac,vorbis}.cfg; by default synthetic")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--samples", type=int, default=128, help="in an epoch of the synthetic files")
    args = parser.parse_args()
    print(f"{SECONDS} s at {SR} Hz, batches of {BATCH}, {args.threads} threads, {os.cpu_count()} cores")
    print("codec   p_reverb  batchloom/s  deepfilter/s  ratio  ratio by CPU time")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for codec, p_reverb in CASES:
            config = scratch / f"dataset_{codec}.cfg"
            if args.data:  # a copy, since the other loader writes a cache beside its config
                shutil.copyfile(args.data / config.name, config)
            elif not config.exists():
                write_corpus(scratch, codec, args.samples)
            work = (config, args.data or scratch, p_reverb, args.threads)
            (count, wall, cpu), (their_count, their_wall, their_cpu) = ours(*work), theirs(args.python, *work)
            if count != their_count:
                raise SystemExit(f"The epochs differ: {count} and {their_count} samples.")
            print(
                f"{codec:7} {p_reverb:8} {count / wall:12.1f} {count / their_wall:13.1f} "
                f"{their_wall / wall:6.2f} {their_cpu / cpu:18.2f}"
            )


if __name__ == "__main__":
    main()
