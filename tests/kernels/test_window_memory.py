"""Scratch memory follows the operands, and never a window, its gaps, its padding or the batch."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opsreg

KERNELS = pytest.mark.parametrize("kernel", [None, "portable"])
PIECE = 1 << 15
SPARE = 1 << 20
"""With pieces 64 times smaller than they really are, this stands for 64 MiB."""
GAP = 1_000_000
WIDE = {"kernel_shape": (13, 13), "pads": (6,) * 4}
SPARSE = {"dilations": (GAP, GAP), "pads": (GAP,) * 4}
FAR = {"strides": (GAP, GAP), "pads": (GAP,) * 4}
POOLS = ["max_pool", "max_pool_indices", "average_pool", "lp_pool"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("opsreg.kernels.portable.nn.windows._CPU_PIECE", PIECE)
    monkeypatch.setattr("opsreg.kernels.portable.pieces.SCRATCH_BYTES", 16 * PIECE)


def traced(call):
    """The result, and the bytes held after the call and at most during it."""
    tracemalloc.start()
    try:
        return call(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def check(op, *inputs, kernel, **attributes):
    """The op, and its gradient if it has one. A shape stands for an array of ones."""
    arrays = [np.ones(each, "f4") if isinstance(each, tuple) else each for each in inputs]
    for name in [op] if op == "max_pool_indices" else [op, f"{op}_bp"]:

        def call(name=name):
            return opsreg.execute(name, *arrays, kernel=kernel, **attributes)

        call()  # compiles
        result, _, peak = traced(call)
        operands = [*arrays, *(result if isinstance(result, tuple) else [result])]
        assert peak < 4 * sum(each.nbytes for each in operands if each is not None) + SPARE, name
        arrays.append(result)


@KERNELS
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((1, 3, 40, 200), (3, 1, 1, 101), {"pads": (0, 50, 0, 50), "group": 3}),
        ((1, 8, 1, 4000), (8, 8, 1, 31), {}),
        ((12, 8, 14, 14), (8, 8, 9, 9), {"pads": (4,) * 4}),
        ((1, 8, 20, 20), (8, 8, 3, 3), SPARSE),
    ],
)
def test_convolution(op, x, weights, attributes, kernel):
    check(op, x, weights, None, kernel=kernel, **attributes)


@KERNELS
def test_padding_that_the_stride_skips(kernel):
    check("conv", (1, 8, 20, 20), (8, 8, 3, 3), None, kernel=kernel, **FAR)


@KERNELS
def test_the_gaps_of_a_wide_dilation_add_nothing(kernel):
    x = np.arange(4 * 20 * 30, dtype="f4").reshape(1, 4, 20, 30)
    y = opsreg.execute("conv", x, np.ones((1, 4, 3, 3), "f4"), kernel=kernel, **SPARSE)
    assert_array_equal(y, x.sum(axis=1, keepdims=True))


@KERNELS
@pytest.mark.parametrize("op", POOLS)
@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        ((1, 2, 32, 32), WIDE),
        ((1, 4, 20, 20), {"kernel_shape": (3, 3), **SPARSE}),
        ((1, 4, 20, 20), {"kernel_shape": (3, 3), **FAR}),
        ((1, 1, 40, 40), {"kernel_shape": (GAP, GAP), **FAR}),
        ((1, 1, 1, 1100), {"kernel_shape": (1, 1100), "pads": (500, 0, 0, 0)}),
    ],
)
def test_pooling(op, x, attributes, kernel):
    check(op, x, kernel=kernel, **attributes)


@KERNELS
def test_padding_that_counts_towards_a_mean(kernel):
    options = {"kernel_shape": (3, 3), "count_include_pad": True, **FAR}
    check("average_pool", (1, 4, 20, 20), kernel=kernel, **options)


def test_fold():
    check("fold", (1, 9 * 4, 400), np.array([20, 20]), np.array([3, 3]), kernel=None, **SPARSE)


@pytest.mark.parametrize(
    ("x", "y"),
    [((99, 1, 128), (1, 128, 128)), ((128, 128), (99, 128, 1)), ((50, 2, 1, 128), (2, 128, 128))],
)
def test_the_gradient_of_a_broadcast_matrix(x, y):
    check("matmul", x, y, kernel=None)


def test_plans_keep_nothing_the_size_of_an_image():
    def run(sizes):
        for size in sizes:
            x, window = np.ones((1, 1, 300, size), "f4"), {"pads": (1,) * 4}
            opsreg.execute("average_pool", x, kernel_shape=(3, 3), **window)
            opsreg.execute("average_pool_bp", x, x, kernel_shape=(3, 3), **window)
            opsreg.execute("max_pool_bp", x, x, kernel_shape=(3, 3), **window)
            opsreg.execute("conv_bp", x, x[:, :, :3, :3], None, x, **window)

    run([300])  # compiles
    _, held, _ = traced(lambda: run(range(301, 305)))
    assert held < 300 * 300 * 4
