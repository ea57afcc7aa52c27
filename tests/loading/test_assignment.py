"""What is assigned, or changed in place, takes effect at the next pass, and nothing of the old data survives."""

import copy
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from support import joined, numbered_h5, values_of, write_h5
from support.cases import seeds
from support.streams import Stream, through_disk
from support.trainers import Recorder, quiet_trainer

from batchloom import DataError, DataModule, HDF5DataModule, HDF5Dataset, LanguageModelDataModule, Loader
from batchloom.transforms import Normalize, RandomFlip, Scale

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


@pytest.fixture
def paths(tmp_path):
    return [numbered_h5(tmp_path / f"{at}.h5", rows, 100 * at, chunk=4) for at, rows in enumerate([20, 20, 31])]


def contents(loader):
    return [{key: value.tolist() for key, value in batch.items()} for batch in loader]


class Subject:
    """A DataModule or a Loader under random changes, beside its settings as plain values."""

    def __init__(self, paths, bare, rng):
        self.paths = paths
        self.bare = bare
        self.rng = rng
        self.mask = np.arange(20) % 5 > 0
        self.sources = [paths[0]]
        self.factor = 2.0
        self.flips = False
        self.options = {"batch_size": 6, "seed": 0} if bare else {"batch_size": 6, "seed": 0, "val": 0.2}
        self.used = self.fresh()
        self.held = self.used if bare else self.used.train_dataloader()
        self.epoch = 0

    def source(self):
        return [{"path": self.paths[1], "rows": self.mask.copy()}, *self.sources]

    def transform(self):
        return [Scale("x", self.factor), Normalize("x"), *([RandomFlip("x")] if self.flips else [])]

    def fresh(self):
        if self.bare:
            return Loader(HDF5Dataset(self.source()), transform=self.transform(), **self.options)
        return HDF5DataModule(self.source(), transform=self.transform(), **self.options)

    def training_loader(self, owner):
        return owner if self.bare else owner.train_dataloader()

    def assign_option(self):
        choices = {"batch_size": [3, np.int64(7)], "seed": [0, 1], "shuffle": [True, False], "drop_last": [True, False]}
        if not self.bare:
            choices |= {"val": [0.2, 0.3, self.paths[2]], "split_seed": [0, np.int64(1)], "fields": [["x"], None]}
        name = self.rng.choice(list(choices))
        self.options[name] = self.rng.choice(choices[name])
        setattr(self.used, name, self.options[name])

    def assign_source(self):
        self.sources = [self.rng.choice([self.paths[0], self.paths[2]])]
        if self.bare:
            self.used.dataset = HDF5Dataset(self.source())
        else:
            self.used.train = self.source()

    def change_source_in_place(self):
        if not self.bare:
            row = self.rng.randrange(1, 20)
            self.mask[row] = not self.mask[row]
            self.used.train[0]["rows"][row] = self.mask[row]

    def change_transform_in_place(self):
        self.factor = self.rng.choice([-3.0, 2.0])
        self.used.transform[0].factor = self.factor
        self.flips = self.rng.random() < 0.5
        self.used.transform[2:] = self.transform()[2:]

    def tear_down(self):
        if self.bare:
            self.used.close()
        else:
            self.used.teardown("fit")
            self.used.setup("fit")

    def expected(self):
        loader = self.training_loader(self.fresh())
        loader.set_epoch(self.epoch)
        self.epoch += 1
        return contents(loader)

    def iterate(self):
        loader = self.rng.choice([self.held, self.training_loader(self.used)])
        assert contents(loader) == self.expected()
        if not self.bare:
            assert contents(self.used.val_dataloader()) == contents(self.fresh().val_dataloader())

    def save_and_load(self):
        next(iter(self.held))
        state = through_disk(self.used.state_dict())
        other = self.fresh()
        other.load_state_dict(state)
        self.used.load_state_dict(state)
        rest = self.expected()[1:]
        assert contents(self.training_loader(other)) == rest
        assert contents(self.training_loader(copy.deepcopy(self.used))) == rest
        assert contents(self.held) == rest


@pytest.mark.parametrize("bare", [False, True], ids=["datamodule", "loader"])
@pytest.mark.parametrize("seed", seeds(5, quick=2))
def test_any_history_equals_a_fresh_object(paths, bare, seed):
    rng = random.Random(seed)
    subject = Subject(paths, bare, rng)
    changes = [subject.assign_option, subject.assign_source, subject.change_source_in_place]
    actions = [*changes, subject.change_transform_in_place, subject.tear_down, subject.iterate, subject.save_and_load]
    for action in rng.choices(actions, k=30):
        action()
    subject.iterate()


def test_an_evaluating_loader_follows_the_training_loaders_new_data(paths):
    step = Normalize("y")
    training = Loader(HDF5Dataset(paths[0]), transform=step)
    evaluating = Loader(HDF5Dataset(paths[1]), transform=step, training=False)
    training.dataset = HDF5Dataset(paths[1])
    list(training)
    assert abs(joined(evaluating, "y").mean()) < 1e-5


def test_a_users_transform_is_measured_again_only_when_it_changes(paths):
    class Shift:
        def __init__(self):
            self.by = 0
            self.calls = 0

        def __call__(self, batch):
            self.calls += 1
            return batch | {"y": batch["y"] + self.by}

    shift = Shift()
    loader = Loader(HDF5Dataset(paths[0]), transform=[shift, Normalize("y")])
    list(loader)
    list(loader)
    assert shift.calls == 3
    shift.by = 1000
    assert abs(joined(loader, "y").mean()) < 1e-4


def test_a_list_of_samples_may_grow():
    samples = list(range(5))
    loaders = [Loader(samples, shuffle=False), DataModule(samples, shuffle=False).train_dataloader()]
    samples.append(5)
    assert [torch.cat(list(loader)).tolist() for loader in loaders] == [list(range(6))] * 2


def test_an_assigned_list_stays_the_users_own(paths):
    sources = [paths[0]]
    data = HDF5DataModule(shuffle=False)
    data.train = sources
    loader = data.train_dataloader()
    sources.append(paths[1])
    assert joined(loader, "y").tolist() == [*range(20), *range(100, 120)]


def test_bad_values_are_refused_by_name(paths):
    data = HDF5DataModule(paths[0], val=0.2, transform=RandomFlip("x"))
    loader = data.train_dataloader()
    for owner, name, bad in [(data, "batch_size", 0), (data, "split_by", "rows"), (data.transform, "p", 3)]:
        good = getattr(owner, name)
        setattr(owner, name, bad)
        with pytest.raises(ValueError, match=f"{name}="):
            list(loader)
        setattr(owner, name, good)


def test_loaded_state_is_not_applied_to_data_assigned_afterwards(paths):
    first = Loader(HDF5Dataset(paths[0]), batch_size=4)
    next(iter(first))
    second = Loader(HDF5Dataset(paths[0]), batch_size=4)
    second.load_state_dict(first.state_dict())
    second.dataset = HDF5Dataset(paths[2])
    with pytest.raises(ValueError, match="from 20 samples to 31"):
        list(second)


def test_a_fit_follows_what_leaves_its_lengths_alone(paths):
    class Switching(Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.datamodule.train = paths[1]

    model = Recorder()
    quiet_trainer(max_epochs=2, callbacks=Switching()).fit(model, HDF5DataModule(paths[0], val=0.2, batch_size=4))
    assert sorted(model.rows(1) + model.validated[-1][2]) == list(range(100, 120))


def test_changed_files_are_read_anew_by_a_fit_and_refused_as_a_held_out_fraction(paths):
    data = HDF5DataModule(paths[0], test=0.2, predict=paths[1], transform=Normalize("y"))
    data.setup()
    data.teardown("fit")
    numbered_h5(paths[0], 50, first=1000)
    numbered_h5(paths[1], 3)
    for evaluate in (lambda: data.setup("test"), data.test_dataloader):
        with pytest.raises(DataError, match=r"0\.h5 has changed since `test` was held out"):
            evaluate()
    data.setup("predict")
    np.testing.assert_allclose(joined(data.predict_dataloader(), "y"), np.arange(3) / 5.8 - 9.5 / 5.8, atol=0.3)
    data.setup("fit")
    trained = joined(data.train_dataloader(), "y")
    assert (len(trained), len(joined(data.test_dataloader(), "y"))) == (40, 10)
    assert abs(trained.mean()) < 1e-4


def test_a_new_fit_sees_new_token_files(tmp_path):
    write_h5(tmp_path / "a.h5", tokens=np.arange(9))
    data = LanguageModelDataModule(tmp_path, seq_len=4)
    data.setup("fit")
    assert data.vocab_size == 9
    data.teardown("fit")
    write_h5(tmp_path / "b.h5", tokens=np.arange(50, 59))
    data.setup("fit")
    assert (data.vocab_size, len(joined(data.train_dataloader(), "inputs"))) == (59, 4)


def test_a_stream_is_evaluated_from_its_start_after_any_teardown():
    data = DataModule(Stream(), Stream(), batch_size=5)
    for stage in ("validate", "fit", "validate"):
        data.setup(stage)
        assert values_of(data.val_dataloader())[0] == [0, 1, 2, 3, 4]
        next(iter(data.val_dataloader()))
        data.teardown(stage)


def test_the_same_names_in_another_order_are_refused(tmp_path):
    def loader(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
        return Loader(HDF5Dataset([numbered_h5(tmp_path / name, 10) for name in names]))

    state = loader("a/p.h5", "a/q.h5").state_dict()
    loader("b/p.h5", "b/q.h5").load_state_dict(state)
    loader("a/s.h5", "a/r.h5").load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        loader("b/q.h5", "b/p.h5").load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        loader("b/x.h5", "a/x.h5").load_state_dict(loader("a/x.h5", "b/x.h5").state_dict())
