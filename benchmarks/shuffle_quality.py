"""Is a block shuffle good enough to train on? Fashion-MNIST sorted by label, with memory for a tenth of it."""

import statistics
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import nn

from batchloom import HDF5Dataset, Loader
from benchmarks.measuring import FOLDER, print_header, print_row
from benchmarks.workloads import fashion_mnist

EPOCHS = 3
SEEDS = 5
BATCH_SIZE = 256
CHUNK_ROWS = 64


def write_sorted_by_label(path: Path) -> None:
    """The worst order for a block shuffle: nearly every chunk holds one class."""
    images, labels = fashion_mnist()
    order = np.argsort(labels, kind="stable")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=images[order], chunks=(CHUNK_ROWS, 28, 28), compression="gzip")
        file["y"] = labels[order]


def accuracy_after_training(loader: Loader, decay: bool) -> float:
    """The test accuracy of an MLP, in percent. With `decay`, its learning rate falls linearly to zero."""
    torch.manual_seed(loader.seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1.0, end_factor=0.0 if decay else 1.0, total_iters=EPOCHS * len(loader)
    )

    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images / 255), labels).backward()
            optimizer.step()
            schedule.step()

    test_images, test_labels = map(torch.tensor, fashion_mnist("t10k"))
    is_correct = model(test_images / 255).argmax(dim=1) == test_labels
    return 100 * is_correct.float().mean().item()


def accuracy_over_seeds(dataset: HDF5Dataset, decay: bool, **options: Any) -> str:
    """The mean and the standard deviation."""
    accuracies = []
    for seed in range(SEEDS):
        loader = Loader(dataset, batch_size=BATCH_SIZE, seed=seed, as_tuple=["x", "y"], **options)
        accuracies.append(accuracy_after_training(loader, decay))
    return f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / "sorted"
    write_sorted_by_label(path)
    dataset = HDF5Dataset(path)

    images, _ = fashion_mnist()
    memory_limits = {"global": "1GiB", "blocks": images.nbytes // 10}
    print_header(["Shuffle", "Test accuracy, constant rate (%)", "Decaying rate (%)"])
    for shuffle, memory_limit in memory_limits.items():
        constant = accuracy_over_seeds(dataset, decay=False, shuffle=shuffle, memory_limit=memory_limit)
        decaying = accuracy_over_seeds(dataset, decay=True, shuffle=shuffle, memory_limit=memory_limit)
        print_row(shuffle, constant, decaying)


if __name__ == "__main__":
    main()
