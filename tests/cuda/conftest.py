"""These tests run unchanged on a GPU and on the host emulation. With neither, they are skipped."""

from pathlib import Path

import pytest

from opsreg import OpError
from opsreg.core.kernel import require_cupy

from .emulation import STATE


def pytest_collection_modifyitems(config, items):
    """Without a GPU, one skipped test speaks for them all."""
    try:
        require_cupy()
    except OpError:
        ours = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
        for item in ours[:1]:
            reason = f"no GPU: none of the {len(ours)} CUDA tests ran (see docs/devices.md)"
            item.add_marker(pytest.mark.skip(reason))
        left_out = set(ours[1:])
        config.hook.pytest_deselected(items=ours[1:])
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def many_kernels(monkeypatch):
    """For sweeps of the catalogue. The other tests build each kind of kernel for sm_90 in full."""
    monkeypatch.setattr(STATE, "checks_syntax_only", True)


@pytest.fixture(scope="session")
def cupy():
    return require_cupy()
