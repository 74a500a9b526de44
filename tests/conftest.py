from collections.abc import Iterator

import pytest

import opsreg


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
