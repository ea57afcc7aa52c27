"""The package as others get it: a wheel installed outside the checkout, and a project that uses it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT
from support.cases import slow
from support.commands import logged
from support.processes import TIMEOUT_SECONDS


def run(command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def last(name, folder):
    """The last value that the only run in `folder` logged under `name`."""
    (path,) = folder.rglob("metrics.csv")
    return logged(name, path.parent)[-1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"))


def install(folder):
    """A new environment with the wheel. It borrows this one's libraries, but not its link to the checkout."""
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], ROOT)
    venv.create(folder, symlinks=True)
    (wheel,) = folder.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    run([*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel], folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    found = run([folder / "bin" / "python", "-c", "import batchloom; print(batchloom.__file__)"], folder)
    assert Path(found.strip()).is_relative_to(folder)
    return folder


def test_the_wheel_has_the_data_files_and_nothing_stray(installed):
    (site,) = installed.glob("lib/*/site-packages")
    configs = [path.relative_to(ROOT) for path in (ROOT / "batchloom").rglob("*.yaml")]
    others = ["batchloom/py.typed", "batchloom/demos/digits.h5", "batchloom/demos/digits.LICENSE"]
    assert configs
    assert [name for name in configs + others if not (site / name).is_file()] == []
    assert list(site.glob("batchloom-*.dist-info/licenses/LICENSE"))
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"batchloom"}


def test_the_wheel_is_pure_python(installed):
    (wheel,) = installed.glob("*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if name.endswith((".c", ".h", ".so", ".nbc"))] == []


def test_batchloom_train_runs_from_the_wheel(installed, tmp_path):
    run([installed / "bin" / "batchloom", "train", "trainer=cpu", "trainer.max_epochs=3"], tmp_path)
    assert last("val/accuracy", tmp_path) > 0.9


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("plain.py", id="plain"),
        slow("with_hydra.py datamodule.batch_size=128", id="hydra"),
        slow("with_cli.py fit --config cli.yaml --data.batch_size 128", id="lightning_cli"),
    ],
)
def test_the_example_project(installed, tmp_path, command):
    project = shutil.copytree(ROOT / "examples" / "digits_project", tmp_path / "project")
    assert f"`python {command}`" in (project / "README.md").read_text()
    run([installed / "bin" / "python", "make_data.py"], project)
    run([installed / "bin" / "python", *command.split()], project)
    assert last("val/accuracy", project) > 0.85


ADOPTING_APP = """
import hydra, numpy as np, torch
from hydra.utils import instantiate
from lightning.pytorch import LightningDataModule, LightningModule

class Rows(LightningDataModule):
    def train_dataloader(self):
        with np.load("rows.npz") as file:
            return torch.utils.data.DataLoader(list(zip(file["x"], file["y"])), batch_size=4)

class Net(LightningModule):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(2, width)
        self.seen = []
    def training_step(self, batch):
        x, y = batch
        self.seen += y.tolist()
        return self.layer(x).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

@hydra.main("conf", "config", version_base="1.3")
def main(config):
    np.savez("rows.npz", x=np.ones((10, 2), "f4"), y=np.arange(10))
    made = instantiate(config)
    made.trainer.fit(made.model, made.datamodule)
    print(made.experiment, made.model.layer.out_features, sorted(made.model.seen))

if __name__ == "__main__":
    main()
"""
ADOPTING_CONFIGS = {
    "config": "defaults: [datamodule: rows, model: classifier, trainer: gpu, _self_]\nexperiment: first",
    "datamodule/rows": "_target_: __main__.Rows",
    "model/classifier": "{_target_: __main__.Net, width: 1}",
    "model/transformer": "{_target_: __main__.Net, width: 3}",
    "trainer/cpu": "{_target_: lightning.pytorch.Trainer, accelerator: cpu, max_epochs: 1, barebones: true}",
}


@pytest.mark.slow
def test_a_project_with_its_own_groups_changes_only_its_datamodule_config(installed, tmp_path):
    (tmp_path / "app.py").write_text(ADOPTING_APP)
    for name, text in ADOPTING_CONFIGS.items():
        path = tmp_path / "conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    command = [installed / "bin" / "python", "app.py", "model=transformer", "trainer=cpu", "experiment=speech"]
    before = run(command, tmp_path)
    (tmp_path / "conf" / "datamodule" / "rows.yaml").write_text(
        "{_target_: batchloom.NPZDataModule, train: rows.npz, batch_size: 4, as_tuple: [x, y],"
        " transform: [{_target_: batchloom.transforms.Scale, field: x, factor: 2}]}"
    )
    assert run(command, tmp_path).splitlines()[-1] == before.splitlines()[-1] == f"speech 3 {list(range(10))}"
