"""Resampling in bands of rows, and its gradient from the transposed taps."""

import numpy as np
import pytest

from opsreg import execute
from tests.helpers import normal


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("filter", ["triangle", "lanczos3", "area"])
@pytest.mark.parametrize("sizes", [(3, 20), (25, 2)])
def test_the_gradient_is_the_transpose(sizes, filter, antialias):
    x, g = normal((2, 17, 9), "float64"), normal((2, *sizes), "float64", 1)
    attributes = {"sizes": sizes, "filter": filter, "antialias": antialias}
    matrix = execute("resample", np.eye(17 * 9).reshape(-1, 17, 9), **attributes)
    expected = np.einsum("kij,nij->nk", matrix, g).reshape(x.shape)
    np.testing.assert_allclose(execute("resample_bp", x, g, **attributes), expected, atol=1e-13)


def test_a_pixel_that_is_not_read_has_no_gradient_whatever_comes_from_upstream():
    attributes = {"sizes": (1,), "axes": (0,), "antialias": False}
    dx = execute("resample_bp", np.ones(5), np.array([np.inf]), **attributes)
    assert dx.tolist() == [0, 0, np.inf, 0, 0]


@pytest.mark.parametrize("size", [300, 700])
def test_a_call_in_bands_agrees_with_one_too_small_for_them(size):
    x, g = normal((500, 4096), "float32"), normal((size, 4096), "float32", 1)
    for op, inputs in (("resample", [x]), ("resample_bp", [x, g])):
        whole, part = (
            execute(op, *arrays, sizes=(size,), axes=(0,), filter="keys")
            for arrays in (inputs, [each[:, :8] for each in inputs])
        )
        np.testing.assert_allclose(whole[:, :8], part, atol=1e-6)
