"""The shipped YAML against the constructors, and as another app composes it."""

import inspect

import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException
from hydra.utils import get_object, instantiate
from omegaconf import OmegaConf
from support import ROOT, numbered_h5
from support.processes import run_python

from batchloom import DataModule

CONF = ROOT / "batchloom" / "conf"
SPLITS = {"train", "val", "test", "predict"}


def names(group, folder=CONF):
    return sorted(path.stem for path in (folder / group).glob("*.yaml"))


def composed(*overrides, folder=CONF, name="batchloom_train"):
    with initialize_config_dir(str(folder), version_base="1.3"):
        return compose(name, list(overrides))


def arguments_of(node):
    return {key: value for key, value in OmegaConf.to_container(node).items() if not key.startswith("_")}


def as_yaml(value):
    if isinstance(value, tuple | list):
        return [as_yaml(item) for item in value]
    if value is inspect.Parameter.empty:
        return "???"
    return value


def defaults_of(target):
    """The default of each argument of a class, as a config would spell it."""
    defaults = {}
    fields = getattr(target, "__dataclass_fields__", {})
    for name, parameter in inspect.signature(target).parameters.items():
        if name in fields and callable(fields[name].default_factory):
            defaults[name] = as_yaml(fields[name].default_factory())
        elif parameter.kind is not parameter.VAR_KEYWORD:
            defaults[name] = as_yaml(parameter.default)
    return defaults


def own_class_configs():
    """Those that name a DataModule themselves. The others, like `digits`, fill one of these in."""
    return [name for name in names("datamodule") if "_target_" in OmegaConf.load(CONF / "datamodule" / f"{name}.yaml")]


def test_common_holds_the_shared_defaults():
    expected = {name: value for name, value in defaults_of(DataModule).items() if name not in SPLITS}
    assert arguments_of(OmegaConf.load(CONF / "datamodule" / "common.yaml")) == expected


@pytest.mark.parametrize("name", own_class_configs())
def test_a_class_config_holds_every_argument_at_its_default(name):
    config = composed(f"datamodule={name}").datamodule
    expected = defaults_of(get_object(config._target_))
    assert config._convert_ == "all"
    assert arguments_of(config) == expected


@pytest.mark.parametrize(
    "choice",
    [f"datamodule={name}" for name in names("datamodule") if name != "common"]
    + [f"trainer={name}" for name in names("trainer")]
    + [f"experiment={name}" for name in names("experiment") + names("experiment", ROOT / "conf")],
)
def test_configs_name_only_real_arguments(choice):
    config = composed(choice, folder=ROOT / "conf", name="config")
    for node in (config.datamodule, config.trainer, config.prepare, *config.callbacks.values()):
        if node is not None:
            inspect.signature(get_object(node._target_)).bind_partial(**arguments_of(node))


def test_train_py_and_the_command_have_the_same_config():
    assert OmegaConf.to_container(composed(folder=ROOT / "conf", name="config")) == OmegaConf.to_container(composed())


@pytest.fixture
def app(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "defaults:\n  - datamodule: hdf5\nhydra: {searchpath: [pkg://batchloom.conf]}\n"
    )
    return tmp_path


def test_any_app_can_instantiate_a_datamodule(app):
    path = numbered_h5(app / "a.h5", 10)
    overrides = [f"datamodule.train={path}", "datamodule.batch_size=4", "datamodule.fields={label:y}"]
    data = instantiate(composed(*overrides, "datamodule.shuffle=false", folder=app, name="config").datamodule)
    assert [batch["label"].tolist() for batch in data.train_dataloader()] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_misspelt_option_is_an_error(app):
    with pytest.raises(ConfigCompositionException, match="batchsize"):
        composed("datamodule.batchsize=4", folder=app, name="config")


def test_composing_imports_neither_torch_nor_dali(app):
    script = f"""
import sys, hydra
with hydra.initialize_config_dir({str(app)!r}, version_base="1.3"):
    print(hydra.compose("config").datamodule.batch_size, {{"torch", "lightning", "nvidia"}} & set(sys.modules))
"""
    assert run_python("-c", script, cwd=app).stdout == "32 set()\n"
