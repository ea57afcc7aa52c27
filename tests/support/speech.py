"""Small files in DeepFilterNet's layout, and measures of what comes out."""

import io
import json

import h5py
import numpy as np
import soundfile
import torch

from batchloom import Loader, SpeechDataset

SR = 16000
SMALL = {"sr": SR, "fft_size": 320, "hop_size": 160, "nb_erb": 16, "nb_spec": 32, "seconds": 0.25}
PLAIN = SMALL | {"augment": False, "spectra": False}


def tone(hertz, seconds=1.0, sr=SR, level=3000):
    return np.round(level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * sr)) / sr)).astype("i2")


def hiss(seconds=1.0, sr=SR, seed=0):
    return np.random.default_rng(seed).integers(-3000, 3000, round(seconds * sr)).astype("i2")


def encoded(values, codec, sr=SR):
    stream = io.BytesIO()
    soundfile.write(stream, values.T, sr, format={"flac": "FLAC", "vorbis": "OGG"}[codec])
    return np.frombuffer(stream.getvalue(), np.uint8)


def write_audio(path, role, clips, options=None, **attributes):
    """Attributes that are None are left out."""
    with h5py.File(path, "w") as file:
        file.attrs.update({name: value for name, value in ({"sr": SR} | attributes).items() if value is not None})
        group = file.create_group(role)
        for number, values in enumerate(clips):
            group.create_dataset(f"clip{number:03}", data=values, **(options or {}))
    return path.name


def write_config(folder, *entries):
    path = folder / "dataset.cfg"
    path.write_text(json.dumps(dict.fromkeys(("train", "valid", "test"), entries), indent=1))
    return path


def corpus(folder, speech=None, noise=None, rir=None, factor=8, **speech_attributes):
    entries = [
        [write_audio(folder / "speech.hdf5", "speech", speech or [tone(440)], **speech_attributes), factor],
        [write_audio(folder / "noise.hdf5", "noise", noise or [hiss()])],
    ]
    return write_config(folder, *entries, *([[write_audio(folder / "rir.hdf5", "rir", rir)]] if rir else []))


def together(batches):
    batches = list(batches)
    return {key: torch.cat([batch[key] for batch in batches]).numpy() for key in batches[0]}


def epoch(config, training=True, **options):
    return together(Loader(SpeechDataset(config, **options), training=training, shuffle=False, num_threads=0))


def energies(signals):
    return np.square(np.abs(signals), dtype="f8").reshape(len(signals), -1).sum(1)


def ratio_db(above, below):
    return 10 * np.log10(energies(above) / energies(below))


def pitches(signals, sr=SR):
    return np.abs(np.fft.rfft(signals[:, 0])).argmax(1) * sr / signals.shape[-1]


def share_above(signals, hertz, sr=SR):
    power = np.abs(np.fft.rfft(signals[:, 0] * np.hanning(signals.shape[-1]))) ** 2
    return power[:, np.fft.rfftfreq(signals.shape[-1], 1 / sr) > hertz].sum(1) / power.sum(1)


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)
