"""Solvers and factorizations take a large batch a few matrices at a time."""

import numpy as np
import pytest
from opsreg.kernels.portable import pieces

import opsreg
from opsreg.core.opdef import as_tuple
from tests.memory import with_peak
from tests.sample_calls import upstream

SYSTEMS = ["solve", "triangular_solve", "least_squares"]
OF_ONE = "matrix_inverse log_matrix_determinant cholesky sqrtm lu_factors qr singular_values"
FORWARD = [*SYSTEMS, *OF_ONE.split(), "svd_factors", "matrix_determinant"]
NAMES = [*FORWARD, *(f"{name}_bp" for name in FORWARD)]


def inputs_of(name, batch, size, dtype):
    """Definite matrices, which every one of these ops takes, and whatever goes with them."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((*batch, size, size), np.float32) / (4 * size)
    inputs = [(a + a.swapaxes(-1, -2) + np.eye(size, dtype=np.float32)).astype(dtype)]
    forward = name.removesuffix("_bp")
    if forward in SYSTEMS:
        inputs.append(a.astype(dtype))
    if forward != name:
        inputs += upstream(opsreg.get_op(forward), inputs, {}, dtype)
    return inputs


@pytest.mark.parametrize("name", NAMES)
def test_each_matrix_gets_the_result_that_it_gets_alone(name, monkeypatch):
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", 4 * 3 * 3)
    inputs = inputs_of(name, (2, 5), 3, "float32")
    results = as_tuple(opsreg.execute(name, *inputs))
    for at in np.ndindex(2, 5):
        alone = as_tuple(opsreg.execute(name, *(x[at] for x in inputs)))
        for result, expected in zip(results, alone, strict=True):
            np.testing.assert_array_equal(result[at], expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cholesky_bp", "lu_factors_bp"])
def test_scratch_memory_does_not_grow_with_the_batch(name):
    inputs = inputs_of(name, (6000,), 32, "float16")
    result, peak = with_peak(lambda: opsreg.execute(name, *inputs))
    assert peak < 4 * sum(x.nbytes for x in (*inputs, result)) + 2**26
