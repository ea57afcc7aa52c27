"""train.py and `batchloom train`, from the command line to the files that a run leaves."""

import signal
import warnings

import numpy as np
import pytest
import torch
from support import ROOT, write_h5
from support.cases import slow
from support.commands import QUIET, TWO_RANKS, last_checkpoint, last_metrics, train
from support.processes import run_python

from batchloom import HDF5DataModule
from batchloom.cli.main import main
from batchloom.demos import digits
from batchloom.models.classifier import Classifier

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TRAIN_PY = ROOT / "train.py"


@pytest.mark.slow
def test_the_default_run_learns_the_digits(tmp_path):
    done = run_python(TRAIN_PY)
    (folder,) = tmp_path.glob("outputs/*/*")
    found = last_metrics(folder)
    assert found["val/accuracy"] >= 0.95
    assert found["test/accuracy"] >= 0.95
    assert {"train/loss", "val/loss", "data/samples_per_second"} <= set(found)
    assert "Epoch" in done.stdout
    assert done.stdout.count("Finished") == 1
    assert "Finished" not in done.stderr


def test_train_py_takes_the_overrides_of_the_command():
    done = run_python(TRAIN_PY, "datamodule.batch_size=77", "--cfg=job")
    assert "batch_size: 77" in done.stdout


def test_a_run_warns_of_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert train("trainer.max_epochs=2", "callbacks.monitor.warn_above=null") == 0

    # The collector may warn at any time of files that other tests left open.
    messages = [str(warning.message) for warning in caught if warning.category not in (FutureWarning, ResourceWarning)]
    assert [message for message in messages if "GPU" not in message] == []


def test_overfitting_one_batch_drives_the_loss_to_zero():
    assert train("datamodule.overfit=1") == 0
    assert last_metrics()["train/loss"] < 0.01


@pytest.mark.parametrize("kind", ["hdf5", "npz"])
def test_a_users_file_needs_no_code(kind):
    labels = np.repeat([3, 5, 9], 60)
    images = (np.random.default_rng(0).integers(0, 50, (180, 9, 12, 3)) + 20 * labels[:, None, None, None]).astype("u1")
    if kind == "hdf5":
        path = write_h5("my.h5", images=images, labels=labels, other=np.zeros(3))
    else:
        path = "my.npz"
        np.savez(path, images=images, labels=labels)
    overrides = [f"datamodule.train={path}", "datamodule.val=0.1", "datamodule.fields={x:images,y:labels}"]
    assert train(f"datamodule={kind}", *overrides, "trainer.max_epochs=6", "hydra.job.chdir=true") == 0
    assert last_metrics()["val/accuracy"] == 1
    assert "test/loss" not in last_metrics()


def test_sigterm_saves_ends_with_143_and_the_resumed_run_ends_with_the_same_weights(monkeypatch):
    options = ["trainer.max_epochs=2", "datamodule.batch_size=128"]
    assert train(*options, folder="whole") == 0

    def stop_in_the_second_epoch(model, *args):
        if model.global_step == 13:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Classifier, "on_train_batch_end", stop_in_the_second_epoch)
        train(*options, "ckpt_path=last", folder="stopped")
    assert last_checkpoint("stopped")["global_step"] == 13

    assert train(*options, "ckpt_path=stopped/checkpoints/last.ckpt", folder="elsewhere") == 0
    assert train(*options, "ckpt_path=last", folder="stopped") == 0
    for folder in ("elsewhere", "stopped"):
        torch.testing.assert_close(
            last_checkpoint(folder)["state_dict"], last_checkpoint("whole")["state_dict"], rtol=0, atol=0
        )
        assert last_metrics(folder)["test/loss"] == last_metrics("whole")["test/loss"]
    with open("stopped/metrics.1.csv") as earlier:
        assert "val/loss" in earlier.readline()


def test_a_crash_leaves_the_periodic_checkpoint_and_a_run_can_be_extended(monkeypatch):
    def crash(model, *args):
        if model.global_step == 12:
            raise RuntimeError("a bug")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a bug"):
        patch.setattr(Classifier, "on_train_batch_end", crash)
        train("trainer.max_epochs=1", "callbacks.checkpoint.every_n_steps=5")
    assert last_checkpoint("run")["global_step"] == 10
    assert train("trainer.max_epochs=2", "ckpt_path=last") == 0
    assert last_checkpoint("run")["global_step"] == 2 * 40


def test_a_run_resumed_with_fewer_steps_an_epoch_still_learns():
    assert train("trainer.max_epochs=1") == 0
    before = last_checkpoint("run")["state_dict"]["net.0.weight"]
    assert train("trainer.max_epochs=2", "datamodule.batch_size=256", "ckpt_path=last") == 0
    assert last_checkpoint("run")["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.005 * 0.05 / 0.8)
    assert not torch.equal(last_checkpoint("run")["state_dict"]["net.0.weight"], before)


@pytest.mark.slow
def test_two_ranks_log_the_exact_means():
    """With the progress bar on: it syncs metrics from rank 0 alone, which a checkpoint's barrier can strand."""
    run_python(TRAIN_PY, *TWO_RANKS, "trainer.max_epochs=1", "datamodule.val=0.1005", "hydra.run.dir=run")
    model = Classifier.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu").eval()
    data = HDF5DataModule(train=digits.path(), val=0.1005, test=0.15, batch_size=1000)
    (batch,) = data.val_dataloader()
    assert len(batch["y"]) % 2, "the ranks must get different numbers of rows"
    with torch.no_grad():
        logits = model(batch["x"])
        loss = torch.nn.functional.cross_entropy(logits, batch["y"].long())
    assert last_metrics()["val/loss"] == pytest.approx(float(loss), rel=1e-4)
    assert last_metrics()["val/accuracy"] == pytest.approx(float((logits.argmax(1) == batch["y"]).float().mean()))


@pytest.mark.parametrize("launcher", ["basic", slow("submitit_local")])
def test_multirun(launcher):
    sweep = ["datamodule.batch_size=128,256", "trainer.max_epochs=1", "hydra.sweep.dir=sweep"]
    assert main(["train", "--multirun", f"hydra/launcher={launcher}", *QUIET, *sweep]) == 0
    assert [last_checkpoint(f"sweep/{job}")["global_step"] for job in (0, 1)] == [10, 5]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        pytest.param(["datamodule.batchsize=3"], "datamodule.batchsize", id="misspelt_option"),
        pytest.param(["+datamodule.batchsize=3"], "Did you mean 'batch_size'?", id="added_option"),
        pytest.param(["+model.hiden=3"], "Classifier.for_data has no option 'hiden'", id="added_to_the_model"),
        pytest.param(["+trainer.max_epoch=3"], "Did you mean 'trainer.max_epochs'?", id="added_to_the_trainer"),
        pytest.param(["datamodule=hdf5"], "write datamodule.train.", id="remedy_as_an_override"),
        pytest.param(["datamodule.seed=None"], "write null", id="pythons_none"),
        pytest.param(["datamodule=hdf"], "Could not find 'datamodule/hdf'", id="unknown_group_member"),
        pytest.param(["datamodule.train=d/{split}.h5"], "two levels of quotes", id="unquoted_braces"),
        pytest.param(["datamodule.train=${nowhere}"], "nowhere", id="unknown_interpolation"),
        pytest.param(["datamodule=hdf5"], "Set `train`", id="no_source"),
        pytest.param(["datamodule.train=absent.h5"], "absent.h5", id="absent_training_file"),
        pytest.param(["datamodule.test=absent.h5"], "absent.h5", id="absent_test_file"),
        pytest.param(["datamodule.fields=[x,z]"], "'z'", id="absent_field"),
        pytest.param(["datamodule.batch_size=0"], "batch_size=0", id="bad_datamodule_option"),
        pytest.param(["model.label_key=z"], "label_key='z'", id="absent_label"),
        pytest.param(["model.width=0"], "width=0", id="bad_model_option"),
        pytest.param(["model.lr=fast"], "lr='fast'", id="text_for_a_number"),
        pytest.param(["seed=-1"], "seed=-1", id="negative_seed"),
        pytest.param(["trainer.accelerator=abacus"], "abacus", id="unknown_accelerator"),
        pytest.param(["trainer.max_epochs=-5"], "max_epochs", id="bad_trainer_option"),
        pytest.param(["ckpt_path=absent.ckpt"], "absent.ckpt", id="absent_checkpoint"),
        pytest.param([f"ckpt_path={digits.path()}"], "not a checkpoint", id="not_a_checkpoint"),
        pytest.param(
            ["experiment=fashion_mnist", "prepare.source=nowhere"],
            "dataset-fashion-mnist",
            id="nothing_to_prepare_from",
        ),
    ],
)
def test_a_mistake_is_one_message_before_training(overrides, words, capsys, tmp_path):
    assert train(*overrides) == 2
    error = capsys.readouterr().err
    assert words in error
    assert "Traceback" not in error
    assert not list(tmp_path.rglob("*.ckpt"))


def test_tokens_ask_for_a_language_model(capsys):
    np.save("tokens.npy", np.arange(5000) % 50)
    assert train("datamodule=language_model", "datamodule.train=tokens.npy") == 2
    assert "model=lstm" in capsys.readouterr().err


def test_a_checkpoint_of_another_model_is_explained(capsys):
    assert train("trainer.max_steps=1") == 0
    assert train("model.width=8", "ckpt_path=last") == 2
    assert "same overrides" in capsys.readouterr().err


def test_a_traceback_is_there_for_the_asking(capsys, monkeypatch):
    with pytest.raises(ValueError, match="batch_size=0"):
        train("datamodule.batch_size=0", "--traceback")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert train("datamodule.batch_size=0") == 1
    assert "Traceback" in capsys.readouterr().err
