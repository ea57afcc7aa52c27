"""Users' own DALI pipelines, with the real library."""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support.processes import run_python
from support.trainers import quiet_trainer

pytest.importorskip("nvidia.dali")

from nvidia.dali import fn, pipeline_def, types

from batchloom import DALIDataModule, DALILoader, DataError


def write_files(folder, count):
    for number in range(count):
        np.save(folder / f"{number:02}.npy", np.full(3, number, "u2"))
    return str(folder)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path, 10)


@pipeline_def(batch_size=4, num_threads=1, device_id=None)
def numbers(folder, shard_id=0, num_shards=1, reading=(), gpu=False):
    data = fn.readers.numpy(file_root=folder, shard_id=shard_id, num_shards=num_shards, **dict(reading))
    return data.gpu() if gpu else data, fn.cast(data[0], dtype=types.INT64)


def labels(loader):
    return [batch["label"].tolist() for batch in loader]


@pytest.mark.parametrize("reading", [{}, {"pad_last_batch": True}], ids=["plain", "padded"])
@pytest.mark.parametrize("shuffle", [None, "random_shuffle", "shuffle_after_epoch"])
def test_each_epoch_has_every_sample_once(folder, reading, shuffle):
    loader = DALILoader(numbers(folder, reading=reading | ({shuffle: True} if shuffle else {})))
    for _ in range(4):
        epoch = labels(loader)
        assert len(loader) == 3
        assert list(map(len, epoch)) == [4, 4, 2]
        assert sorted(np.concatenate(epoch)) == list(range(10))


@pytest.mark.parametrize(("size", "expected"), [(10, [[4, 4], [2]]), (14, [[4, 4], [4, 2]]), (8, [[4, 4]])])
def test_several_pipelines_give_a_list(folder, size, expected):
    loader = DALILoader([numbers(folder), numbers(folder)], ["x", "y"], size=size)
    for _ in range(2):
        assert len(loader) == len(expected)
        assert [[len(part["x"]) for part in step] for step in loader] == expected


@pytest.mark.parametrize("padded", [False, True])
def test_carry_over(folder, padded):
    loader = DALILoader(numbers(folder, reading={"pad_last_batch": padded}), size=10, carry_over=True)
    seen = []
    for steps in (3, 2, 3, 2):
        assert len(loader) == steps
        epoch = labels(loader)
        assert list(map(len, epoch)) == [4] * steps
        seen += epoch
    assert np.concatenate(seen).tolist() == list(range(10)) * 4


def test_drop_last_stays_in_step_with_the_reader(folder):
    loader = DALILoader(numbers(folder), size=10, drop_last=True)
    assert len(loader) == 2
    assert labels(loader) == labels(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("batch_size", [1, 3, 4])
@pytest.mark.parametrize("stick", [False, True])
def test_padding_of_uneven_shards_is_left_out(folder, stick, batch_size):
    reading = {"pad_last_batch": True, "stick_to_shard": stick}
    loader = DALILoader(numbers(folder, 1, 3, reading, batch_size=batch_size), size=20)
    expected = [3, 4, 5] * 7 if stick else [*range(3, 10), *range(10), 0, 1, 2]
    assert np.concatenate(labels(loader)).tolist() == expected[:20]


def test_a_pass_that_was_broken_off_repeats_nothing(folder):
    loader = DALILoader(numbers(folder, reading={"pad_last_batch": True}))
    next(iter(loader))
    assert labels(loader) == [[4, 5, 6, 7], [8, 9, 0, 1], [2, 3]]


@pytest.mark.parametrize(
    "gpu",
    [
        False,
        pytest.param(True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("dynamic", [True, False], ids=["dynamic_executor", "executor_that_reuses_buffers"])
def test_kept_batches_are_unchanged(folder, dynamic, gpu):
    kept = list(DALILoader(numbers(folder, gpu=gpu, exec_dynamic=dynamic, device_id=0 if gpu else None), size=60))
    assert (kept[0]["data"].dtype, kept[0]["data"].is_cuda, kept[0]["label"].is_cuda) == (torch.uint16, gpu, False)
    assert [row for batch in kept for row in batch["data"].tolist()] == [[number % 10] * 3 for number in range(60)]


def external(batches, **options):
    @pipeline_def(batch_size=4, num_threads=1, device_id=None)
    def pipeline():
        return fn.external_source(batches, **options)

    return pipeline()


def test_external_sources_that_end_or_change_shape():
    ending = DALILoader(external([np.arange(4), np.arange(4, 6)], cycle="raise"), ["label"], size=6)
    assert labels(ending) == labels(ending) == [[0, 1, 2, 3], [4, 5]]
    growing = DALILoader(external([np.ones((4, 2)), np.ones((4, 3))], cycle=True), ["x"], size=8)
    assert [batch["x"].shape for batch in growing] == [(4, 2), (4, 3)]
    with pytest.raises(DataError, match="has ended"):
        list(DALILoader(external(iter([np.arange(4)])), ["x"], size=8))
    with pytest.raises(DataError, match=r"'x' have the shapes \(1,\), \(2,\)"):
        list(DALILoader(external([[np.ones(1), np.ones(2)]], cycle=True), ["x"], size=8))
    with pytest.raises(ValueError, match="Set `size`"):
        DALILoader(external([np.arange(4)]), ["x"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"output_map": ["x", "x"]}, "output_map repeats 'x'", id="repeated_name"),
        pytest.param({"output_map": "xy"}, "output_map='xy' is not valid", id="names_as_one_string"),
        pytest.param({"output_map": ["x"]}, "has 2 outputs", id="too_few_names"),
        pytest.param({"size": -1}, "size=-1", id="negative_size"),
        pytest.param({"size": 3, "drop_last": True}, "less than one step", id="no_whole_step"),
        pytest.param({"drop_last": True, "carry_over": True}, "Keep one", id="two_ways_to_end"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        list(DALILoader(numbers(folder), **options))


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = {}

    def note(self, stage, batch):
        self.seen.setdefault(f"{stage} {self.current_epoch}", []).extend(batch["label"].tolist())

    def training_step(self, batch):
        self.note("train", batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.note("sanity" if self.trainer.sanity_checking else "val", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("carry_over", "counts"), [(False, [10, 10, 10]), (True, [12, 8, 12])])
def test_trainer_validates_on_everything_after_every_epoch(folder, carry_over, counts):
    model = Recorder()
    factory = partial(numbers, folder)
    data = DALIDataModule(factory, factory, batch_size=4, carry_over=carry_over)
    quiet_trainer(max_epochs=3).fit(model, data)
    trained = [model.seen[f"train {epoch}"] for epoch in range(3)]
    assert list(map(len, trained)) == counts
    assert np.concatenate(trained)[:30].tolist() == list(range(10)) * 3
    assert [model.seen[f"val {epoch}"] for epoch in range(3)] == [list(range(10))] * 3


def test_the_datamodule_pickles_while_in_use(folder):
    data = DALIDataModule(partial(numbers, folder), batch_size=5)
    assert labels(data.train_dataloader()) == labels(pickle.loads(pickle.dumps(data)).train_dataloader())


def unsharded(folder, **options):
    return numbers(folder, batch_size=options["batch_size"])


@pytest.mark.slow
def test_two_ranks_each_get_a_pipeline(tmp_path):
    folder = write_files(tmp_path, 9)
    run_python(__file__, folder, cwd=folder)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert (first["train 0"], second["train 0"]) == ([0, 1, 2, 3, 4], [4, 5, 6, 7, 8])
    assert first["val 0"] + second["val 0"] == first["val 1"] + second["val 1"] == list(range(9))
    assert "Pass `shard_id` and `num_shards` on" in first["refusal"]
    assert "on rank 1 of 2" in second["refusal"]


class RankRecorder(Recorder):
    def on_train_end(self):
        wrong = DALIDataModule(partial(unsharded, sys.argv[1]))
        with pytest.raises(ValueError) as refusal:
            wrong.train_dataloader()
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(self.seen | {"refusal": str(refusal.value)}))


if __name__ == "__main__":
    factory = partial(numbers, sys.argv[1])
    trainer = quiet_trainer(max_epochs=2, devices=2, strategy="ddp_fork")
    trainer.fit(RankRecorder(), DALIDataModule(factory, factory, batch_size=2))
