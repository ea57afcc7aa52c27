"""Running the kernel as on a system where the libraries' C functions are not found."""

import contextlib
from unittest import mock

import pytest

from batchloom.kernel import libraries, workspace


@contextlib.contextmanager
def without_c_functions(*numbers):
    """Hides these of `libraries.FUNCTIONS`, or all. It holds for this thread and for those that start meanwhile."""
    hidden = numbers or libraries.FUNCTIONS
    find = libraries.find
    with (
        mock.patch.object(libraries, "find", lambda number: None if number in hidden else find(number)),
        mock.patch.object(libraries, "called_in_python", set()),
    ):
        workspace.spare.workspaces.clear()
        try:
            yield
        finally:
            workspace.spare.workspaces.clear()


@pytest.fixture
def through_python():
    """Every read goes through `Handle.read_into`, where a test can watch it, and every codec through its module."""
    with without_c_functions():
        yield


@pytest.fixture(params=["native", "python"])
def engine(request):
    """Runs a test once with the libraries' C functions and once without."""
    with without_c_functions() if request.param == "python" else contextlib.nullcontext():
        yield request.param
