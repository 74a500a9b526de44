import numpy as np
import pytest
from opsreg.kernels.common.indexed import run_indexed
from opsreg.kernels.cpu.indexed import compiled
from opsreg.kernels.portable.indexed import interpreted

from opsreg import OpError
from opsreg.core.kernel import CPU

from .indexed_cases import CASES, INDEX, X, picked

pytestmark = pytest.mark.parametrize("backend", [interpreted, compiled])


@pytest.mark.parametrize(("formula", "operands", "expected"), CASES)
def test_programs(backend, formula, operands, expected):
    for got, want in zip(run_indexed(backend, CPU, formula, *operands), expected, strict=True):
        np.testing.assert_allclose(got, want, 1e-6, 1e-6)


def test_any_strides(backend):
    x, index = np.asfortranarray(X)[::-1], INDEX[:, ::-1]
    (got,) = run_indexed(backend, CPU, picked, x, index)
    np.testing.assert_array_equal(got, np.take_along_axis(x, index, 1))


def test_a_bad_index_is_named_and_nothing_is_written(backend):
    index, out = INDEX.copy(), np.zeros_like(X)
    index[3, 36] = 2**32 + 1
    with pytest.raises(OpError, match="from -37 to 36, got 4294967297"):
        run_indexed(backend, CPU, picked, X, index, outs=[out])
    assert not out.any()


@pytest.mark.parametrize(("formula", "operands", "expected"), [CASES[0], CASES[4]])
def test_indices_of_64_bits(backend, formula, operands, expected, monkeypatch):
    monkeypatch.setattr("opsreg.formula.indexed._LARGEST_32_BIT", 0)
    got = run_indexed(backend, CPU, lambda *given: formula(*given), *operands)
    np.testing.assert_allclose(got, expected, 1e-6, 1e-6)
