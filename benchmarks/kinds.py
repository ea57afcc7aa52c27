"""Each kind of data with the transforms that its users would add, at a small and a large batch.

    python -m benchmarks.kinds [KIND ...]

It times later epochs of a loader by itself, and then under a Trainer whose step does nothing.
It needs the `test` extra.
"""

import itertools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from batchloom import ClickHistoryDataModule, HDF5DataModule, LanguageModelDataModule, SpeechDataModule
from batchloom import transforms as t
from batchloom.demos import clicks
from batchloom.sizes import MIB
from benchmarks import conventions, speech
from benchmarks.measuring import print_header, print_row
from benchmarks.presets import preset_arguments
from tests.support import science_files

SECONDS = 0.5  # of each measurement
RGB = {"mean": [124, 116, 104], "std": [58, 57, 57]}

Maker = Callable[..., Any]  # of a DataModule, from its options


class Kind(NamedTuple):
    """`prepare` writes files into a folder. The transforms are added to any that the preset has."""

    prepare: Callable[[Path], Maker]
    batch_sizes: tuple[int, int]
    transforms: Callable[[], list[Any]] = list


def noise(*shape: int, dtype: str = "f4") -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(dtype)


def write(path: Path, **arrays: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def preset(name: str, write_files: Callable[[Path], Any]) -> Callable[[Path], Maker]:
    def prepare(folder: Path) -> Maker:
        write_files(folder)
        return partial(HDF5DataModule, **preset_arguments(name, folder) | {"test": None})

    return prepare


def scientific(name: str, write_files: Callable[..., Any], **options: Any) -> Callable[[Path], Maker]:
    return preset(name, partial(write_files, size=1, **options))


def plain(fields: Any = None, **arrays: Callable[[], np.ndarray]) -> Callable[[Path], Maker]:
    def prepare(folder: Path) -> Maker:
        path = write(folder / "data.h5", **{key: make() for key, make in arrays.items()})
        return partial(HDF5DataModule, path, fields=fields)

    return prepare


def write_robomimic(folder: Path) -> None:
    widths = {"obs/robot0_eef_pos": 3, "obs/robot0_eef_quat": 4, "obs/robot0_gripper_qpos": 2, "obs/object": 10}
    demos = [f"demo_{number}" for number in range(200)]
    arrays = {
        f"data/{demo}/{name}": noise(150, width, dtype="f8")
        for demo, (name, width) in itertools.product(demos, (widths | {"actions": 7}).items())
    }
    write(folder / "robomimic/lift/ph/low_dim_v141.hdf5", **arrays, **{"mask/train": np.array(demos, "S")})


def write_the_well(folder: Path) -> None:
    shape = (4, 40, 128, 384)
    fields = {"t0_fields/density": shape, "t0_fields/pressure": shape, "t1_fields/velocity": (*shape, 2)}
    write(folder / "turbulent_radiative_layer_2D/data/train/a.hdf5", **{key: noise(*fields[key]) for key in fields})


def write_fastmri(folder: Path) -> None:
    for width in (368, 372):
        arrays = {"kspace": noise(36, 640, width, dtype="c8"), "reconstruction_esc": noise(36, 320, 320)}
        with h5py.File(write(folder / f"fastmri/singlecoil_train/file{width}.h5", **arrays), "a") as file:
            file.attrs.update(max=1.0, acquisition="CORPD_FBK")


def write_stead(folder: Path) -> None:
    with h5py.File(write(folder / "STEAD/chunk1.hdf5"), "a") as file:
        for number in range(2000):
            file.create_dataset(f"data/{number}", data=noise(6000, 3)).attrs["trace_category"] = "noise"


def write_synapse(folder: Path) -> None:
    (slices := folder / "Synapse/train_npz").mkdir(parents=True)
    for number in range(128):
        np.savez(slices / f"slice{number}.npz", image=noise(512, 512), label=noise(512, 512))


def tokens(**options: Any) -> Callable[[Path], Maker]:
    def prepare(folder: Path) -> Maker:
        ids = np.random.default_rng(0).integers(1, 50_257, 30_000_000, np.uint16)
        ids[np.random.default_rng(1).integers(len(ids), size=len(ids) // 90)] = 0
        ids.tofile(folder / "tokens.bin")
        return partial(LanguageModelDataModule, folder / "tokens.bin", dtype="uint16", seq_len=1024, **options)

    return prepare


def prepare_speech(folder: Path) -> Maker:
    speech.write_corpus(folder / "dataset.cfg", "pcm", samples=256)
    return partial(SpeechDataModule, folder / "dataset.cfg")


def prepare_clicks(folder: Path) -> Maker:
    clicks.write(folder, train_shards=3, rows=20_000, events=100)
    return partial(ClickHistoryDataModule, sorted(folder.iterdir()))


def augment_pixels(side: int) -> list[Any]:
    return [t.Permute("x", [2, 0, 1]), t.RandomCrop("x", side, padding=4), t.RandomFlip("x"), t.Normalize("x", **RGB)]


def cameras() -> list[Any]:
    return [t.RandomResizedCrop(science_files.CAMERAS, 96), t.Normalize(science_files.CAMERAS, **RGB)]


def standardize(*keys: str) -> Callable[[], list[Any]]:
    return lambda: [t.Normalize(list(keys))]


KINDS = {
    "aloha": Kind(
        scientific("aloha", science_files.write_aloha),
        (8, 64),
        lambda: [t.Permute(science_files.CAMERAS, [2, 0, 1]), *cameras()],
    ),
    "aloha_jpeg": Kind(scientific("aloha_jpeg", science_files.write_aloha, jpeg=True), (8, 64), cameras),
    "ani1x": Kind(scientific("ani1x", science_files.write_ani1x), (32, 2048), standardize("energy")),
    "anndata": Kind(preset("anndata", conventions.write_cells), (32, 1024), lambda: [t.Scale("x", 0.1)]),
    "caffe": Kind(
        plain(x=partial(noise, 600, 3, 128, 128)),
        (8, 128),
        lambda: [t.SubtractMean("x", noise(3, 128, 128)), t.RandomCrop("x", 112), t.RandomFlip("x")],
    ),
    "era5": Kind(scientific("era5", science_files.write_era5), (4, 64), standardize("x", "y")),
    "fastmri": Kind(preset("fastmri", write_fastmri), (2, 16), lambda: [t.CenterCrop("kspace", 320)]),
    "global-steps": Kind(
        plain(
            {"x": {"path": "z", "steps": [-1, 0]}, "y": {"path": "z", "steps": 1}}, z=partial(noise, 9, 20, 721, 1440)
        ),
        (1, 2),
        standardize("x", "y"),
    ),
    "matlab": Kind(preset("matlab", conventions.write_trials), (8, 128), lambda: [t.Scale("x", 0.1)]),
    "medmnist": Kind(plain(x=partial(noise, 90_000, 28, 28, 3, dtype="u1")), (32, 1024), partial(augment_pixels, 28)),
    "modelnet40": Kind(plain(x=partial(noise, 4096, 2048, 3)), (8, 256), lambda: [t.Permute("x", [1, 0])]),
    "patchcamelyon": Kind(plain(x=partial(noise, 8192, 96, 96, 3, dtype="u1")), (16, 512), partial(augment_pixels, 96)),
    "pdebench": Kind(scientific("pdebench", science_files.write_pdebench), (2, 16), standardize("x", "y")),
    "radioml": Kind(
        plain(x=partial(noise, 20_000, 1024, 2)), (32, 1024), lambda: [t.Permute("x", [1, 0]), t.Scale("x", 0.1)]
    ),
    "robomimic": Kind(preset("robomimic", write_robomimic), (16, 1024), standardize("object", "actions")),
    "salt": Kind(scientific("salt", science_files.write_salt), (64, 4000), lambda: [t.Normalize("tracks", axis=-1)]),
    "stead": Kind(preset("stead", write_stead), (8, 256), lambda: [t.Permute("x", [1, 0]), t.Scale("x", 0.1)]),
    "synapse": Kind(
        preset("synapse", write_synapse),
        (2, 24),
        lambda: [t.Resize(["image", "label"], [224, 224], {"label": "nearest"}), t.Cast("label", "int64")],
    ),
    "the_well": Kind(preset("the_well", write_the_well), (2, 16), standardize("density", "pressure", "velocity")),
    "unet3d": Kind(scientific("unet3d", science_files.write_unet3d), (1, 16), standardize("raw")),
    "tokens": Kind(tokens(), (4, 512)),
    "padded": Kind(tokens(examples="pad", eos_token_id=0, overlong="truncate"), (4, 512)),
    "packs": Kind(tokens(examples="pack", eos_token_id=0, overlong="truncate"), (4, 512)),
    "speech": Kind(prepare_speech, (2, 32)),
    "clicks": Kind(prepare_clicks, (64, 4096)),
}


class Stopwatch(LightningModule):
    """Counts steps for a while, from the second on."""

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.times: list[float] = []

    def training_step(self, batch: Any) -> None:
        self.times.append(time.perf_counter())
        self.trainer.should_stop = len(self.times) > 2 and self.times[-1] - self.times[0] > SECONDS

    def configure_optimizers(self) -> None:
        return None


def steps_per_second(loader: Iterable[Any]) -> float:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    model = Stopwatch()
    Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(model, loader)
    return (len(model.times) - 1) / (model.times[-1] - model.times[0])


def batches_per_second(loader: Iterable[Any]) -> float:
    """Over whole epochs, unless one is long."""
    started = time.perf_counter()
    count = 0
    while time.perf_counter() - started < SECONDS:
        for _ in loader:
            count += 1
            if time.perf_counter() - started > 2 * SECONDS:
                break
    return count / (time.perf_counter() - started)


def loaders_of(kind: Kind, folder: Path) -> Iterator[Any]:
    make = kind.prepare(folder)
    own_transforms = make.keywords.get("transform") or []  # type: ignore[attr-defined]
    for batch_size in kind.batch_sizes:
        transforms = [*own_transforms, *kind.transforms()]
        with make(batch_size=batch_size, transform=transforms or None).train_dataloader() as loader:
            yield loader


def main() -> None:
    warnings.simplefilter("ignore")
    print_header(["Kind", "Batch", "Samples/s", "MiB/s", "Samples/s under a Trainer"])
    for name in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            for loader in loaders_of(KINDS[name], Path(folder)):
                batch = next(iter(loader))
                batch_bytes = sum(value.nbytes for value in batch.values() if isinstance(value, torch.Tensor))
                batches_per_second(loader)  # fills the cache
                rate = batches_per_second(loader)
                steps = steps_per_second(loader)
                size = loader.batch_size
                print_row(name, size, f"{rate * size:,.0f}", f"{rate * batch_bytes / MIB:,.0f}", f"{steps * size:,.0f}")


if __name__ == "__main__":
    main()
