"""Scans and selections, against NumPy's own in 64 bits."""

import numpy as np
import pytest

import opsreg

from .emulation import STATE
from .support import activity, assert_close, normal, upload

SHAPES = [((1,), 0), ((70, 5), 1), ((3, 1900), 1), ((2, 130, 3), 1), ((60, 45), 0), ((2, 3, 33), 1)]
FEW_AND_LONG = [((15000,), 0), ((2000, 3), 0)]


def on_gpu(op, *arrays, layout="dense", **attributes):
    return opsreg.execute(op, *(upload(x, layout) for x in arrays), kernel="cuda", **attributes)


def running(ufunc, x, axis, exclusive=False, reverse=False):
    lines = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        lines = np.concatenate([np.full_like(lines[:1], ufunc.identity), lines[:-1]])
    totals = ufunc.accumulate(lines, dtype=x.dtype if x.dtype.kind in "iu" else float)
    return np.moveaxis(totals[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


@pytest.mark.parametrize(("shape", "axis"), SHAPES + FEW_AND_LONG)
@pytest.mark.parametrize("both", [False, True])
def test_cumsum_for_each_way_of_sharing_lines(monkeypatch, shape, axis, both):
    monkeypatch.setattr(STATE, "backwards", both)
    x = np.random.default_rng(0).integers(-100, 100, shape, np.int8)  # so that sums wrap
    y = on_gpu("cumsum", x, axis=axis, exclusive=both, reverse=both)
    assert_close(y, running(np.add, x, axis, both, both))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_floats_accumulate_in_float64(dtype):
    x = normal((3, 300), dtype)
    y = on_gpu("cumsum", x, axis=-1, reverse=True, layout="fortran")
    assert_close(y, running(np.add, x, -1, reverse=True), slack=4)


@pytest.mark.parametrize("dtype", ["float32", "uint32"])
def test_cumprod(dtype):
    x = (1 + abs(normal((40, 3))) * (2 if dtype == "uint32" else 0.1)).astype(dtype)
    assert_close(on_gpu("cumprod", x, exclusive=True), running(np.multiply, x, 0, True))


def test_a_run_that_overflows_does_not_spoil_prefixes_that_do_not():
    x = np.float32([[0] + [1e30] * 40, [1e-30] * 9 + [1e30] * 14 + [1e-30] * 18])
    x[1, -1] = np.nan
    with np.errstate(over="ignore"):
        expected = running(np.multiply, x, 1)
    np.testing.assert_allclose(on_gpu("cumprod", x, axis=1).get(), expected, 1e-6)


def test_logcumsumexp_with_infinities():
    x = 100 * normal((4, 90))
    x[0, :20], x[1, 30:32], x[2, 50] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_close(on_gpu("logcumsumexp", x, axis=1), running(np.logaddexp, x, 1))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_recurrence_keeps_its_order_across_shares(reverse):
    factors, terms = np.tanh(normal(8000)), normal(8000, "float64", seed=1)
    factors[3000:7900] = 1
    expected, carried = np.empty(8000), 0.0
    for i in range(8000)[:: -1 if reverse else 1]:
        expected[i] = terms[i] + carried
        carried = expected[i] * factors[i]
    assert_close(on_gpu("_recurrence", factors, terms, axis=0, reverse=reverse), expected, 64)


@pytest.mark.parametrize(("shape", "launches"), [((64, 1000), 1), ((15000,), 2)])
def test_a_scan_takes_one_launch_or_two(shape, launches):
    x = upload(np.zeros(shape, "i1"))
    assert activity(lambda: opsreg.execute("cumsum", x, axis=-1)) == (launches, False)


def best_first(line, largest):
    """NaN is larger than every number, and the lower index wins a tie."""
    keys = [(x != x, 0 if x != x else x) for x in line.tolist()]
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)


@pytest.mark.parametrize(
    ("shape", "axis", "k"),
    [
        *[((2, 4100), 1, k) for k in (1, 50, 1024)],
        ((700, 5), 1, 5),
        ((1, 1), 0, 1),
        ((300, 3), 0, 17),
        ((1100,), 0, 1100),
    ],
)
@pytest.mark.parametrize(("dtype", "largest"), [("f2", True), ("f8", False), ("u1", True)])
def test_top_k(monkeypatch, shape, axis, k, dtype, largest):
    monkeypatch.setattr(STATE, "backwards", not largest)
    pool = [np.nan, np.inf, -np.inf, -0.0, *range(-40, 40)] if "f" in dtype else [0, 0, 0, 7, 255]
    x = np.random.default_rng(0).choice(pool, shape).astype(dtype)
    order = np.apply_along_axis(best_first, axis, x, largest).take(range(k), axis)
    results = opsreg.execute("top_k", upload(x), k, axis=axis, largest=largest, kernel="cuda")
    assert_close(results, (np.take_along_axis(x, order, axis), order))


@pytest.mark.parametrize(("shape", "axis"), [*SHAPES, *FEW_AND_LONG, ((40, 3), None)])
@pytest.mark.parametrize(
    ("op", "dtype", "last"),
    [("argmax", "float16", False), ("argmin", "float64", True), ("argmin", "bool", False)],
)
def test_the_position_of_an_extreme(monkeypatch, shape, axis, op, dtype, last):
    monkeypatch.setattr(STATE, "backwards", last)
    x = np.rint(normal(shape)).astype(dtype)
    if dtype != "bool":
        x.flat[np.random.default_rng(0).integers(x.size, size=3)] = np.nan
    found = getattr(np, op)(np.flip(x, axis) if last else x, axis)
    expected = (x.size if axis is None else shape[axis]) - 1 - found if last else found
    assert_close(on_gpu(op, x, axis=axis, last=last, layout="reversed"), np.asarray(expected))


def test_a_line_of_the_worst_value_has_its_extreme_first():
    for x in (np.full((2, 9), -np.inf, "f2"), np.full((2, 9), -(2**63))):
        assert_close(on_gpu("argmax", x, axis=1), np.zeros(2, int))
