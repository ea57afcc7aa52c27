"""Click histories in SIM's `*_processed.npz` shards."""

from batchloom.datasets.clicks.dataset import ClickHistoryDataset as ClickHistoryDataset
