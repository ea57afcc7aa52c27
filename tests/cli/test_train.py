"""train.py and `batchloom train`, from the command line to the files that a run leaves."""

import csv
import gzip
import logging
import signal
import subprocess
import sys
import warnings

import h5py
import numpy as np
import pytest
import torch
from support import ROOT, write_h5

from batchloom import HDF5DataModule
from batchloom.cli.main import main
from batchloom.demos import digits
from batchloom.models.classifier import Classifier

QUIET = ["trainer=cpu", "trainer.enable_progress_bar=false", "trainer.enable_model_summary=false"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Hydra sets up logging for the whole process."""
    monkeypatch.chdir(tmp_path)
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    level = root.level
    yield
    root.setLevel(level)


def train(*overrides, folder="run"):
    return main(["train", *QUIET, f"hydra.run.dir={folder}", *overrides])


def train_py(*arguments):
    command = [sys.executable, str(ROOT / "train.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def metrics(folder="run"):
    """The last value of each."""
    with open(f"{folder}/metrics.csv") as file:
        return {name: float(value) for row in csv.DictReader(file) for name, value in row.items() if value}


def saved(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)


def test_the_default_run_learns_the_digits(tmp_path):
    done = train_py()
    (folder,) = tmp_path.glob("outputs/*/*")
    found = metrics(folder)
    assert found["val/accuracy"] >= 0.95 and found["test/accuracy"] >= 0.95
    assert {"train/loss", "val/loss", "data/samples_per_second"} <= set(found)
    assert "Epoch" in done.stdout
    assert done.stdout.count("Finished") == 1 and "Finished" not in done.stderr


def test_a_run_warns_of_nothing():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert train("trainer.max_epochs=2", "callbacks.monitor.warn_above=null") == 0
    assert [str(w.message) for w in caught if w.category is not FutureWarning and "GPU" not in str(w.message)] == []


def test_overfitting_one_batch_drives_the_loss_to_zero():
    assert train("datamodule.overfit=1") == 0
    assert metrics()["train/loss"] < 0.01


@pytest.mark.parametrize("kind", ["hdf5", "npz"])
def test_a_users_file_needs_no_code(kind):
    labels = np.repeat([3, 5, 9], 60)
    images = (np.random.default_rng(0).integers(0, 50, (180, 9, 12, 3)) + 20 * labels[:, None, None, None]).astype("u1")
    if kind == "hdf5":
        path = write_h5("my.h5", images=images, labels=labels, other=np.zeros(3))
    else:
        np.savez(path := "my.npz", images=images, labels=labels)
    given = [f"datamodule.train={path}", "datamodule.val=0.1", "datamodule.fields={x:images,y:labels}"]
    assert train(f"datamodule={kind}", *given, "trainer.max_epochs=6", "hydra.job.chdir=true") == 0
    assert metrics()["val/accuracy"] == 1
    assert "test/loss" not in metrics()


def test_sigterm_saves_and_the_resumed_run_ends_with_the_same_weights(monkeypatch):
    options = ["trainer.max_epochs=2", "datamodule.batch_size=128"]
    assert train(*options, folder="whole") == 0

    def stop_in_the_second_epoch(model, *args):
        if model.global_step == 13:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Classifier, "on_train_batch_end", stop_in_the_second_epoch)
        train(*options, "ckpt_path=last", folder="stopped")
    assert saved("stopped")["global_step"] == 13

    assert train(*options, "ckpt_path=stopped/checkpoints/last.ckpt", folder="elsewhere") == 0
    assert train(*options, "ckpt_path=last", folder="stopped") == 0
    for folder in ("elsewhere", "stopped"):
        torch.testing.assert_close(saved(folder)["state_dict"], saved("whole")["state_dict"], rtol=0, atol=0)
        assert metrics(folder)["test/loss"] == metrics("whole")["test/loss"]
    with open("stopped/metrics.1.csv") as earlier:
        assert "val/loss" in earlier.readline()


def test_a_crash_leaves_the_periodic_checkpoint_and_a_run_can_be_extended(monkeypatch):
    def crash(model, *args):
        if model.global_step == 12:
            raise RuntimeError("a bug")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="a bug"):
        patch.setattr(Classifier, "on_train_batch_end", crash)
        train("trainer.max_epochs=1", "callbacks.checkpoint.every_n_steps=5")
    assert saved("run")["global_step"] == 10
    assert train("trainer.max_epochs=2", "ckpt_path=last") == 0
    assert saved("run")["global_step"] == 2 * 40


def test_a_run_resumed_with_fewer_steps_an_epoch_still_learns():
    assert train("trainer.max_epochs=1") == 0
    before = saved("run")["state_dict"]["net.0.weight"]
    assert train("trainer.max_epochs=2", "datamodule.batch_size=256", "ckpt_path=last") == 0
    assert saved("run")["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.005 * 0.05 / 0.8)
    assert not torch.equal(saved("run")["state_dict"]["net.0.weight"], before)


def test_two_ranks_log_the_exact_means():
    """With the progress bar on: it syncs metrics from rank 0 alone, which a checkpoint's barrier can strand."""
    ddp = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "trainer.max_epochs=1"]
    train_py(*ddp, "datamodule.val=0.1005", "hydra.run.dir=run")
    model = Classifier.load_from_checkpoint("run/checkpoints/last.ckpt", map_location="cpu").eval()
    data = HDF5DataModule(train=digits.path(), val=0.1005, test=0.15, batch_size=1000)
    (batch,) = data.val_dataloader()
    assert len(batch["y"]) % 2, "the ranks must get different numbers of rows"
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(logits := model(batch["x"]), batch["y"].long())
    assert metrics()["val/loss"] == pytest.approx(float(loss), rel=1e-4)
    assert metrics()["val/accuracy"] == pytest.approx(float((logits.argmax(1) == batch["y"]).float().mean()))


@pytest.mark.parametrize("launcher", ["basic", "submitit_local"])
def test_multirun(launcher):
    sweep = ["datamodule.batch_size=128,256", "trainer.max_epochs=1", "hydra.sweep.dir=sweep"]
    assert main(["train", "--multirun", f"hydra/launcher={launcher}", *QUIET, *sweep]) == 0
    assert [saved(f"sweep/{job}")["global_step"] for job in (0, 1)] == [10, 5]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["datamodule.batchsize=3"], "datamodule.batchsize"),
        (["+datamodule.batchsize=3"], "unexpected keyword argument 'batchsize'"),
        (["datamodule=hdf"], "Could not find 'datamodule/hdf'"),
        (["datamodule.train=d/{split}.h5"], "two levels of quotes"),
        (["datamodule.train=${nowhere}"], "nowhere"),
        (["datamodule=hdf5"], "Set `train`"),
        (["datamodule.train=absent.h5"], "absent.h5"),
        (["datamodule.test=absent.h5"], "absent.h5"),
        (["datamodule.fields=[x,z]"], "'z'"),
        (["datamodule.batch_size=0"], "batch_size=0"),
        (["model.label_key=z"], "label_key='z'"),
        (["model.width=0"], "width=0"),
        (["model.lr=fast"], "lr='fast'"),
        (["seed=-1"], "seed=-1"),
        (["trainer.accelerator=abacus"], "abacus"),
        (["trainer.max_epochs=-5"], "max_epochs"),
        (["ckpt_path=absent.ckpt"], "absent.ckpt"),
        ([f"ckpt_path={digits.path()}"], "not a checkpoint"),
        (["experiment=fashion_mnist", "prepare.source=nowhere"], "dataset-fashion-mnist"),
    ],
    ids=lambda value: value[-1][:30] if isinstance(value, list) else "",
)
def test_a_mistake_is_one_message_before_training(overrides, words, capsys, tmp_path):
    assert train(*overrides) == 2
    error = capsys.readouterr().err
    assert words in error and "Traceback" not in error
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


def write_idx(folder):
    rng, written = np.random.default_rng(0), {}
    for prefix, rows in (("train", 300), ("t10k", 20)):
        images, labels = rng.integers(0, 256, (rows, 28, 28), "u1"), rng.integers(0, 10, rows, "u1")
        written[prefix] = images, labels
        for name, values in ((f"{prefix}-images-idx3-ubyte.gz", images), (f"{prefix}-labels-idx1-ubyte", labels)):
            content = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes() + values.tobytes()
            (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return written


def test_fashion_mnist_is_converted_once(tmp_path):
    written = write_idx(tmp_path)
    assert train("experiment=fashion_mnist", "prepare.source=.", "trainer.max_epochs=1", "hydra.job.chdir=true") == 0
    for split, prefix in (("train", "train"), ("test", "t10k")):
        with h5py.File(f"data/fashion_mnist/{split}.h5") as file:
            np.testing.assert_equal((file["x"][:], file["y"][:]), written[prefix])
            assert file["x"].compression == "gzip"
    assert train("experiment=fashion_mnist", "prepare.source=gone", "trainer.fast_dev_run=true") == 0


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte"])
def test_a_truncated_idx_file_is_named(name, tmp_path, capsys):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    assert train("experiment=fashion_mnist", "prepare.source=.") == 2
    assert name in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.h5"))
