"""Reads a whole dataset or one request, for the tests of netCDF, AnnData and MATLAB files."""

import numpy as np

from batchloom import Loader
from batchloom.reading.direct import read_request
from batchloom.storage.store import Store


def everything(dataset, **options):
    """Each key's values in the order of the source, read in a shuffled epoch."""
    batches = list(Loader(dataset, batch_size=16, return_index=True, **options))
    order = np.concatenate([batch["index"] for batch in batches]).argsort()
    assert len(order) == len(dataset)
    return {key: np.concatenate([batch[key] for batch in batches])[order] for key in batches[0]}


def answer(request):
    with Store() as store:
        return read_request(request, store)
