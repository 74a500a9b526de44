import numpy as np
import pytest

from opsreg import OpError
from tests.formula.indexed_cases import CASES, INDEX, X, picked

from .support import activity, upload


@pytest.fixture
def launch(cupy):
    from opsreg.kernels.cuda.indexed import launch_formula

    return launch_formula


@pytest.mark.parametrize(("formula", "operands", "expected"), CASES)
def test_programs(launch, formula, operands, expected):
    operands = [x if isinstance(x, np.generic) else upload(x) for x in operands]
    for got, want in zip(launch(formula, *operands), expected, strict=True):
        np.testing.assert_allclose(got.get(), want, 1e-6, 1e-6)


def test_a_thread_takes_several_rows_of_any_strides(launch, monkeypatch):
    monkeypatch.setattr("opsreg.kernels.cuda.indexed.FULL_GRID", 60)
    (got,) = launch(picked, upload(X, "fortran"), upload(INDEX, "reversed"))
    np.testing.assert_array_equal(got.get(), np.take_along_axis(X, INDEX, 1))


def test_a_bad_index_is_named_and_nothing_is_written(launch, cupy):
    from opsreg.kernels.cuda.faults import checking_indices

    index, out = INDEX.copy(), upload(np.zeros_like(X))
    index[3, 36] = 2**32 + 1
    x, good, bad = map(upload, (X, INDEX, index))
    with pytest.raises(OpError, match="from -37 to 36, got 4294967297"):
        launch(picked, x, bad, outs=[out])
    assert not out.get().any()
    with pytest.raises(OpError, match="got 4294967297"), checking_indices():
        assert activity(lambda: launch(picked, x, bad)) == (1, False)
        launch(picked, x, good)
    launch(picked, x, good)
