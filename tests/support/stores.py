"""Checks that every store must pass."""

import os
import signal

import numpy as np
import torch

from batchloom.storage.files import File
from batchloom.storage.listing import list_files
from batchloom.storage.locations import is_folder, join
from batchloom.storage.store import Store
from support import ROOT, write_h5
from support.commands import TWO_RANKS, last_checkpoint
from support.processes import run_python
from support.storage import SECRET

NAMES = ["a/0", "a/deep/1", "a/deep/er/2", "b/with space+plus&%41", "b/é", "empty", "top"]

KILLER = """
import os, signal
from lightning.pytorch import Callback

class Killer(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 13 and trainer.is_global_zero:
            os.killpg(0, signal.SIGKILL)  # the run has a process group of its own
"""


def files_with_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def write_objects(folder):
    contents = {name: b"" if name == "empty" else name.encode() * 5 for name in NAMES}
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return contents


def assert_lists_and_reads(root, contents):
    listing = list_files(root, recursive=True)
    sizes = dict(zip(listing.names, listing.sizes.tolist(), strict=True))
    assert sizes == {name: len(data) for name, data in contents.items()}
    assert sorted(listing.folders) == ["a", "a/deep", "a/deep/er", "b"]
    one_level = list_files(join(root, "a"))
    assert (one_level.names, one_level.folders) == (["0"], ["deep"])
    assert [is_folder(join(root, name)) for name in ("a/deep", "top", "empty")] == [True, False, False]

    store = Store()
    for last in (None, 4, 1000):
        *found, absent = store.read_objects([join(root, name) for name in [*contents, "a/absent"]], last)
        assert [one.data.tobytes() for one in found] == [data[-(last or 1000) :] for data in contents.values()]
        assert absent is None

    files = [listing.file(number) for number in np.flatnonzero(listing.sizes)]
    assert files == [File.at(listing.path(number)) for number in np.flatnonzero(listing.sizes)]
    numbers = np.arange(len(files))[::-1]
    buffer, starts = store.read_ranges(files, numbers, numbers, np.full(len(files), 6))
    kept = [contents[name] for name in listing.names if contents[name]]
    assert [buffer[start:][:6].tobytes() for start in starts] == [kept[number][number:][:6] for number in numbers]


def assert_killed_run_resumes(upload, login, served, tmp_path, monkeypatch):
    """Two ranks reach the weights of a local run. `upload` gives the URL of the files in `served`."""
    rng = np.random.default_rng(0)
    for number in range(2):
        x = rng.integers(0, 255, (200, 8, 8), "u1")
        write_h5(served / f"{number}.h5", {"compression": "gzip"}, x=x, y=rng.integers(0, 4, 200))
    (tmp_path / "killer.py").write_text(KILLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    common = [*TWO_RANKS, "trainer.max_epochs=2", "datamodule=hdf5"]
    common += ["datamodule.batch_size=20", "datamodule.val=0.1", "callbacks.checkpoint.every_n_steps=4"]

    def train(folder, *overrides, status=0):
        arguments = [*common, f"hydra.run.dir={folder}", *overrides]
        done = run_python(ROOT / "train.py", *arguments, cwd=tmp_path, status=status)
        assert SECRET not in done.stdout + done.stderr
        return last_checkpoint(tmp_path / folder)

    remote = [f"datamodule.train={upload()}", f"datamodule.storage_options={login}"]
    remote += ["datamodule.cache_dir=cache", "ckpt_path=last"]
    killed = train("remote", *remote, "+callbacks.killer._target_=killer.Killer", status=-signal.SIGKILL)
    assert killed["global_step"] == 12
    resumed = train("remote", *remote)
    unbroken = train("local", f"datamodule.train={served}")
    assert resumed["global_step"] == unbroken["global_step"] == 18
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)
    assert list((tmp_path / "cache").rglob("*.pages"))
    assert (tmp_path / "remote/.hydra/overrides.yaml").exists()
    assert not files_with_the_secret(tmp_path)
