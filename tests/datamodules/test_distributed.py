"""Real processes on gloo. Two ranks stop in mid-epoch, and the run goes on with other ranks."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support import ROOT, numbered_h5
from support.distributed_run import run

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is poor", "ignore:.*LeafSpec")

SCRIPT = ROOT / "tests" / "support" / "distributed_run.py"
ROWS, SETTINGS = 97, ["global:device", "blocks:global"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(*commands):
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([sys.executable, *map(str, command)], **options) for command in commands]
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.terminate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    numbered_h5(folder / "train.h5", ROWS, chunk=2)
    numbered_h5(folder / "val.h5", 1001, chunk=16)

    def jobs(*names):
        return [f"{name}:{setting}" for name in names for setting in SETTINGS]

    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    failures = [f"{name}:global:device" for name in ("differing", "missing", "self_sharding")]
    two = [SCRIPT, folder, "ddp", 1, 2, *jobs("whole", "stop", "resume2"), *failures]
    launch(*([*torchrun, f"--node-rank={node}", *two] for node in range(2)))
    launch([SCRIPT, folder, "ddp", 3, 1, *jobs("resume3"), "predict:global:device"])
    launch([SCRIPT, folder, "ddp_spawn", 2, 1, "resume_spawned:blocks:global"])
    for job in jobs("resume1"):
        run(folder, job)
    return folder


def reports(folder, job):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{job}.*.json"))]


def steps_of(ranks, epoch):
    """The rows of each step, over all ranks."""
    each = [[rows for at, _, rows, _ in rank["trained"] if at == epoch] for rank in ranks]
    return [sorted(row for rows in step for row in rows) for step in zip(*each, strict=True)]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_row_is_trained_on_once_apart_from_padding(folder, setting, world_size):
    before, after = reports(folder, f"stop:{setting}"), reports(folder, f"resume{world_size}:{setting}")
    assert (len(before), len(after)) == (2, world_size)
    for *steps, last in (steps_of(before, 0) + steps_of(after, 0), steps_of(after, 1)):
        assert sorted([row for step in steps for row in step] + list(set(last))) == list(range(ROWS))
        assert len(last) == max(len(set(last)), world_size)
    assert len({step for step, *_ in after[0]["validated"]}) == 2


def test_a_global_batch_size_gives_the_same_steps_on_any_ranks(folder):
    whole = steps_of(reports(folder, "whole:blocks:global"), 0)
    for job in ("resume1", "resume3"):
        assert list(map(set, steps_of(reports(folder, f"{job}:blocks:global"), 0))) == list(map(set, whole[3:]))


@pytest.mark.parametrize("job", [*(f"resume2:{setting}" for setting in SETTINGS), "resume_spawned:blocks:global"])
def test_the_same_ranks_end_with_the_same_weights(folder, job):
    whole = reports(folder, f"whole:{job.partition(':')[2]}")
    for expected, rank in zip(whole, reports(folder, job), strict=True):
        assert (rank["trained"], rank["weight"]) == (expected["trained"][3:], expected["weight"])


def test_accuracy_is_the_same_number_on_any_ranks(folder):
    accuracies = {rank["accuracy"] for size in (1, 2, 3) for rank in reports(folder, f"resume{size}:global:device")}
    assert accuracies == {334 / 1001}


def test_prediction_gives_each_row_once_in_order(folder):
    assert [row for rank in reports(folder, "predict:global:device") for row in rank["predicted"]] == [*range(1001)]


@pytest.mark.parametrize(
    ("job", "message"),
    [("differing", "ranks see different data"), ("missing", "absent.h5"), ("self_sharding", "own sharding")],
)
def test_all_ranks_fail_together(folder, job, message):
    assert [message in error for error in reports(folder, f"{job}:global:device")] == [True, True]
