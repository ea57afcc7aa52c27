"""Cases for `pytest.mark.parametrize`, of which `make test` runs a few and `make test-slow` the others."""

import pytest


def slow(*values, id=None):
    """One case that is left to `make test-slow`."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def sweep(values, quick):
    """Each of `values` as a case. Those that are not among `quick` are slow."""
    unknown = [value for value in quick if value not in values]
    assert not unknown, f"{unknown} are not among the cases"
    return [value if value in quick else slow(value) for value in values]


def seeds(count, quick):
    """The seeds from 0 to `count`. All but the first `quick` are slow."""
    return sweep(range(count), range(quick))
