"""Ways that only some sizes or values take, against Python, NumPy and SciPy."""

import math

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from opsreg.kernels.cpu.arrays.strided_copy import copied

from opsreg import ops
from tests.helpers import normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fmod_is_exact_beside_multiples_and_for_any_quotient(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    y = (random.standard_normal(6000) * 2.0 ** random.integers(-40, 40, 6000)).astype(dtype)
    x = y * np.rint(random.standard_normal(6000) * 2.0 ** np.linspace(0, 60, 6000)).astype(dtype)
    x = np.nextafter(x, x * random.choice([0, 1, 2], 6000).astype(dtype))
    x[:6] = limits.max, limits.smallest_subnormal * 7, -0.0, 3, -6, limits.tiny
    y[:6] = limits.tiny, limits.smallest_subnormal * 2, 5, np.inf, 3, limits.max
    expected, got = np.array([*map(math.fmod, x, y)], dtype), ops.fmod(x, y)
    assert got.tobytes() == expected.tobytes()
    assert np.isnan(ops.fmod(np.full(2000, np.inf, dtype), y[:2000])).all()
    assert np.isnan(ops.fmod(x, 0 * x)).all()


@pytest.mark.parametrize(
    ("step", "dtype"), [(-1, "float32"), (2, "float64"), (3, "uint8"), (4, "int16"), (-2, "int8")]
)
def test_a_copy_of_every_few_elements(step, dtype):
    for width in (8, 16, 17, 20, 21, 33, 5000):
        x = np.arange(600 * width * abs(step)).astype(dtype).reshape(600, -1)
        view = x[:, abs(step) - 1 :: step] if step > 0 else x[:, ::step]
        assert_array_equal(copied(view), view)


@pytest.mark.parametrize(
    "values",
    [
        np.int8([-128, 127, 0]),
        np.float32([-np.inf, 1.5, 0, np.inf]),
        np.int64([-(2**63), -(2**63) + 5]),
        np.int64([-(2**53), 2**53]),
        np.uint64([2**64 - 1, 2**64 - 9]),
        np.uint64([2**63 - 1, 2**63 + 1]),
        np.uint64([0, 2**64 - 1]),
    ],
)
def test_a_long_sort_keeps_ties_in_order(values):
    x = np.random.default_rng(0).choice(values, (2, 700))
    for largest in (False, True):
        expected = [sorted(range(700), key=row.__getitem__, reverse=largest) for row in x.tolist()]
        assert ops.top_k(x, 700, largest=largest)[1].tolist() == expected
    distinct, firsts, *_ = ops.unique_all(x[0])
    assert firsts.tolist() == [x[0].tolist().index(each) for each in distinct.tolist()]


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_more_triangular_systems_than_rows(lower, transpose):
    a, b = normal((3, 4, 5, 5)).astype(float) + 4 * np.eye(5), normal((3, 4, 5, 2)).astype(float)
    x = ops.triangular_solve(a, b, lower=lower, transpose=transpose)
    for at in np.ndindex(3, 4):
        expected = scipy.linalg.solve_triangular(a[at], b[at], int(transpose), lower)
        assert_allclose(x[at], expected, 1e-11)


def test_least_squares_of_a_tall_matrix_of_low_rank():
    a, b = normal((2, 300, 6)).astype(float), normal((2, 300, 2), seed=1).astype(float)
    a[1, :, 5] = a[1, :, 0] - 3 * a[1, :, 2]
    expected = [np.linalg.lstsq(*pair)[0] for pair in zip(a, b, strict=True)]
    assert_allclose(ops.least_squares(a, b), expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(5000,), (2, 3000), (3000, 2)])
def test_a_scan_of_one_or_two_long_lines(shape):
    x, axis = normal(shape), int(np.argmax(shape))
    assert_array_equal(ops.cumsum(x, axis=axis), x.cumsum(axis, float).astype(np.float32))
