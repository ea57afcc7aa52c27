"""From a sampler's order to batches, on reader threads. Start at `batcher.Batcher.batches`.

The caller's thread cuts the order into jobs (jobs.py) and reserves room in the cache for them (reservations.py). The
prefetcher's threads (prefetch.py) decode their chunks and build them (job_builder.py), and the caller takes the
results in order.
"""
