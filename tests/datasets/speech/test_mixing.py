"""What is in a mixture: levels, padding, augmentations, rooms and distortions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import PUBLIC_DATA, needs_public_data
from support import speech as audio
from support.cases import sweep
from support.speech import PLAIN, SMALL, SR, corpus, epoch, hiss, ratio_db, tone

from batchloom import DataError, SpeechDataModule, SpeechDataset
from batchloom.datasets.speech import augmentations, distortions
from batchloom.datasets.speech.mixing import mixed
from batchloom.datasets.speech.recordings import AudioSegment
from batchloom.sampling.draws import RandomStream

WAVES = SMALL | {"spectra": False}


def test_worked_examples():
    s = np.array([0.5, -0.5, 0.5, -0.5], "f4")
    v = np.array([0.1, 0.1, -0.1, -0.1], "f4")
    assert_allclose(mixed(s, s, v, 20, -6)[2], [0.275653, -0.225534, 0.225534, -0.275653], atol=1e-6)
    speech, _, noisy = mixed(s, s, v, 0, 6)
    assert_allclose([speech, noisy], [s, [1, 0, 0, -1]], atol=1e-6)


@needs_public_data
@pytest.mark.parametrize("codec", sweep(["pcm", "flac", "vorbis"], quick=["pcm"]))
def test_real_files_mix_at_the_drawn_snr(codec):
    config = PUBLIC_DATA / "speech" / f"dataset_{codec}.cfg"
    data = SpeechDataModule(config, seconds=0.5, augment=False, spectra=False)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        samples = audio.together(loader)
        assert samples["noisy"].shape == (100, 1, 24000)
        assert_allclose(samples["noisy"], samples["speech"] + samples["noise"], rtol=0, atol=2e-7)
        assert_allclose(ratio_db(samples["speech"], samples["noise"]), samples["snr"], rtol=0, atol=0.01)
        assert set(samples["snr"]) == {-5, 0, 5, 10, 20, 40}
        assert np.abs(samples["noisy"]).max() <= 1


def test_gain_is_applied_and_faint_noise_still_reaches_its_snr(tmp_path):
    clip = tone(440, 0.25)
    samples = epoch(corpus(tmp_path, [clip], [np.sign(hiss())], factor=30), **PLAIN, snrs=[-5, 2.5])
    assert set(samples["gain"]) == {-6, 0, 6}
    assert_allclose(samples["speech"][:, 0], 10 ** (samples["gain"][:, None] / 20) * clip / 32767, atol=1e-6)
    assert_allclose(ratio_db(samples["speech"], samples["noise"]), samples["snr"], atol=0.01)


def test_spectra_and_features_are_those_of_the_waveforms(tmp_path):
    config = corpus(tmp_path, rir=[hiss(0.05)], factor=16)
    options = SMALL | {"seconds": 0.255, "p_reverb": 0.5}
    waves = epoch(config, **options, spectra=False)
    spectra = epoch(config, **options)
    features = SpeechDataModule(config, **options).features
    assert {key: (value.shape[1:], value.dtype.name) for key, value in spectra.items()} == {
        **dict.fromkeys(("speech", "noise", "noisy"), ((1, 25, 161), "complex64")),
        "feat_erb": ((1, 25, 16), "float32"),
        "feat_spec": ((1, 25, 32), "complex64"),
        **dict.fromkeys(("lengths", "max_freq"), ((), "int64")),
        **dict.fromkeys(("snr", "gain"), ((), "float32")),
    }
    assert (set(waves["lengths"]), set(spectra["lengths"])) == ({4080}, {25})
    for key in ("speech", "noise", "noisy"):
        expected = features(torch.from_numpy(waves[key]))
        assert_allclose(spectra[key], expected["spec"], atol=1e-6)
    for key in ("feat_erb", "feat_spec"):
        assert_array_equal(waves[key], expected[key])
        assert_allclose(spectra[key], expected[key], atol=1e-4)


def test_short_recordings_are_joined_and_short_noises_tiled(tmp_path):
    clips = [np.full(1500, level, "i2") for level in (100, 200, 300)]
    samples = epoch(corpus(tmp_path, clips, [hiss(0.01)], factor=4), **PLAIN, gains=[0])
    levels = np.round(samples["speech"][:, 0] * 32767)
    assert levels[:, 0].tolist() == [100, 200, 300] * 4
    assert_array_equal(levels, np.repeat(levels[:, ::1500], 1500, 1)[:, :4000])
    assert set(levels[:, -1]) == {100, 200, 300}
    assert_array_equal(samples["noise"][..., 160:], samples["noise"][..., :-160])


@pytest.mark.parametrize("spectra", [True, False])
def test_a_sample_that_cannot_be_filled_is_padded(tmp_path, spectra):
    samples = epoch(corpus(tmp_path, [np.full(1, 900, "i2")], factor=1), **PLAIN | {"spectra": spectra})
    assert samples["lengths"].tolist() == [3 if spectra else 500]
    for key in ("speech", "noise", "noisy", "feat_erb", "feat_spec"):
        end = 3 if spectra or key.startswith("feat") else 500
        assert samples[key][0, 0, end - 1].any()
        assert not samples[key][0, 0, end:].any()


def test_silent_and_tiny_clips_never_give_nan(tmp_path):
    odd = [np.zeros(0, "i2"), np.zeros((1, 5000), "i2"), np.ones(1, "i2"), np.full(3, 500, "i2"), np.full(200, 9, "i2")]
    config = corpus(tmp_path, [*odd, tone(440)], [*odd, hiss()], odd, factor=20)
    samples = epoch(config, **SMALL, p_reverb=0.7, distortions=dict.fromkeys(distortions.NAMES, 0.5))
    assert all(np.isfinite(value).all() for value in samples.values())
    assert audio.energies(samples["speech"]).min() > 0 < audio.energies(samples["noise"]).min()


@pytest.mark.parametrize("role", ["speech", "noise", "rir"])
def test_nothing_but_silence_is_an_error(tmp_path, role):
    with pytest.raises(DataError, match=rf"{role}\.hdf5.*all silent"):
        epoch(corpus(tmp_path, **{"rir": [hiss(0.1)], role: [np.zeros(500, "i2")]}), **SMALL, p_reverb=1)


def test_an_snr_of_minus_100_leaves_out_the_speech(tmp_path):
    samples = epoch(corpus(tmp_path, rir=[hiss(0.1)]), **WAVES, snrs=[-100], p_reverb=1, distortions=True)
    assert not samples["speech"].any()
    assert_array_equal(samples["noisy"], samples["noise"])
    assert_allclose(audio.energies(samples["noise"]), 1, rtol=1e-3)


def test_noise_factors_weight_the_draws(tmp_path):
    corpus(tmp_path)
    often = audio.write_audio(tmp_path / "often.hdf5", "noise", [tone(1000)])
    seldom = audio.write_audio(tmp_path / "seldom.hdf5", "noise", [tone(3000)] * 2)
    samples = epoch(audio.write_config(tmp_path, ["speech.hdf5", 300], [often, 18], [seldom]), **PLAIN)
    expected = 1 - np.mean(0.9 ** np.arange(2, 6))
    assert np.mean(audio.share_above(samples["noise"], 2000) > 1e-5) == pytest.approx(expected, abs=0.07)


def test_augment_false_turns_everything_off(tmp_path):
    config = corpus(tmp_path, [tone(440, 0.25) + 500], [tone(1000)], [hiss(0.1)], factor=60)
    samples = epoch(config, **PLAIN, p_reverb=1, distortions=dict.fromkeys(distortions.NAMES, 1), gains=[0])
    assert_allclose(samples["speech"][:, 0], np.tile(tone(440, 0.25) + 500, (60, 1)) / 32767, atol=1e-7)
    assert_array_equal(samples["noisy"], samples["speech"] + samples["noise"])
    assert audio.share_above(samples["noise"], 1100).max() < 1e-3


@pytest.mark.parametrize("training", [True, False])
def test_augmentations_come_as_often_as_stated(tmp_path, training):
    config = corpus(tmp_path, [tone(2000) + 500], [tone(1000)], factor=400)
    samples = epoch(config, training, **WAVES, gains=[0], snrs=[40])
    speech, pitches = samples["speech"][:, 0] * 32767, audio.pitches(samples["speech"])
    assert np.mean(np.abs(speech.mean(1)) < 10) == pytest.approx(0.25, abs=0.06)
    assert np.mean(np.abs(speech.std(1) - 3000 / 2**0.5) > 5) == pytest.approx(0.25, abs=0.06)
    assert np.mean(pitches != 2000) == pytest.approx(0.085, abs=0.04)
    assert 1800 < pitches.min() < pitches.max() < 2210
    assert set(samples["lengths"]) == {4000}
    # Only clipping and generated noise put anything so high.
    wide = np.mean(audio.share_above(samples["noise"], 2000) > 1e-4)
    assert wide == pytest.approx(0.4 if training else 0, abs=0.08)


def test_the_random_filter_is_the_stated_one():
    signal = (hiss(0.01) / 32767).astype("f4")
    only_filter = augmentations.Augmentations(filter=1)
    samples = only_filter.read_augmented(lambda n: AudioSegment(signal, 0), 160, SR, RandomStream(0), True).signal
    past = np.stack([signal[1:-1], signal[:-2], -samples[1:-1], -samples[:-2]], 1)
    coefficients, residue, *_ = np.linalg.lstsq(past, samples[2:] - signal[2:], rcond=None)
    assert residue < 1e-10
    assert 0 < np.abs(coefficients).min() < np.abs(coefficients).max() <= 3 / 8


def test_the_target_in_a_room():
    dry = (hiss(0.2) / 32767).astype("f4")
    response = (hiss(0.1, seed=1) / 32767).astype("f4")
    response[30] = -1
    early = response * 10 ** (-3 * np.maximum(0, np.arange(1600) - 110) / (SR * 0.5))
    expected = 0.3 * dry + 0.7 * np.convolve(dry, early / np.linalg.norm(early))[:3200]
    expected *= np.linalg.norm(dry) / np.linalg.norm(expected)
    assert_allclose(augmentations.target_in_room(dry, response, SR), expected, atol=1e-6)


def test_reverberation_comes_as_often_as_asked(tmp_path):
    echo = np.zeros(900, "i2")
    echo[[0, 800]] = 20000, 10000
    config = corpus(tmp_path, [hiss(seed=1)], rir=[echo], factor=400)
    dry, wet = (epoch(config, **WAVES, p_reverb=p, snrs=[10]) for p in (0, 0.2))
    spoken = np.abs(wet["noisy"] - wet["noise"] - wet["speech"]).max((1, 2)) > 1e-4
    in_noise = np.abs(wet["noise"] - dry["noise"]).max((1, 2)) > 1e-4
    assert (spoken.mean(), in_noise.mean()) == pytest.approx((0.2, 0.2), abs=0.05)
    assert (spoken & in_noise).mean() < 0.08
    assert_allclose(wet["speech"][~spoken & ~in_noise], dry["speech"][~spoken & ~in_noise])
    assert_allclose(ratio_db(wet["speech"], wet["noise"]), 10, atol=0.01)


def test_reverberation_without_rooms_warns(tmp_path):
    with pytest.warns(UserWarning, match="no `rir` file"):
        SpeechDataset(corpus(tmp_path), p_reverb=0.5)


def damaged(tmp_path, name, probability=1, training=True, factor=20):
    """The target and the speech in the input."""
    config = corpus(tmp_path, [hiss(3, seed=1)], factor=factor)
    options = WAVES | {"seconds": 1, "snrs": [20]}
    samples = epoch(config, training, **options, distortions={name: probability})
    assert_array_equal(samples["speech"], epoch(config, training, **options)["speech"])
    return samples["speech"], samples["noisy"] - samples["noise"]


@pytest.mark.parametrize("name", distortions.NAMES)
def test_distortions_follow_their_probability_and_split(tmp_path, name):
    for training in (True, False):
        target, heard = damaged(tmp_path, name, 0.3, training, factor=60)
        share = np.mean(np.abs(target - heard).max((1, 2)) > 1e-6)
        if training or name in ("band_limit", "interfering_speakers"):
            assert 0.15 < share < 0.45
        else:
            assert share == 0


def test_clipping(tmp_path):
    target, heard = damaged(tmp_path, "clipping")
    limits = np.abs(heard).max(2, keepdims=True)
    assert_allclose(heard, np.clip(target, -limits, limits), atol=1e-6)
    assert_allclose(limits / np.abs(target).max(2, keepdims=True), 0.475, atol=0.425)


def test_zeroing(tmp_path):
    target, heard = damaged(tmp_path, "zeroing")
    assert_allclose(heard, np.where(heard == 0, 0, target), atol=1e-6)
    assert_allclose((heard == 0).mean(2), 0.06, atol=0.05)


def test_band_limit(tmp_path):
    target, heard = damaged(tmp_path, "band_limit")
    assert audio.share_above(heard, 7900).max() < 1e-5
    assert audio.share_above(heard, 5000).min() < 1e-6
    assert_allclose(*(np.abs(np.fft.rfft(signal))[..., :3500].sum(2) for signal in (heard, target)), rtol=0.01)


def test_interfering_speakers(tmp_path):
    target, heard = damaged(tmp_path, "interfering_speakers")
    assert set(ratio_db(target, heard - target).round(1)) == {15, 20, 30}


def test_air_absorption(tmp_path):
    decibels_a_kilometre = 8686 * distortions.air_attenuation(np.array([1000.0, 4000, 8000]))
    assert_allclose(decibels_a_kilometre, [4.7, 29.7, 105], rtol=0.02)
    target, heard = damaged(tmp_path, "air_absorption")
    loss = 20 * np.log10(np.abs(np.fft.rfft(target) / np.fft.rfft(heard)))[:, 0]
    assert_allclose(loss[:, 4000] / 0.0297, 10.5, atol=9.7)
    assert_allclose(loss[:, 1000] / loss[:, 4000], 4.7 / 29.7, rtol=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"seconds": 0},
        {"seconds": 0.001},
        {"snrs": []},
        {"gains": ["6"]},
        {"p_reverb": 2},
        {"distortions": {"echo": 1}},
        {"distortions": {"clipping": 5}},
        {"augment": "no"},
        {"spectra": None},
        {"nb_spec": 1000},
        {"config": None},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_any_file_is_read(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SpeechDataModule(**{"config": "absent.cfg"} | options)
