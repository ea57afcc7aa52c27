"""Click histories in the `*_processed.npz` shards of SIM, the search-based interest model."""

from batchloom.datasets.clicks.dataset import ClickHistoryDataset

__all__ = ["ClickHistoryDataset"]
