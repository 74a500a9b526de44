import gc
import os
from collections.abc import Iterator

import pytest

import opsreg


def pytest_configure(config: pytest.Config) -> None:
    """Each worker has one core, and OpenBLAS's threads would spin waiting for the others' cores."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="module", autouse=True)
def short_collections() -> None:
    """With all that earlier modules have cached, each full collection would take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def registry() -> opsreg.Registry:
    """A scope to declare ops in, so that no test changes the global registry."""
    return opsreg.Registry()


@pytest.fixture
def restore_threads() -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    before = opsreg.get_num_threads()
    with threadpool_limits():
        yield
        opsreg.set_num_threads(before)
