"""Sparse matrices, and files of them that AnnData itself writes."""

import anndata
import numpy as np
import pandas as pd
import scipy.sparse


def sparse_counts(seed, rows=300, columns=40):
    matrix = scipy.sparse.random(rows, columns, 0.2, "lil", "f4", random_state=seed)
    matrix[3] = 0
    return matrix.tocsr()


def write_h5ad(path, matrix, labels=None):
    obs = pd.DataFrame(index=[f"cell{number}" for number in range(matrix.shape[0])])
    if labels is not None:
        obs["kind"] = pd.Categorical(np.resize(np.array(labels, object), len(obs)))
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.AnnData(matrix, obs).write_h5ad(path, compression="gzip")
    return path
