"""The commands with a checkpoint that is a folder, as sharded strategies save it."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from support.commands import QUIET, last_metrics, train
from support.processes import run_python
from support.tables import NEW_X, TABLE
from support.tensor_parallel import network
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

pytestmark = pytest.mark.usefixtures("tables")

LAST = Path("run/checkpoints/last.ckpt")
LAYOUTS = {
    "fsdp": "meta.pt",
    "deepspeed": "checkpoint/mp_rank_00_model_states.pt",
    "deepspeed_stage_3": "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt",
}


class SavesFolders(SingleDeviceStrategy):
    """Lays a checkpoint out as the strategies that need a GPU do: weights and optimizers lie apart from the rest."""

    def __init__(self, rest=LAYOUTS["fsdp"], fails_at_step=None):
        super().__init__()
        self.rest = rest
        self.fails_at_step = fails_at_step

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        Path(filepath, self.rest).parent.mkdir(parents=True, exist_ok=True)
        torch.save({key: checkpoint.pop(key) for key in ("state_dict", "optimizer_states")}, Path(filepath, "shard"))
        if checkpoint["global_step"] == self.fails_at_step:
            raise OSError("The disk is full.")
        torch.save(checkpoint, Path(filepath, self.rest))

    def load_checkpoint(self, checkpoint_path, weights_only=None):
        return torch.load(Path(checkpoint_path, self.rest)) | torch.load(Path(checkpoint_path, "shard"))


def saving_folders(**options):
    arguments = "".join(f",{name}:{value}" for name, value in options.items())
    return ["~trainer.strategy", f"+trainer.strategy={{_target_:{__name__}.SavesFolders{arguments}}}"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_resumes_and_predicts_as_a_file_does(run, layout):
    strategy = saving_folders(rest=LAYOUTS[layout])
    for folder, more in (("whole", []), ("run", strategy)):
        last = f"ckpt_path={folder}/checkpoints/last.ckpt"
        for steps, resume in ((2, "ckpt_path=last"), (4, "ckpt_path=last"), (6, last)):
            assert train(*TABLE, *more, f"trainer.max_steps={steps}", resume, folder=folder) == 0
        outcome = run("predict", *QUIET, *more, last, "datamodule.predict=new.npz", f"output={folder}.h5")
        assert outcome.status == 0, outcome.err

    assert os.listdir(LAST.parent) == [LAST.name]
    with h5py.File("whole.h5") as from_file, h5py.File("run.h5") as from_folder:
        assert len(from_file["prediction"]) == len(NEW_X)
        np.testing.assert_array_equal(from_folder["prediction"], from_file["prediction"])


class Code:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_what_cannot_be_read_is_refused_before_the_first_batch(run):
    assert train(*TABLE, *saving_folders(), "trainer.max_steps=1") == 0
    for name, rest in (("weights", {"epoch": 0}), ("code", {"lr_schedulers": Code()})):
        Path(name).mkdir()
        torch.save(rest, Path(name, "meta.pt"))

    again = ["train", *TABLE, "hydra.run.dir=run"]
    for arguments, words in [
        ([*again, *saving_folders()], "checkpoint of an earlier run"),
        ([*again, "ckpt_path=last"], "Give the same `trainer.strategy`"),
        (["evaluate", f"ckpt_path={LAST}", "datamodule.test=labelled.npz"], "Give the same `trainer.strategy`"),
        (["predict", f"ckpt_path={LAST}", "datamodule.predict=new.npz", "output=a.h5"], "SingleDeviceStrategy cannot"),
        ([*again, "ckpt_path=run"], "is the folder of a run"),
        ([*again, *saving_folders(), "ckpt_path=weights"], "optimizer's state"),
        ([*again, *saving_folders(), "ckpt_path=code"], "not a checkpoint of plain values"),
    ]:
        outcome = run(*arguments, *QUIET)
        assert outcome.status == 2, arguments
        assert words in outcome.err
    assert not Path("unpickled").exists()


def test_a_save_that_breaks_off_leaves_the_last_folder_whole():
    options = [*TABLE, "trainer.max_steps=3", "callbacks.checkpoint.every_n_steps=1", "ckpt_path=last"]
    assert train(*options, folder="whole") == 0
    assert train(*options, *saving_folders(fails_at_step=2)) == 2
    assert train(*options, *saving_folders()) == 0

    expected = torch.load("whole/checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(torch.load(LAST / "shard")["state_dict"], expected, rtol=0, atol=0)
    assert os.listdir(LAST.parent) == [LAST.name]


def test_a_kill_while_folders_change_places_loses_nothing():
    options = [*TABLE, "ckpt_path=last"]
    for steps in (2, 3):
        assert train(*options, f"trainer.max_steps={steps}", folder="whole") == 0
    assert train(*options, *saving_folders(), "trainer.max_steps=2") == 0
    LAST.rename(f"{LAST}.old")
    assert train(*options, *saving_folders(), "trainer.max_steps=3") == 0

    expected = torch.load("whole/checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(torch.load(LAST / "shard")["state_dict"], expected, rtol=0, atol=0)


def on_two_tensor_parallel_ranks(command, *overrides, status=0):
    strategy = "+trainer.strategy={_target_:lightning.pytorch.strategies.ModelParallelStrategy,tensor_parallel_size:2}"
    hardware = [*QUIET, "trainer.devices=2", "~trainer.strategy", strategy]
    return run_python("-m", "batchloom", command, *hardware, *overrides, status=status)


@pytest.mark.slow
def test_tensor_parallel_ranks_resume_evaluate_and_predict():
    x = np.random.default_rng(0).normal(size=(21, 3)).astype("f4")
    np.savez("rows.npz", x=x, row=np.arange(len(x)))
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/split.yaml").write_text("{_target_: support.tensor_parallel.SplitModel, hidden: 4}")
    data = ["datamodule=npz", "datamodule.train=rows.npz", "datamodule.test=rows.npz", "datamodule.batch_size=3"]
    options = ["model=split", *data, "hydra.run.dir=run", "--config-dir=conf"]
    last = f"ckpt_path={LAST}"

    on_two_tensor_parallel_ranks("train", "trainer.max_steps=3", *options)
    on_two_tensor_parallel_ranks("train", "trainer.max_epochs=1", last, *options)
    first, second = (Path(f"trained.{rank}.txt").read_text() for rank in range(2))
    assert first == second
    assert sorted(map(int, first.split())) == list(range(len(x)))

    dcp_to_torch_save(LAST, "whole.pt")
    whole = network()
    weights = torch.load("whole.pt")["state_dict"]
    whole.load_state_dict({name.removeprefix("net."): values for name, values in weights.items()})
    with torch.no_grad():
        expected = {"y": whole(torch.from_numpy(x)).numpy(), "hidden": whole[0](torch.from_numpy(x)).numpy()}

    on_two_tensor_parallel_ranks("evaluate", last, "hydra.run.dir=scores")
    for folder in ("run", "scores"):
        assert last_metrics(folder)["test/loss"] == pytest.approx(np.mean((expected["y"] - x[:, :2]) ** 2), rel=1e-5)

    on_two_tensor_parallel_ranks("predict", last, "datamodule.predict=rows.npz", "output=out.h5")
    with h5py.File("out.h5") as file:
        for key, values in expected.items():
            np.testing.assert_allclose(file[key], values, atol=1e-6)

    refused = on_two_tensor_parallel_ranks("evaluate", last, "model.hidden=6", status=2)
    assert "weights do not fit" in refused.stderr
