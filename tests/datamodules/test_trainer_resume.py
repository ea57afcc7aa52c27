"""A stopped fit goes on as if nothing had happened, with the real Trainer."""

import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from support import FIXTURES, numbered_h5, numbered_x, open_files, reader_threads
from support.cases import slow, sweep
from support.streams import SizedStream, Stream
from support.trainers import SHUFFLES, Recorder, SaveEverywhere, flipping_data, quiet_trainer

from batchloom import DataModule, HDF5DataModule

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:.*LeafSpec")


@pytest.fixture
def path(tmp_path):
    return numbered_h5(tmp_path / "a.h5", 35, chunk=2)  # 28 training rows, in 5 batches


def assert_goes_on(reference, checkpoint, trained, make_data, model=None, **options):
    """A run resumed after `trained` batches gets the rest of the reference's batches, and ends with its weights."""
    model = model or Recorder()
    quiet_trainer(**options).fit(model, make_data(), ckpt_path=checkpoint)

    # It repeats the batches whose gradients had been accumulated, but not yet applied.
    again = trained - (len(reference.trained) - len(model.trained))
    assert 0 <= again < options.get("accumulate_grad_batches", 1), checkpoint
    assert model.trained == reference.trained[trained - again :], checkpoint
    assert torch.equal(model.weight, reference.weight), checkpoint
    return model


CASES = {
    "global": ({}, {}),
    "blocks": ({"shuffle": "blocks"}, {}),
    "accumulation": ({"shuffle": "blocks"}, {"accumulate_grad_batches": 2, "val_check_interval": 3}),
    "limited_and_reloaded": ({}, {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1}),
    "drop_last_with_validation_by_steps": (
        {"drop_last": True},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, "accumulate_grad_batches": 2},
    ),
}


@pytest.mark.parametrize("case", sweep(CASES, quick=["global", "accumulation"]))
def test_resumes_from_every_hook(path, tmp_path, case):
    data_options, options = CASES[case]
    options = {"max_epochs": 2, **options}
    reference = Recorder()
    saver = SaveEverywhere(tmp_path)
    quiet_trainer(callbacks=saver, **options).fit(reference, flipping_data(path, **data_options))
    for checkpoint, trained in saver.saved:
        model = assert_goes_on(reference, checkpoint, trained, lambda: flipping_data(path, **data_options), **options)
        resumed_at = torch.load(checkpoint, weights_only=True)["global_step"]
        later = [[entry for entry in run.validated if entry[0] > resumed_at] for run in (model, reference)]
        assert later[0] == later[1], checkpoint


@pytest.mark.parametrize("shuffle", sweep(SHUFFLES, quick=["blocks"]))
@pytest.mark.parametrize("stops", [(2, 4), (3, 5, 6), (5, 10)], ids=["twice_in_one_epoch", "last_batch", "epoch_ends"])
@pytest.mark.parametrize("estimate_steps", [False, True])
def test_resumes_again_and_again_after_max_steps(path, tmp_path, shuffle, stops, estimate_steps):
    reference = Recorder()
    trained = []
    checkpoint = None
    quiet_trainer(max_epochs=3).fit(reference, flipping_data(path, shuffle))
    for stop in stops:
        trainer = quiet_trainer(max_steps=stop)
        model = Recorder(estimate_steps)
        trainer.fit(model, flipping_data(path, shuffle), ckpt_path=checkpoint)
        checkpoint = tmp_path / f"{stop}.ckpt"
        trainer.save_checkpoint(checkpoint)
        trained += model.trained
    assert trained == reference.trained[: stops[-1]]
    model = Recorder(estimate_steps)
    assert_goes_on(reference, checkpoint, stops[-1], lambda: flipping_data(path, shuffle), model, max_epochs=3)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("stop", ["sigterm", "exception"])
def test_resumes_after_a_signal_or_an_exception(path, tmp_path, shuffle, stop):
    class Stopped(Recorder):
        def training_step(self, batch, batch_idx):
            if self.global_step == 7 and stop == "exception":
                raise ZeroDivisionError
            if self.global_step == 7:
                signal.raise_signal(signal.SIGTERM)
            return super().training_step(batch, batch_idx)

    reference = Recorder()
    model = Stopped()
    quiet_trainer(max_epochs=3).fit(reference, flipping_data(path, shuffle))
    saver = ModelCheckpoint(tmp_path, save_on_exception=True)
    with pytest.raises((SIGTERMException, ZeroDivisionError)):
        quiet_trainer(max_epochs=3, callbacks=saver, enable_checkpointing=True).fit(model, flipping_data(path, shuffle))
    assert not reader_threads() + open_files(path)
    checkpoint = max(tmp_path.glob("*.ckpt"), key=lambda file: torch.load(file)["global_step"])
    assert_goes_on(reference, checkpoint, len(model.trained), lambda: flipping_data(path, shuffle), max_epochs=3)


def as_rows(batch):
    return batch | {"x": torch.from_numpy(numbered_x(batch["y"])) * batch["noise"].float()[:, None] / 3}


@pytest.mark.parametrize("kind", [Stream, SizedStream])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        slow({"accumulate_grad_batches": 2, "reload_dataloaders_every_n_epochs": 1}, id="accumulation_and_reloading"),
    ],
)
def test_an_iterable_resumes_through_its_own_state(tmp_path, kind, options):
    def make_data():
        return DataModule(train=kind(), batch_size=6, transform=as_rows)

    class Unscheduled(Recorder):  # without a length, Lightning steps an epoch's scheduler after the checkpoint
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    reference = Unscheduled()
    saver = SaveEverywhere(tmp_path)
    quiet_trainer(max_epochs=2, callbacks=saver, **options).fit(reference, make_data())
    assert reference.rows(0) == reference.rows(1) == list(range(23))
    for checkpoint, trained in saver.saved:
        assert_goes_on(reference, checkpoint, trained, make_data, Unscheduled(), max_epochs=2, **options)


@pytest.fixture
def stopped(path, tmp_path):
    """A model stopped two batches into its second epoch, and its checkpoint."""
    trainer = quiet_trainer(max_steps=7)
    model = Recorder()
    trainer.fit(model, flipping_data(path))
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    return model, tmp_path / "stopped.ckpt"


def resumed(data, checkpoint):
    model = Recorder()
    quiet_trainer(max_epochs=3).fit(model, data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize("batch_size", [1, 5, 13, 100])
def test_another_batch_size_loses_no_row_and_validates_on_time(path, stopped, batch_size):
    before, checkpoint = stopped
    after = resumed(flipping_data(path, batch_size=batch_size, eval_batch_size=50), checkpoint)
    assert sorted(before.rows(1) + after.rows(1)) == sorted(after.rows(2)) == sorted(before.rows(0))
    assert len(after.validated) == 2


def test_a_renamed_class_finds_its_state(path, stopped):
    class Renamed(HDF5DataModule):
        pass

    after = resumed(Renamed(train=path, val=0.2, batch_size=6), stopped[1])
    assert sorted(stopped[0].rows(1) + after.rows(1)) == sorted(after.rows(2))


def test_peeking_at_the_data_does_not_move_the_place(path, tmp_path):
    class Peeking(Recorder):
        def on_train_batch_end(self, *args):
            next(iter(self.trainer.datamodule.train_dataloader()))

    reference = Recorder()
    trainer = quiet_trainer(max_steps=7)
    quiet_trainer(max_epochs=2).fit(reference, flipping_data(path))
    trainer.fit(Peeking(), flipping_data(path))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert_goes_on(reference, tmp_path / "a.ckpt", 7, lambda: flipping_data(path), max_epochs=2)


def test_refused_state_names_the_way_on(path, stopped):
    with pytest.raises(ValueError, match=r"seed=0 but the seed is now 1.*strict_resume=False"):
        resumed(flipping_data(path, seed=1), stopped[1])
    with pytest.raises(ValueError, match="held-out rows"):
        resumed(flipping_data(path, split_seed=1), stopped[1])
    with pytest.warns(UserWarning, match="Starting epoch 1 afresh"):
        after = resumed(flipping_data(path, seed=1, strict_resume=False), stopped[1])
    assert len(after.rows(1)) == len(after.rows(2)) == 28
    quiet_trainer().validate(Recorder(), flipping_data(path, seed=1), ckpt_path=stopped[1])


def test_a_checkpoint_without_our_state_starts_its_epoch_afresh(path, tmp_path):
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end", "on_train_epoch_end"])
    quiet_trainer(max_epochs=2, callbacks=saver).fit(Recorder(), flipping_data(path))
    for checkpoint, trained in saver.saved[3:8]:
        content = torch.load(checkpoint)
        del content["HDF5DataModule"]
        torch.save(content, checkpoint)
        with pytest.warns(UserWarning, match=f"no batchloom state, so epoch {trained // 5} starts afresh"):
            after = resumed(flipping_data(path), checkpoint)
        rows_of_epoch_0 = 28 if trained < 5 else 0
        assert [len(after.rows(epoch)) for epoch in range(3)] == [rows_of_epoch_0, 28, 28]


def test_an_unknown_checkpoint_layout_gets_a_warning(path, stopped):
    content = torch.load(stopped[1])
    content["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["skipped"] = 0
    torch.save(content, stopped[1])
    with pytest.warns(UserWarning, match="layout that batchloom does not know"):
        resumed(flipping_data(path), stopped[1])


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_released_checkpoints_keep_resuming(path, shuffle):
    """The fixtures are `flipping_data` after `max_steps=7`. Never write them again: add new ones."""
    reference = Recorder()
    quiet_trainer(max_epochs=3).fit(reference, flipping_data(path, shuffle))
    checkpoint = FIXTURES / f"format-1-{shuffle}.ckpt"
    assert resumed(flipping_data(path, shuffle), checkpoint).trained == reference.trained[7:]
    data = HDF5DataModule.load_from_checkpoint(checkpoint, train=path)
    assert [batch["y"].tolist() for batch in data.train_dataloader()] == [step[2] for step in reference.trained[7:10]]
