"""`batchloom evaluate` and `batchloom predict`, from the checkpoint of a run."""

import os
import shutil
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from support.commands import QUIET, TWO_RANKS, last_checkpoint, last_metrics, train
from support.processes import run_python
from support.tables import NEW_X, NEW_Y, TABLE

from batchloom.cli.main import main
from batchloom.models.regressor import Regressor

pytestmark = pytest.mark.usefixtures("tables")

CHECKPOINT = "ckpt_path=run/checkpoints/last.ckpt"
PREDICT = ["predict", CHECKPOINT, "datamodule.predict=new.npz", "output=out.h5"]


def quietly(command, *overrides):
    """The exit status of a command that restores a run."""
    return main([command, *QUIET, *overrides])


def predictions():
    with h5py.File("out.h5") as file:
        return file["prediction"][:]


def assert_learnt(found):
    assert found.shape == NEW_Y.shape
    assert (np.abs(found - NEW_Y).mean(0) < 0.1 * NEW_Y.std(0)).all()


@pytest.mark.slow
def test_two_ranks_predict_once_the_table_is_gone():
    assert train(*TABLE, "datamodule.val=0.1", "trainer.max_epochs=8") == 0
    os.remove("table.npz")
    run_python("-m", "batchloom", *PREDICT, *TWO_RANKS)
    assert_learnt(predictions())
    model = Regressor.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu")
    np.testing.assert_allclose(predictions(), model(torch.from_numpy(NEW_X)).detach(), rtol=1e-5, atol=1e-8)

    assert quietly("evaluate", CHECKPOINT, "datamodule.test=labelled.npz", "hydra.run.dir=scores") == 0
    assert last_metrics("scores")["test/mae"] == pytest.approx(np.abs(predictions() - NEW_Y).mean(), rel=1e-3)


def test_a_normalized_target_is_predicted_in_the_units_of_the_file():
    transform = "datamodule.transform=[{_target_:batchloom.transforms.Normalize,field:[x,y]}]"
    assert train(*TABLE, transform, "trainer.max_epochs=8") == 0
    os.remove("table.npz")
    for repeated in ([], ["datamodule=npz", "model=regressor"], ["datamodule=hdf5"]):
        assert quietly(*PREDICT, *repeated) == 0
        assert_learnt(predictions())
        os.remove("out.h5")


def test_evaluate_repeats_the_runs_own_figures_from_another_folder(monkeypatch):
    assert train(*TABLE, "datamodule.val=0.25", "datamodule.test=labelled.npz", "trainer.max_epochs=1") == 0
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert (
        quietly("evaluate", "ckpt_path=../run/checkpoints/last.ckpt", "hydra.run.dir=.", "datamodule.batch_size=7") == 0
    )
    for name in ("val/loss", "val/mae", "test/loss", "test/mae"):
        assert last_metrics(".")[name] == pytest.approx(last_metrics("../run")[name], rel=1e-5)


def test_a_language_model_needs_no_training_tokens():
    np.save("tokens.npy", np.arange(2000) % 7)
    np.save("more.npy", np.arange(33) % 7)
    options = ["datamodule=language_model", "datamodule.train=tokens.npy", "datamodule.seq_len=8", "model=lstm"]
    assert train(*options, "model.hidden=32", "model.sample_length=0", "trainer.max_steps=40") == 0
    os.remove("tokens.npy")
    assert quietly(*PREDICT, "datamodule.predict=more.npy") == 0
    np.testing.assert_equal(predictions().ravel(), np.arange(1, 33) % 7)


def test_mistakes_are_one_message_and_leave_no_file(capsys):
    assert train(*TABLE, "trainer.max_steps=1") == 0
    torch.save({key: value for key, value in last_checkpoint().items() if key != "batchloom_run"}, "bare.ckpt")
    np.savez("wide.npz", x=np.zeros((4, 5), "f4"))
    np.savez("renamed.npz", features=NEW_X)
    Path("taken.h5").write_text("mine")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    for arguments, words in [
        (["predict"], "ckpt_path=FILE"),
        ([*PREDICT, "ckpt_path=bare.ckpt"], "has no config"),
        ([*PREDICT, "ckpt_path=new.npz"], "not a checkpoint"),
        ([*PREDICT, "ckpt_path=a,b"], "cannot be swept"),
        ([*PREDICT, "output=null"], "output=predictions.h5"),
        ([*PREDICT, "output=taken.h5"], "exists"),
        ([*PREDICT, "output=new.npz"], "one of the inputs"),
        ([*PREDICT, "datamodule.predict=null"], "datamodule.predict=FILE"),
        (
            [*PREDICT, "datamodule.predict=wide.npz"],
            "wide.npz does not fit the model: 'x' has shape (5,), but had (3,)",
        ),
        ([*PREDICT, "datamodule.predict=renamed.npz"], "it needs 'x', but batches have 'features'"),
        ([*PREDICT, "model=classifier"], "model=regressor"),
        ([*PREDICT, "model.hidden=3"], "weights do not fit"),
        (["evaluate", CHECKPOINT], "datamodule.test=FILE"),
        (["evaluate", CHECKPOINT, "datamodule.test=new.npz"], "it needs 'y'"),
    ]:
        capsys.readouterr()
        assert quietly(*arguments) == 2, arguments
        assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def test_a_class_that_training_lacked_is_named(capsys):
    np.savez("classes.npz", x=NEW_X[:8], y=np.arange(8) % 2 * 2)
    np.savez("others.npz", x=NEW_X[:8], y=np.arange(8) % 3)
    assert train("datamodule=npz", "datamodule.train=classes.npz", "trainer.max_steps=1") == 0
    assert quietly("evaluate", CHECKPOINT, "datamodule.test=others.npz") == 2
    assert "has 1, but the model knows only 0, 2" in capsys.readouterr().err


@pytest.mark.parametrize("step", [0, 31], ids=["first_batch", "last_batch"])
def test_sigterm_ends_a_prediction_with_no_file_or_a_whole_one(monkeypatch, step):
    def stop(model, outputs, batch, batch_idx):
        if batch_idx == step:
            signal.raise_signal(signal.SIGTERM)

    assert train(*TABLE, "trainer.max_steps=1") == 0
    monkeypatch.setattr(Regressor, "on_predict_batch_end", stop)
    with pytest.raises(SystemExit, match="143"):
        quietly(*PREDICT)
    assert [name for name in os.listdir() if "out.h5" in name] == (["out.h5"] if step else [])


def test_a_users_model_in_the_working_folder():
    Path("my_doubler.py").write_text("""
import lightning.pytorch as pl
class Doubler(pl.LightningModule):
    def configure_optimizers(self): pass
    def training_step(self, batch): pass
    def predict_step(self, batch): return 2 * batch["x"]
""")
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: my_doubler.Doubler\n")
    assert train(*TABLE[1:], "model=mine", "trainer.max_epochs=1", "--config-dir=conf") == 0
    shutil.rmtree("conf")
    assert quietly(*PREDICT) == 0
    np.testing.assert_equal(predictions(), 2 * NEW_X)


def test_categories_keep_their_codes_without_the_training_file():
    for name, codes in (("train.h5", {"ash": 0, "elm": 1, "oak": 2}), ("new.h5", {"oak": 0, "ash": 1})):
        with h5py.File(name, "w") as file:
            file["x"] = np.array(list(codes.values()), h5py.enum_dtype(codes, "i1"))
            file["y"] = np.arange(len(codes), dtype="f4")
    assert train("model=regressor", "datamodule=hdf5", "datamodule.train=train.h5", "trainer.max_epochs=1") == 0
    os.remove("train.h5")
    assert quietly(*PREDICT, "datamodule.predict=new.h5") == 0
    model = Regressor.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu")
    np.testing.assert_allclose(predictions(), model(torch.tensor([2, 0])).detach(), rtol=1e-5)


@pytest.mark.slow
def test_episodes_and_a_table_are_found_from_another_folder(run, monkeypatch, tmp_path):
    np.savez("a.npz", x=np.ones((12, 3), "f4"), y=np.arange(12) % 2, ends=[4, 8, 12])
    (tmp_path / "t.csv").write_text("name,age\na,3\n")
    source = "datamodule.train={path:a.npz,episodes:{ends:ends},table:{path:t.csv,key:name},where:'@age == 3'}"
    assert train("datamodule=npz", source, "datamodule.val=0.3", "datamodule.fields=[x,y]", "trainer.max_epochs=1") == 0
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run("evaluate", "ckpt_path=../run/checkpoints/last.ckpt", "trainer=cpu").status == 0
