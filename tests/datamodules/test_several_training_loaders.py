"""Every way of training resumes to the batches of an unbroken run."""

import copy

import pytest
import torch
from lightning import Fabric
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import CombinedLoader
from support import numbered_h5
from support.cases import slow, sweep
from support.streams import Stream, with_noise
from support.trainers import SaveEverywhere, quiet_trainer

from batchloom import HDF5DataModule, HDF5Dataset, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*dataloader_iter", "ignore:You defined a")

HOOKS = ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"]


def listed(batch):
    if isinstance(batch, dict):
        return {key: listed(value) for key, value in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


class Model(LightningModule):
    def __init__(self, estimate_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.estimate_steps = estimate_steps
        self.trained = []
        self.validated = []

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch_idx, listed(batch)))
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(self.global_step)

    def predict_step(self, batch):
        return batch["y"]

    def configure_optimizers(self):
        if self.estimate_steps:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class TwoAtATime(Model):
    def training_step(self, dataloader_iter):
        taken = [next(dataloader_iter), next(dataloader_iter)]
        self.trained.append((self.current_epoch, [(index, listed(batch)) for batch, index, _ in taken]))
        return self.weight.sum()


@pytest.fixture
def few(tmp_path):
    return numbered_h5(tmp_path / "few.h5", 8, width=1)


@pytest.fixture
def many(tmp_path):
    return numbered_h5(tmp_path / "many.h5", 24, first=100, width=1)


def noisy_loader(path, **options):
    return Loader(HDF5Dataset(path), **{"batch_size": 4, "transform": with_noise} | options)


def with_another(path, make_other, mode="max_size_cycle", **options):
    """A DataModule that trains on its own loader and on `make_other()` at once."""

    class Data(HDF5DataModule):
        def train_dataloader(self):
            return CombinedLoader({"own": super().train_dataloader(), "other": make_other()}, mode)

    return Data(path, val=path, eval_batch_size=99, **{"batch_size": 4, "transform": with_noise} | options)


def assert_resumes_everywhere(tmp_path, make_data, kind=Model, hooks=HOOKS, **options):
    reference = kind()
    saver = SaveEverywhere(tmp_path, hooks)
    quiet_trainer(max_epochs=2, callbacks=saver, **options).fit(reference, make_data())
    for checkpoint, trained in saver.saved:
        model = kind()
        quiet_trainer(max_epochs=2, **options).fit(model, make_data(), ckpt_path=checkpoint)
        # A resumed run repeats the batches whose gradients had been accumulated, but not yet applied.
        again = trained + len(model.trained) - len(reference.trained)
        assert 0 <= again < options.get("accumulate_grad_batches", 1), checkpoint
        assert model.trained == reference.trained[trained - again :], checkpoint
        step = torch.load(checkpoint)["global_step"]
        assert [at for at in model.validated if at > step] == [at for at in reference.validated if at > step]
    return reference


@pytest.mark.parametrize(
    ("own_is_short", "mode", "options"),
    [
        pytest.param(True, "max_size_cycle", {}, id="own_cycled"),
        slow(False, "max_size_cycle", {"accumulate_grad_batches": 4}, id="added_cycled_with_accumulation"),
        slow(
            True,
            "max_size_cycle",
            {"limit_train_batches": 5, "reload_dataloaders_every_n_epochs": 1},
            id="limited_and_reloaded",
        ),
        slow(True, "max_size", {}, id="max_size"),
        slow(False, "min_size", {}, id="min_size"),
    ],
)
def test_a_loader_that_a_subclass_adds(tmp_path, few, many, own_is_short, mode, options):
    own, other = (few, many) if own_is_short else (many, few)
    assert_resumes_everywhere(tmp_path, lambda: with_another(own, lambda: noisy_loader(other), mode), **options)


def test_a_short_loader_beside_a_stream_without_a_length(tmp_path, few):
    hooks = ["on_train_batch_end", "on_train_epoch_end"]
    assert_resumes_everywhere(tmp_path, lambda: with_another(few, lambda: Loader(Stream(), batch_size=5)), hooks=hooks)


def test_a_short_loader_beside_a_longer_one_of_torchs(tmp_path, few):
    def make_data():
        return with_another(few, lambda: torch.utils.data.DataLoader([0] * 5))

    with pytest.warns(UserWarning, match="not resumable"):
        assert_resumes_everywhere(tmp_path, make_data, hooks=["on_train_batch_end"])


@pytest.mark.parametrize("case", sweep(["alone", "odd_batches", "accumulation", "cycled"], quick=["odd_batches"]))
def test_dataloader_iter(tmp_path, few, many, case):
    def make_data():
        if case == "cycled":
            return with_another(few, lambda: noisy_loader(many))
        return HDF5DataModule(many, val=few, batch_size=5 if case == "odd_batches" else 4)

    options = {"accumulate_grad_batches": 2} if case == "accumulation" else {}
    assert_resumes_everywhere(tmp_path, make_data, TwoAtATime, **options)


@pytest.mark.parametrize("estimate_steps", [False, True])
def test_bare_loaders_of_which_one_is_cycled(tmp_path, few, many, estimate_steps):
    def make_loaders():
        return {"few": noisy_loader(few), "many": noisy_loader(many)}

    reference = assert_resumes_everywhere(tmp_path, make_loaders, lambda: Model(estimate_steps), ["on_train_batch_end"])
    batches = [batch["few"] for *_, batch in reference.trained]
    cycles = [tuple(first["y"] + second["y"]) for first, second in zip(batches[::2], batches[1::2], strict=True)]
    assert len(set(cycles)) == 6
    assert all(sorted(cycle) == list(range(8)) for cycle in cycles)
    assert len({noise for batch in batches for noise in batch["noise"]}) == 48
    assert batches[:2] == [listed(batch) for batch in noisy_loader(few)]


@pytest.mark.parametrize("how", ["overfit", "set_epoch"])
@pytest.mark.parametrize("bare", [False, True])
def test_cycles_repeat_on_request(few, many, how, bare):
    short = noisy_loader(few, overfit=2 if how == "overfit" else 0)

    class SetEpoch(Callback):
        def on_train_epoch_start(self, trainer, model):
            short.set_epoch(7)

    model = Model()
    data = {"own": noisy_loader(many), "other": short} if bare else with_another(many, lambda: short)
    quiet_trainer(max_epochs=1, callbacks=[SetEpoch()] if how == "set_epoch" else []).fit(model, data)
    alone = noisy_loader(few)
    alone.set_epoch(7 if how == "set_epoch" else 0)
    assert [batch["other"] for *_, batch in model.trained] == [listed(batch) for batch in alone] * 3


@pytest.mark.parametrize("bare", [False, True])
def test_reading_the_loader_after_a_fit_does_not_move_the_checkpoint(tmp_path, many, bare):
    def make_data():
        return noisy_loader(many) if bare else HDF5DataModule(many, batch_size=4, transform=with_noise)

    reference = Model()
    quiet_trainer(max_epochs=3).fit(reference, make_data())
    for steps in (6, 8):
        data = make_data()
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(Model(), data)
        loader = data if bare else data.train_dataloader()
        list(loader)
        next(iter(loader))
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        model = Model()
        quiet_trainer(max_epochs=3).fit(model, make_data(), ckpt_path=tmp_path / "a.ckpt")
        assert model.trained == reference.trained[steps:]


def test_version_1_resumes_an_added_loader_from_lightnings_copy(tmp_path, many):
    def as_version_1(state):
        kept = {key: value for key, value in state.items() if key not in ("cycle", "files", "others")}
        return kept | {"batchloom_format": 1}

    def make_data():
        return with_another(many, lambda: noisy_loader(many, seed=1))

    reference = Model()
    saver = SaveEverywhere(tmp_path, ["on_train_batch_end"])
    quiet_trainer(max_epochs=2, callbacks=saver).fit(reference, make_data())
    path, trained = saver.saved[7]
    checkpoint = torch.load(path)
    name = type(make_data()).__qualname__
    checkpoint[name] = as_version_1(checkpoint[name])
    loop = checkpoint["loops"]["fit_loop"]["state_dict"]
    loop["combined_loader"] = list(map(as_version_1, loop["combined_loader"]))
    torch.save(checkpoint, path)
    model = Model()
    quiet_trainer(max_epochs=2).fit(model, make_data(), ckpt_path=path)
    assert model.trained == reference.trained[trained:]


@pytest.mark.parametrize("bare", [False, True])
def test_fabric_sets_up_saves_and_loads(tmp_path, few, bare):
    fabric = Fabric(accelerator="cpu")

    def make_loader():
        data = HDF5DataModule(few, batch_size=4, transform=with_noise)
        return fabric.setup_dataloaders(noisy_loader(few) if bare else data.train_dataloader())

    def endless(loader):
        while True:
            yield from map(listed, loader)

    plain = endless(noisy_loader(few))
    expected = [next(plain) for _ in range(8)]
    first = make_loader()
    for step, batch in zip(range(5), endless(first), strict=False):
        assert batch == expected[step]
        fabric.save(tmp_path / "a.ckpt", {"loader": first})
        second = make_loader()
        fabric.load(tmp_path / "a.ckpt", {"loader": second})
        resumed = endless(second)
        assert [next(resumed) for _ in range(3)] == expected[step + 1 : step + 4]
    broken_off = make_loader()
    assert [listed(next(iter(broken_off))) for _ in range(3)] == expected[:6:2]


def test_a_datamodule_and_its_copy_take_the_state_that_fabric_saved_for_a_loader(tmp_path, many):
    fabric = Fabric(accelerator="cpu")
    loader = noisy_loader(many)
    batches = iter(loader)
    next(batches)
    fabric.save(tmp_path / "a.ckpt", {"loader": loader})
    rest = [listed(batch) for batch in batches]

    data = HDF5DataModule(many, batch_size=4, transform=with_noise)
    fabric.load(tmp_path / "a.ckpt", {"loader": data})
    for module in (copy.deepcopy(data), data):
        assert [listed(batch) for batch in module.train_dataloader()] == rest
