"""Who gets batchloom's configs, whose win, and that hand-written configs need no `_convert_`."""

import copy
import dataclasses
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.hydra_config import HydraConfig
from hydra.errors import MissingConfigException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import numbered_h5, values_of

from batchloom import HDF5DataModule


def write_configs(**files):
    """Each name is a path, with `__` for `/`."""
    for name, text in files.items():
        path = Path(f"{name.replace('__', '/')}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def composed(*overrides):
    with initialize_config_dir(str(Path("conf").resolve()), version_base="1.3"):
        return compose("config", list(overrides))


def shown_config(run, *arguments):
    outcome = run("train", *arguments)
    assert outcome.status == 0, outcome.err
    return OmegaConf.create(outcome.out)


@pytest.mark.usefixtures("in_tmp_path")
def test_an_app_that_does_not_ask_sees_nothing_of_ours():
    write_configs(conf__config="model: resnet")
    assert composed("model=lstm", "+trainer=cpu") == {"model": "lstm", "trainer": "cpu"}

    write_configs(conf__config="defaults: [datamodule: hdf5]")
    with pytest.raises(MissingConfigException, match="datamodule/hdf5"):
        composed()


@pytest.mark.usefixtures("in_tmp_path")
def test_an_app_that_asks_gets_our_groups_after_its_own():
    config = "defaults: [datamodule: npz, trainer: gpu]\nhydra: {searchpath: [pkg://batchloom.conf]}"
    write_configs(conf__config=config, conf__trainer__gpu="mine: true")
    assert composed().datamodule._target_ == "batchloom.NPZDataModule"
    assert composed().trainer == {"mine": True}


@pytest.mark.parametrize(
    "line",
    [
        "--config-dir a=b trainer=gpu --cfg job",
        "trainer=gpu --cfg job -cd a=b",
        "--cfg job ~model trainer=gpu --config-dir=a=b",
        "--config-path={here}/a=b trainer=gpu --cfg job",
        "trainer=gpu hydra.searchpath=['file://{here}/a=b'] --cfg job",
        "--config-path={here}/project --config-name=plain --config-dir a=b trainer=gpu --cfg job",
        "--config-dir project --config-name searching.yaml trainer=gpu --cfg job",
    ],
)
def test_the_command_prefers_the_users_configs_wherever_they_are(run, tmp_path, line):
    plain = "defaults: [batchloom_base, _self_]\n"
    searching = plain + f"hydra: {{searchpath: ['file://{tmp_path}/a=b']}}"
    write_configs(project__plain=plain, project__searching=searching, **{"a=b__trainer__gpu": "mine: true"})
    config = shown_config(run, *line.format(here=tmp_path).split())
    assert config.trainer == {"mine": True}
    assert config.datamodule._target_ == "batchloom.HDF5DataModule"


def test_a_search_path_that_is_no_list_is_refused(run):
    assert "must be a list" in run("train", "hydra.searchpath=conf").err


def test_help_lists_our_choices_and_the_users(run):
    write_configs(conf__model__mine="a: 1")
    outcome = run("train", "--config-dir", "conf", "--help")
    assert outcome.status == 0
    assert "lstm, mine, regressor" in outcome.out
    assert "common" not in outcome.out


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
    smaller = copy.deepcopy(data)
    smaller.batch_size = 2
    assert values_of(smaller.train_dataloader()) == [[1, 3], [5]]


def test_a_datamodule_under_a_config_that_was_only_composed(monkeypatch):
    with initialize_config_module("batchloom.conf", version_base="1.3"):
        config = compose("batchloom_train", ["datamodule=hdf5", "datamodule.train=a.h5"], return_hydra_config=True)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    HydraConfig.instance().set_config(config)
    assert instantiate(config.datamodule).train == "a.h5"


def test_flags_may_stand_between_overrides(run):
    outcome = run("train", "seed=7", "--cfg", "job", "datamodule.batch_size=77", "--config-dir", ".", "~data_dir")
    assert "seed: 7" in outcome.out
    assert "batch_size: 77" in outcome.out
    assert "data_dir" not in outcome.out
