import gc
import os
from collections import defaultdict
from collections.abc import Iterator

import pytest

import opsreg

SWEEP_CASES = 16


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = f"run every other case, from this one on, of tests that have {SWEEP_CASES} or more"
    parser.addoption("--half", type=int, choices=(0, 1), help=meaning)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (half := config.getoption("half")) is None:
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    sweeps = (each for each in cases.values() if len(each) >= SWEEP_CASES)
    left_out = {item for each in sweeps for item in each[1 - half :: 2]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
