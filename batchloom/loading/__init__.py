"""From a dataset to batches: the Loader, with its threads, memory and saved state.

To trace a batch, start at `BaseLoader.__iter__` in loader.py. These words mean one thing each throughout:

    pass      One iteration over a Loader. Usually it is one epoch.
    cursor    A position in the data (cursor.py). `Progress` (progress.py) decides at which cursor a pass starts.
    state     A cursor as a checkpoint holds it, with what identifies the data and its order (state.py).
    source    Makes the batches of a pass, from a cursor on (batch_source.py). `IndexedSource` does that for a
              map-style dataset, and `StreamSource` for an iterable one.
    sampler   Says which samples a rank takes at each step (batchloom.sampling).
    job       One or more batches that are made in one go (jobs.py). An `IndexedPass` (indexed_pass.py) plans jobs,
              and has the threads of a `Prefetcher` (prefetch.py) build them.
    stage     Work on what has been read (stages/). The sample stage runs per-sample code and collates. The batch
              stage transforms whole batches and sends them to their device (devices.py).

measuring.py finds the numbers that `Normalize` needs. Nothing here knows of a training framework: see datamodules/.
"""
