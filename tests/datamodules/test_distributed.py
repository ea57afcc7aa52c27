"""Real processes on gloo. Two ranks stop in mid-epoch, and the run goes on with other ranks."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, numbered_h5
from support.distributed_run import FAULTS, STEPS_BEFORE_THE_STOP, run
from support.isolation import restored_process_state
from support.processes import finish, free_port, run_python, started_python

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:.*LeafSpec")

SCRIPT = ROOT / "tests" / "support" / "distributed_run.py"
ROWS = 97
SETTINGS = ["global:device", "blocks:global"]


def write_data(folder):
    numbered_h5(folder / "train.h5", ROWS, chunk=2)
    numbered_h5(folder / "val.h5", 1001, chunk=16)


def jobs(*names):
    return [f"{name}:{setting}" for name in names for setting in SETTINGS]


def run_on_two_nodes(folder, *jobs):
    """With one rank on each, under torchrun."""
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [SCRIPT, folder, "ddp", 1, 2, *jobs]
    with (
        started_python(*torchrun, "--node-rank=0", *script) as first,
        started_python(*torchrun, "--node-rank=1", *script) as second,
        ThreadPoolExecutor(2) as pool,  # a node whose output nobody reads would block the other
    ):
        list(pool.map(finish, [first, second]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The reports of every job. Each launcher is started once, since that takes most of the time."""
    folder = tmp_path_factory.mktemp("ranks")
    write_data(folder)

    faults = [f"{name}:global:device" for name in FAULTS]
    run_on_two_nodes(folder, *jobs("whole", "stop", "resume2"), *faults)
    run_python(SCRIPT, folder, "ddp", 3, 1, *jobs("resume3"), "predict:global:device")
    run_python(SCRIPT, folder, "ddp_spawn", 2, 1, "resume_spawned:blocks:global")
    with restored_process_state():
        for job in jobs("resume1"):
            run(folder, job)
    return folder


def reports(folder, job):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{job}.*.json"))]


def steps_of(ranks, epoch):
    """The rows of each step, over all ranks."""
    by_rank = [[rows for at, _, rows, _ in rank["trained"] if at == epoch] for rank in ranks]
    return [sorted(row for rows in step for row in rows) for step in zip(*by_rank, strict=True)]


def assert_each_row_once(steps, world_size):
    """Only the last step may repeat rows, so that each rank has one."""
    *earlier, last = steps
    assert sorted([row for step in earlier for row in step] + list(set(last))) == list(range(ROWS))
    assert len(last) == max(len(set(last)), world_size)


def assert_goes_on_like(resumed, whole):
    for rank, expected in zip(resumed, whole, strict=True):
        assert rank["trained"] == expected["trained"][STEPS_BEFORE_THE_STOP:]
        assert rank["weight"] == expected["weight"]


def test_two_forked_ranks_resume_validate_and_predict(tmp_path):
    """The quick one of these tests: forked ranks need not import torch again."""
    write_data(tmp_path)
    names = ["whole", "stop", "resume", "predict"]
    run_python(SCRIPT, tmp_path, "ddp_fork", 2, 1, *(f"{name}:blocks:global" for name in names))
    whole, stopped, resumed, predicted = (reports(tmp_path, f"{name}:blocks:global") for name in names)

    assert_each_row_once(steps_of(stopped, 0) + steps_of(resumed, 0), world_size=2)
    assert_goes_on_like(resumed, whole)
    assert [rank["accuracy"] for rank in resumed] == [334 / 1001] * 2
    assert [row for rank in predicted for row in rank["predicted"]] == list(range(1001))


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_row_is_trained_on_once_apart_from_padding(folder, setting, world_size):
    before = reports(folder, f"stop:{setting}")
    after = reports(folder, f"resume{world_size}:{setting}")
    assert (len(before), len(after)) == (2, world_size)
    assert_each_row_once(steps_of(before, 0) + steps_of(after, 0), world_size)
    assert_each_row_once(steps_of(after, 1), world_size)
    assert len({step for step, *_ in after[0]["validated"]}) == 2


@pytest.mark.slow
def test_a_global_batch_size_gives_the_same_steps_on_any_ranks(folder):
    whole = steps_of(reports(folder, "whole:blocks:global"), 0)
    for job in ("resume1", "resume3"):
        assert list(map(set, steps_of(reports(folder, f"{job}:blocks:global"), 0))) == list(
            map(set, whole[STEPS_BEFORE_THE_STOP:])
        )


@pytest.mark.slow
@pytest.mark.parametrize("job", [*(f"resume2:{setting}" for setting in SETTINGS), "resume_spawned:blocks:global"])
def test_the_same_ranks_end_with_the_same_weights(folder, job):
    whole = reports(folder, f"whole:{job.partition(':')[2]}")
    assert_goes_on_like(reports(folder, job), whole)


@pytest.mark.slow
def test_accuracy_is_the_same_number_on_any_ranks(folder):
    accuracies = {rank["accuracy"] for size in (1, 2, 3) for rank in reports(folder, f"resume{size}:global:device")}
    assert accuracies == {334 / 1001}


@pytest.mark.slow
def test_prediction_gives_each_row_once_in_order(folder):
    assert [row for rank in reports(folder, "predict:global:device") for row in rank["predicted"]] == [*range(1001)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "message"),
    [("differing", "ranks see different data"), ("missing", "absent.h5"), ("self_sharding", "own sharding")],
)
def test_all_ranks_fail_together(folder, job, message):
    assert [message in error for error in reports(folder, f"{job}:global:device")] == [True, True]


TWO_RANKS = """
import json
import torch
from lightning import Fabric
from lightning.pytorch import LightningModule, Trainer
from batchloom import HDF5DataModule, HDF5Dataset, Loader

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        self.log("train", batch["y"].float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return self.weight.sum()
    def validation_step(self, batch):
        self.log("plain", batch["y"].float().mean(), sync_dist=True)
        self.log("counted", batch["y"].float().mean(), batch_size=len(batch["y"]), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer():
    quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
    return Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)

fitted = trainer()
fitted.fit(Model(), HDF5DataModule("a.h5", "a.h5", batch_size=2))
report = {name: float(value) for name, value in fitted.callback_metrics.items()}
report["bare"] = trainer().validate(Model(), Loader(HDF5Dataset("a.h5"), training=False), verbose=False)[0]["plain"]
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
loader = fabric.setup_dataloaders(Loader(HDF5Dataset("a.h5"), batch_size=2))
report["rows"] = [row for batch in loader for row in batch["y"].tolist()]
with open(f"{fabric.global_rank}.json", "w") as file:
    json.dump(report, file)
fabric.barrier()
"""


@pytest.mark.slow
def test_means_are_exact_and_fabric_shards_on_two_ranks(tmp_path):
    numbered_h5(tmp_path / "a.h5", 7)
    (tmp_path / "run.py").write_text(TWO_RANKS)
    run_python("run.py", cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert sorted(first.pop("rows") + second.pop("rows")) == list(range(7))
    assert first == second == pytest.approx({"train": 3, "plain": 3, "counted": 3, "bare": 3})
