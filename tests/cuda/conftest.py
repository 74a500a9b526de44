"""These tests run unchanged on a GPU and on the host emulation. With neither, they are skipped."""

import pytest

from opsreg import OpError
from opsreg.core.kernel import require_cupy


@pytest.fixture(scope="session", autouse=True)
def cupy():
    try:
        return require_cupy()
    except OpError:
        pytest.skip("no GPU: run the CUDA tests host-emulated, as docs/devices.md says")
