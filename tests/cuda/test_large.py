"""Arrays of more than 2**31 elements. These need about 20 GB of GPU memory."""

import numpy as np
import pytest

import opsreg

from .emulation import STATE

ROWS, WIDTH = 2**21 + 3, 1024


@pytest.fixture
def x(cupy):
    """-2 everywhere but in the last row, which lies past element 2**31."""
    if STATE.installed or cupy.cuda.Device().mem_info[0] < 20e9:
        pytest.skip("not verified without a GPU that has 20 GB free: huge arrays")
    x = cupy.full((ROWS, WIDTH), -2, np.float16)
    x[-1, ::2] = -6
    yield x
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_formula(cupy, x):
    y = opsreg.execute("prelu", x, cupy.full(WIDTH, 0.5, np.float16))
    assert y[-1, :2].tolist() == [-3, -1]
    assert bool((y[:-1] == -1).all())


def test_a_sum(cupy, x):
    alpha = cupy.full(WIDTH, 0.5, np.float32)
    dx, dalpha = opsreg.execute("prelu_bp", x, alpha, x)
    assert dx[-1, :2].tolist() == [-3, -1]
    assert dalpha[:2].tolist() == [4 * (ROWS - 1) + 36, 4 * ROWS]


def test_lines(x):
    y = opsreg.execute("layer_norm", x, -x[0] / 2, epsilon=0)
    assert y[-1, :2].tolist() == [-1, 1]
    assert not bool(y[:-1].any())
