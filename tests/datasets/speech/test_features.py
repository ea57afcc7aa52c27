"""SpeechFeatures against DeepFilterNet's own output, a worked example and a plain loop."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import PUBLIC_DATA, needs_public_data

from batchloom import SpeechFeatures


@needs_public_data
@pytest.mark.parametrize("case", ["tones", "burst", "stereo"])
def test_matches_deepfilterlib(case):
    with np.load(PUBLIC_DATA / "speech" / "features.npz") as file:
        known = {key.partition(".")[2]: file[key] for key in file if key.startswith(f"{case}.")}
    features = SpeechFeatures(**{field.name: known[field.name].item() for field in dataclasses.fields(SpeechFeatures)})
    audio = torch.from_numpy(known["audio"])
    computed = features(audio)
    assert list(features.erb_widths) == known["erb_widths"].tolist()
    assert list(computed) == ["spec", "feat_erb", "feat_spec"]
    for key, tolerance in {"spec": 1e-6, "feat_erb": 1e-4, "feat_spec": 1e-4}.items():
        assert (computed[key].numpy().dtype, computed[key].shape) == (known[key].dtype, known[key].shape)
        assert_allclose(computed[key], known[key], rtol=0, atol=tolerance)
    plain = dataclasses.replace(features, norm_alpha=None)(audio)
    assert_allclose(plain["feat_erb"], known["erb_db"], rtol=0, atol=5e-3)


def test_worked_example():
    computed = SpeechFeatures(8000, 8, 4, 2, 1, 2, 0.9)(torch.arange(1, 10)[None] / 10)
    spec = [0.27099, -0.13139 + 0.01522j, -0.01082 - 0.02212j, 0.00811 + 0.00001j, 0.00320]
    assert_allclose(computed["spec"][0, 1], spec, atol=1e-5)
    assert_allclose(computed["feat_erb"][0], [[0.78338, 1.29732], [1.01649, 1.36820]], atol=1e-5)
    assert_allclose(
        computed["feat_spec"][0], [[0.68794, -0.38901 + 0.52701j], [1.49481, -1.00042 + 0.11587j]], atol=1e-5
    )


def test_default_bands():
    wider = (5, 5, 7, 7, 8, 10, 12, 13, 15, 18, 20, 24, 28, 31, 37, 42, 50, 56, 67)
    assert SpeechFeatures().erb_widths == (2,) * 13 + wider


@pytest.mark.parametrize("alpha", [0.01, 0.9, 0.999])
def test_long_audio_matches_a_plain_loop(alpha):
    audio = torch.randn(2, 20001, generator=torch.Generator().manual_seed(0))
    features = SpeechFeatures(8000, 15, 5, 3, 1, 4, alpha)
    computed = features(audio)
    plain = dataclasses.replace(features, norm_alpha=None)(audio)
    erb = plain["feat_erb"].numpy().astype("f8")
    low = plain["feat_spec"].numpy().astype("c16")
    mean = np.linspace(-60, -90, 3)
    size = np.linspace(1e-3, 1e-4, 4)
    for frame in range(4000):
        mean = alpha * mean + (1 - alpha) * erb[:, frame]
        size = alpha * size + (1 - alpha) * np.abs(low[:, frame])
        erb[:, frame] = (erb[:, frame] - mean) / 40
        low[:, frame] = low[:, frame] / np.sqrt(size)
    assert_allclose(computed["feat_erb"], erb, atol=1e-5)
    assert_allclose(computed["feat_spec"], low, atol=1e-5)


@pytest.mark.parametrize("samples", [0, 3, 4, 100_000])
def test_silence_of_any_length_is_finite(samples):
    computed = SpeechFeatures(8000, 8, 4, 2, 1, 2, 0.5)(torch.zeros(1, samples))
    assert all(value.shape[:2] == (1, samples // 4) and value.isfinite().all() for value in computed.values())


def test_without_nb_spec():
    assert list(SpeechFeatures(nb_spec=None)(torch.zeros(1, 960))) == ["spec", "feat_erb"]


@pytest.mark.parametrize(
    "options",
    [{"hop_size": 481}, {"nb_spec": 482}, {"min_nb_erb_freqs": 16}, {"nb_erb": 0}, {"norm_alpha": 1}, {"sr": "48k"}],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SpeechFeatures(**options)


def test_integer_audio_is_refused():
    with pytest.raises(ValueError, match="32767"):
        SpeechFeatures()(torch.zeros(1, 960, dtype=torch.int16))
