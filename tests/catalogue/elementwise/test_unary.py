import mpmath
import numpy as np
import pytest

from opsreg import execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.sample_data import SPECIALS, assert_identical, random_array, random_shape

FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh"),
)


def whole_range(dtype):
    """Every order of magnitude, and the edges of the functions' domains and branches."""
    info = np.finfo(dtype)
    overflow = np.log(info.max)
    edges = [1 - 2 * info.epsneg, 1 + info.eps, 79.9, 80.1, overflow + 0.6, overflow + 0.8, 9e16]
    sweep = np.exp(np.linspace(np.log(info.tiny) + 2, overflow - 0.01, 40))
    x = np.concatenate([sweep, np.linspace(0.03, 3, 12), edges]).astype(dtype)
    return np.concatenate([x, -x])


def exactly(name, x):
    with mpmath.workprec(120):
        values = [getattr(mpmath, name)(mpmath.mpf(each)) for each in x.tolist()]
    with np.errstate(over="ignore"):
        return np.array([np.nan if y.imag else float(y.real) for y in values]).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_over_the_whole_range(name, dtype):
    x, info = whole_range(dtype), np.finfo(dtype)
    np.testing.assert_allclose(execute(name, x), exactly(name, x), 4 * info.eps, info.tiny)


@pytest.mark.parametrize("name", ["expm1", "log1p", "sinh", "asinh", "atanh", "erf", "sqrt"])
@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_a_zero_keeps_its_sign(name, kernel):
    x = np.array([0.0, -0.0], "f4")
    assert_identical(execute(name, x, kernel=kernel), x)


def test_round_goes_to_even():
    x = np.array([0.5, 1.5, -2.5, -0.4, 0.49999997, 2**23 + 1], "f4")
    expected = np.array([0, 2, -2, -0.0, 0, 2**23 + 1], "f4")
    assert_identical(run(one_node("Round", x), x)[0], expected)


def test_integers_stay_exact():
    x = np.array([-(2**62) - 1, 0, 2**62 + 1])
    assert execute("abs", x).tolist() == [2**62 + 1, 0, 2**62 + 1]
    assert execute("neg", x).tolist() == [2**62 + 1, 0, -(2**62) - 1]
    assert_identical(execute("sign", x), np.array([-1, 0, 1]))
    assert_identical(execute("sign", np.array([0, 200], "u1")), np.array([0, 1], "u1"))


def test_erf_of_integers_truncates():
    x = np.array([-9, 0, 1, 9], "i4")
    assert_identical(run(one_node("Erf", x, opset=9), x)[0], np.array([-1, 0, 0, 1], "i4"))


@pytest.mark.parametrize(
    "op_type",
    [
        *(name.capitalize() for name in FUNCTIONS if name not in ("expm1", "log1p")),
        *("Abs", "Neg", "Sign", "Reciprocal", "Erf", "Floor", "Ceil", "Round"),
    ],
)
def test_against_onnxruntime(op_type):
    rng = np.random.default_rng(list(op_type.encode()))
    for x in (np.array(SPECIALS, "f4"), random_array(rng, random_shape(rng), "float32")):
        assert_matches_onnxruntime(op_type, x, opset=int(rng.integers(11, 23)))
