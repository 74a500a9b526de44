"""Many small matrices at once, against LAPACK in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg import OpError, execute
from tests.helpers import normal


def on_cpu(op, *inputs, **attributes):
    return execute(op, *inputs, kernel="cpu", **attributes)


@pytest.mark.parametrize("shape", [(4099, 1, 1), (3, 91, 4, 4), (13, 19, 19), (9, 48, 48)])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-7), ("float64", 1e-9)])
def test_results_are_those_of_float64_rounded(shape, dtype, error):
    a, b = normal(shape).astype(dtype) / 8, normal((*shape[:-1], 3), seed=1).astype(dtype)
    wide = a.astype(float)
    assert_allclose(on_cpu("matrix_determinant", a), np.linalg.det(wide), error)
    assert_allclose(on_cpu("log_matrix_determinant", a), np.linalg.slogdet(wide)[1], error, 1e-12)
    assert_allclose(on_cpu("matrix_inverse", a), np.linalg.inv(wide), error, 1e-10)
    assert_allclose(on_cpu("solve", a, b), np.linalg.solve(wide, b), error, 1e-10)
    assert_allclose(
        on_cpu("solve", a, b, transpose=True), np.linalg.solve(wide.mT, b), error, 1e-10
    )


def test_a_last_vector_that_is_not_full(either_width):
    a = normal((467, 3, 3)).astype(float)
    assert_allclose(on_cpu("matrix_inverse", a, registry=either_width), np.linalg.inv(a), 1e-8)


def test_odd_matrices_leave_their_neighbours_alone():
    a = np.tile(np.eye(4)[::-1], (300, 1, 1))
    a[1, :, 0], a[2, 3, 3] = 0, np.nan
    a[3] = np.diag([1e200, 1e200, -1e-200, 1e-200])
    assert_allclose(on_cpu("matrix_determinant", a)[:5], [1, 0, np.nan, -1, 1], 1e-15)
    a[1] = np.eye(4)
    inverses = on_cpu("matrix_inverse", a)
    assert np.isnan(inverses[2]).any()
    assert_allclose(inverses[3], np.diag([1e-200, 1e-200, -1e200, 1e200]), 1e-15)
    assert (inverses[4:] == a[4:]).all()


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_one_singular_matrix_among_many_is_refused(scale):
    a = normal((500, 3, 3)).astype(float)
    a[77] = np.arange(0.1, 1, 0.1).reshape(3, 3) * [1, scale, 1]
    with pytest.raises(OpError, match="invertible"):
        on_cpu("matrix_inverse", a)
