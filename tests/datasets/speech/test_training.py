"""Speech under the core's promises: epochs, threads, ranks, overfit and resume; and the experiment."""

import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import open_files
from support import speech as audio
from support.commands import last_metrics, train
from support.speech import PLAIN, SMALL, assert_same, corpus, hiss, together, tone
from support.trainers import quiet_trainer

from batchloom import DataError, Loader, SpeechDataModule, SpeechDataset, SpeechFeatures
from batchloom.models.denoiser import Denoiser, si_sdr

FIVE = [tone(400 * number) for number in range(1, 6)]
BUSY = SMALL | {"p_reverb": 0.5, "distortions": True}


@pytest.fixture
def config(tmp_path):
    flac = [audio.encoded(clip, "flac") for clip in FIVE]
    return corpus(tmp_path, flac, [hiss(), hiss(0.1)], [hiss(0.05)], factor=4.4, codec="flac")


@pytest.mark.parametrize(("factor", "samples"), [(0.01, 1), (0.5, 3), (0.9, 5), (1.5, 8), (2, 10)])
def test_sampling_factors(tmp_path, factor, samples):
    data = SpeechDataModule(corpus(tmp_path, FIVE, factor=factor), **PLAIN, return_index=True)
    assert audio.pitches(together(data.val_dataloader())["speech"]).tolist() == [
        400 * (i % 5 + 1) for i in range(samples)
    ]
    loader = data.train_dataloader()
    seen = Counter()
    for _ in range(24):
        mixtures = together(loader)
        pitches = audio.pitches(mixtures["speech"]).tolist()
        assert len(pitches) == samples
        assert {pitches.count(400 * number) for number in range(1, 6)} <= {samples // 5, -(-samples // 5)}
        assert [400 * (loader.dataset.locate(index).row + 1) for index in mixtures["index"]] == pitches
        seen.update(pitches)
    assert len(seen) == 5
    if samples % 5:  # each recording has had a turn at the samples that are left over
        assert min(seen.values()) > 24 * (samples // 5)


def test_each_split_has_its_own_files_and_factors(tmp_path):
    config = corpus(tmp_path, [tone(400)])
    other = audio.write_audio(tmp_path / "other.hdf5", "speech", [tone(800)])
    factors = {"train": (3, 0), "valid": (0, 4), "test": (1, 0)}

    def write_config():
        entries = {s: [["speech.hdf5", a], [other, b], ["noise.hdf5"]] for s, (a, b) in factors.items()}
        config.write_text(json.dumps(entries))

    write_config()
    data = SpeechDataModule(config, **PLAIN)
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader(), data.predict_dataloader())
    pitches = [sorted(audio.pitches(together(loader)["speech"])) for loader in loaders]
    assert pitches == [[400] * 3, [800] * 4, [400], [400]]

    factors["train"] = (3, 2)
    write_config()
    with pytest.raises(DataError, match=r"other\.hdf5: its speech is in both"):
        SpeechDataModule(config, **PLAIN).setup("fit")


def test_mixtures_depend_on_seed_and_epoch_alone(config):
    dataset = SpeechDataset(config, **BUSY)
    loader = Loader(dataset, batch_size=4, num_threads=0)
    first = together(loader)
    second = together(loader)
    assert_same(together(Loader(pickle.loads(pickle.dumps(dataset)), batch_size=3, num_threads=4)), first)
    ranks = [list(Loader(dataset, global_batch_size=4, rank=rank, world_size=2)) for rank in (0, 1)]
    shared = together(batch for step in zip(*ranks, strict=True) for batch in step)
    noises = [[noise.tobytes() for noise in mixtures["noise"]] for mixtures in (first, shared, second)]
    assert sorted(noises[0]) == sorted(noises[1])
    other_seed = [noise.tobytes() for noise in together(Loader(dataset, seed=1))["noise"]]
    assert len({*noises[0], *noises[2], *other_seed}) == 3 * 22


def test_validation_is_fixed_and_differs_from_test(config):
    data = SpeechDataModule(config, **BUSY)
    loader = data.val_dataloader()
    first = together(loader)
    loader.set_epoch(5)
    assert_same(together(loader), first)
    assert not np.array_equal(together(data.test_dataloader())["noisy"], first["noisy"])
    with SpeechDataset(config, split="val", **BUSY) as dataset:
        assert_same(dataset[7], {key: value[7] for key, value in first.items()})
        assert_same(together(torch.utils.data.DataLoader(dataset, 5, num_workers=1)), first)


def test_overfit_repeats_the_same_mixtures(config):
    data = SpeechDataModule(config, **BUSY, batch_size=3, overfit=2)
    loader = data.train_dataloader()
    first = together(loader)
    assert len(first["snr"]) == 6
    for again in (loader, data.val_dataloader(), data.test_dataloader()):
        assert_same(together(again), first)


def test_a_resumed_fit_ends_with_the_same_weights(config, tmp_path):
    def fit(data, **options):
        torch.manual_seed(0)
        model = Denoiser.for_data(data, hidden=8)
        saving = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=4, save_top_k=-1)
        trainer = quiet_trainer(max_epochs=2, callbacks=saving, enable_checkpointing=True)
        trainer.fit(model, datamodule=data, **options)
        return model.state_dict()

    expected = fit(SpeechDataModule(config, **BUSY, batch_size=8))
    saved = tmp_path / "saved" / "step=4.ckpt"
    assert_same(fit(SpeechDataModule.load_from_checkpoint(saved), ckpt_path=saved), expected)
    assert not open_files(tmp_path)


def test_state_from_other_recordings_is_refused(tmp_path):
    state = Loader(SpeechDataset(corpus(tmp_path), **PLAIN)).state_dict()
    with pytest.raises(ValueError, match="data"):
        Loader(SpeechDataset(corpus(tmp_path, noise=[hiss(), hiss()]), **PLAIN)).load_state_dict(state)


@pytest.mark.parametrize("hop_size", [160, 100])
def test_the_model_measures_real_waveforms(hop_size):
    arguments = {"sr": 16000, "fft_size": 320, "hop_size": hop_size}
    signal = torch.randn(2, 1, 1600, generator=torch.Generator().manual_seed(0))
    back = Denoiser(arguments).waveform(SpeechFeatures(**arguments)(signal)["spec"])
    np.testing.assert_allclose(back, signal[..., : 1600 - 320 + hop_size], atol=1e-5)
    assert si_sdr(torch.tensor([30.0, 3.0]), torch.tensor([1.0, 0.0])).item() == pytest.approx(20)


def test_the_experiment_takes_a_step(in_tmp_path):
    assert train("experiment=speech", "trainer.fast_dev_run=true", "hydra.job.chdir=true") == 0
    assert list(Path("data").rglob("*.hdf5"))


@pytest.mark.slow
def test_the_experiment_gains_3_db_on_held_out_data(in_tmp_path):
    assert train("experiment=speech", "trainer.max_epochs=4", "trainer.check_val_every_n_epoch=4") == 0
    assert last_metrics()["test/si_sdr_gain"] > 3
