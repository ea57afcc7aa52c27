"""Installing batchloom does no harm to other Hydra apps, and hand-written configs need no `_convert_`."""

import dataclasses
import shutil

import pytest
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import ROOT, numbered_h5, values_of

from batchloom import HDF5DataModule
from batchloom.cli.main import main


@pytest.fixture
def composed(tmp_path):
    def composed(config, *overrides, **files):
        """Composes an app's config. `files` are its other configs, with `__` for `/` in their names."""
        for name, text in {"config": config, **files}.items():
            path = tmp_path / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        with initialize_config_dir(str(tmp_path), version_base="1.3"):
            return OmegaConf.to_container(compose("config", list(overrides)))

    return composed


@pytest.mark.parametrize(
    "overrides",
    ["model=vgg experiment=7", "model=transformer", "~model", "++model=lstm", "+trainer=mine", "model=[a,b]"],
)
def test_plain_keys_compose_as_without_the_plugin(composed, monkeypatch, overrides):
    config = "model: resnet\nexperiment: first\n"
    with_plugin = composed(config, *overrides.split())
    monkeypatch.setenv("BATCHLOOM_HYDRA_PLUGIN", "0")
    assert with_plugin == composed(config, *overrides.split())
    assert composed(config, "+trainer=cpu")["trainer"] == "cpu"


def test_plain_keys_beside_our_groups(composed):
    config = composed("defaults: [datamodule: hdf5, _self_]\nmodel: a\n", "model=b", "datamodule=npz", "+trainer=cpu")
    assert config["model"] == "b"
    assert config["datamodule"]["_target_"] == "batchloom.NPZDataModule"
    assert config["trainer"]["accelerator"] == "cpu"


def test_a_group_may_come_in_through_another_config(composed):
    setup = "# @package _global_\ndefaults: [/trainer: default]\n"
    assert composed("a: 1", "trainer=gpu", "+setup=one", setup__one=setup)["trainer"]["accelerator"] == "gpu"
    assert composed("defaults: [trainer: null]", "trainer=gpu")["trainer"]["accelerator"] == "gpu"
    assert composed("defaults: [trainer: absent]", "trainer=gpu")["trainer"]["accelerator"] == "gpu"
    assert composed("defaults: [trainer: cpu]", "~trainer") == {}
    with pytest.raises(MissingConfigException, match="Available options in 'trainer'"):
        composed("defaults: [trainer: cpu]", "trainer=tpu")


def test_the_apps_configs_win_from_anywhere(composed, tmp_path, monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store(group="model", name="lstm", node={"mine": 1})
    config = f"defaults: [model: lstm, trainer: gpu, datamodule: hdf5, _self_]\nhydra: {{searchpath: ['file://{tmp_path}/extra']}}"
    found = composed(config, extra__trainer__gpu="mine: 2", datamodule__hdf5="mine: 3")
    assert found == {"model": {"mine": 1}, "trainer": {"mine": 2}, "datamodule": {"mine": 3}}
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert GlobalHydra.instance().config_loader().get_group_options("model") == ["lstm"]


def test_the_train_command_prefers_the_users_configs(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("BATCHLOOM_HYDRA_PLUGIN", "0")
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer" / "gpu.yaml").write_text("mine: true\n")
    assert main(["train", "--config-dir", str(tmp_path), "trainer=gpu", "--cfg", "job"]) == 0
    assert OmegaConf.create(capsys.readouterr().out).trainer == {"mine": True}


def test_a_new_group_reaches_only_apps_that_ask(composed, tmp_path, monkeypatch):
    ours = shutil.copytree(ROOT / "batchloom" / "conf", tmp_path / "ours")
    (ours / "later").mkdir()
    (ours / "later" / "one.yaml").write_text("new: true\n")
    path = f"hydra.searchpath=['batchloom://{ours}']"
    monkeypatch.setenv("BATCHLOOM_HYDRA_PLUGIN", "0")
    assert composed("a: 1", path, "+later=one")["later"] == "one"
    assert composed("defaults: [batchloom_base]", path, "+later=one")["later"] == {"new": True}


@dataclasses.dataclass
class Shift:
    by: int

    def __call__(self, batch):
        return batch | {"y": batch["y"] + self.by}


def test_a_whole_config_is_instantiated_without_convert(tmp_path):
    transforms = [{"_target_": "batchloom.transforms.Scale", "field": "y", "factor": 2}, {"_target_": Shift, "by": 1}]
    path = numbered_h5(tmp_path / "a.h5", 3)
    node = {"_target_": "batchloom.HDF5DataModule", "train": [path], "shuffle": False, "transform": transforms}
    data = instantiate({"data": node}).data
    assert isinstance(data, HDF5DataModule)
    assert values_of(data.train_dataloader()) == [[1, 3, 5]]
    assert values_of(dataclasses.replace(data, batch_size=2).train_dataloader()) == [[1, 3], [5]]


def test_a_datamodule_under_a_config_that_was_only_composed(monkeypatch):
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        config = compose("batchloom_train", ["datamodule=hdf5", "datamodule.train=a.h5"], return_hydra_config=True)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    HydraConfig.instance().set_config(config)
    assert instantiate(config.datamodule).train == "a.h5"
