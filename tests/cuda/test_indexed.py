import numpy as np
import pytest

from opsreg import OpError, execute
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


def test_indices_of_64_bits(launch, monkeypatch):
    monkeypatch.setattr("opsreg.formula.indexed._LARGEST_32_BIT", 0)
    formula, operands, expected = CASES[4]
    got = launch(lambda *given: formula(*given), *map(upload, operands))
    np.testing.assert_allclose([each.get() for each in got], expected, 1e-6, 1e-6)


_IMAGE, _ROWS = X.reshape(1, 1, 5, 37), INDEX[:, 0] % 5
_POOL = {"kernel_shape": (2, 2)}


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "launches"),
    [
        ("gather_elements", [X, INDEX], {"axis": 1}, 1),
        ("gather_elements_bp", [X, INDEX, X], {"axis": 1}, 3),
        ("gather_bp", [X, _ROWS[:2], X[:2]], {}, 5),
        ("scatter_elements", [X, INDEX, X], {"axis": 1}, 2),
        ("scatter_elements", [X, INDEX, X], {"axis": 1, "reduction": "max"}, 3),
        ("concat", [X, X[:2], X], {}, 1),
        ("average_pool", [_IMAGE], _POOL, 1),
        ("max_pool_bp", [_IMAGE, _IMAGE[..., 1:, 1:]], _POOL, 2),
        ("grid_sample", [_IMAGE, X[:, :36].reshape(1, 5, 18, 2)], {}, 1),
        ("roi_align", [_IMAGE, X[:, :4], _ROWS * 0], {}, 1),
    ],
)
def test_the_launches_that_the_manual_gives(op, inputs, attributes, launches):
    from opsreg.kernels.cuda.faults import checking_indices

    arrays = [upload(x.copy(), "fortran") for x in inputs]
    with checking_indices():
        assert activity(lambda: execute(op, *arrays, **attributes)) == (launches, False)


@pytest.mark.parametrize(("reduction", "ufunc"), [("add", np.add), ("mul", np.multiply)])
def test_complex_updates_all_combine(reduction, ufunc):
    x, updates = X[0, :5] * np.complex64(1j), X[1, :9] + np.complex64(1j)
    index, expected = INDEX[0, :9] % 3, x.copy()
    ufunc.at(expected, index, updates)
    got = execute("scatter_elements", *map(upload, (x, index, updates)), reduction=reduction)
    np.testing.assert_allclose(got.get(), expected, 1e-5)
