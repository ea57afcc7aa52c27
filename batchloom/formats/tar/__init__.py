"""Tar shards as WebDataset writes them: the members that share a name up to its first dot are one sample."""
