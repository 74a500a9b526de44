import gc
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator

import pytest

import opsreg

SWEEP_CASES = 16
QUICK_SWEEP_CASES = 4


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = f"run every other case, from this one on, of tests that have {SWEEP_CASES} or more"
    parser.addoption("--half", type=int, choices=(0, 1), help=meaning)


def sweeps(items: list[pytest.Item], fewest: int) -> list[list[pytest.Item]]:
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return [each for each in cases.values() if len(each) >= fewest]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Iterator:
    """About half of each quick sweep joins the slow suite, where `--half` never leaves it out."""
    quick = [
        x for x in items if not x.get_closest_marker("slow") and "cuda" not in x.path.parts[-2:]
    ]
    later = (item for each in sweeps(quick, QUICK_SWEEP_CASES) for item in each[1:])
    moved = {item for item in later if zlib.crc32(item.name.encode()) % 2}
    for item in moved:
        item.add_marker("slow")
    yield
    if (half := config.getoption("half")) is not None:
        halved = sweeps([item for item in items if item not in moved], SWEEP_CASES)
        left_out = {item for each in halved for item in each[1 - half :: 2]}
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
