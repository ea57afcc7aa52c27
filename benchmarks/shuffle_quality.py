"""Is a block shuffle good enough to train on? Fashion-MNIST sorted by label, with memory for a tenth of it."""

import statistics

import h5py
import numpy as np
import torch

from batchloom import HDF5Dataset, Loader
from benchmarks.measuring import FOLDER, print_header, print_row
from benchmarks.workloads import fashion_mnist

EPOCHS, SEEDS = 3, 5


def accuracy(loader: Loader, decay: bool) -> float:
    torch.manual_seed(loader.seed)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0 if decay else 1.0, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x / 255), y).backward()
            optimizer.step()
            schedule.step()
    x, y = map(torch.tensor, fashion_mnist("t10k"))
    return 100 * (model(x / 255).argmax(1) == y).float().mean().item()


def main() -> None:
    x, y = fashion_mnist()
    order = np.argsort(y, kind="stable")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with h5py.File(path := FOLDER / "sorted", "w") as file:
        file.create_dataset("x", data=x[order], chunks=(64, 28, 28), compression="gzip")
        file["y"] = y[order]
    dataset = HDF5Dataset(path)
    print_header(["Shuffle", "Test accuracy, constant rate (%)", "Decaying rate (%)"])
    for shuffle, limit in (("global", "1GiB"), ("blocks", x.nbytes // 10)):
        options = {"batch_size": 256, "shuffle": shuffle, "memory_limit": limit, "as_tuple": ["x", "y"]}
        runs = [
            [accuracy(Loader(dataset, seed=seed, **options), decay) for seed in range(SEEDS)] for decay in (False, True)
        ]
        print_row(shuffle, *(f"{statistics.mean(run):.1f} ± {statistics.stdev(run):.1f}" for run in runs))


if __name__ == "__main__":
    main()
