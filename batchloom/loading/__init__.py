"""From a dataset and an order to batches: threads, memory, resuming and statistics."""
