import math
from fractions import Fraction

import numpy as np
import pytest

import opsreg
from opsreg import OpError, execute
from tests.onnx.support import assert_matches_onnxruntime, assert_same, one_node, run
from tests.sample_data import (
    FLOATS,
    INTEGERS,
    SPECIALS,
    assert_identical,
    awkward_integers,
    broadcastable_shapes,
    random_array,
    wrapped,
)

EXACT = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: math.trunc(Fraction(a, b)),
    "fmod": lambda a, b: a - math.trunc(Fraction(a, b)) * b,
    "floormod": lambda a, b: a % b,
    "maximum": max,
    "minimum": min,
    "pow": lambda a, b: pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
}


@pytest.mark.parametrize("op", EXACT)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact(op, dtype):
    x = y = awkward_integers(dtype)
    x, y = (x[x != 0], y) if op == "pow" else (x, y[y != 0])
    expected = [[EXACT[op](a, b) for b in y.tolist()] for a in x.tolist()]
    assert_identical(execute(op, x[:, None], y), wrapped(expected, dtype))


@pytest.mark.parametrize("op", ["divide", "fmod", "floormod"])
def test_an_integer_divisor_of_zero_is_refused(op):
    with pytest.raises(OpError, match="divisor other than 0"):
        execute(op, np.array([1, 2]), np.array([1, 0]))


def test_zero_to_a_negative_power_is_refused():
    with pytest.raises(OpError, match="negative power"):
        execute("pow", np.array([1, 0]), np.array([-1]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_remainders_are_those_of_python(dtype):
    def exact(function, a, b):
        return math.nan if b == 0 or math.isinf(a) else function(a, b)

    x = np.array([*SPECIALS, 0.1, -6e4, 7e-4], dtype)
    for op, function in {"fmod": math.fmod, "floormod": float.__mod__}.items():
        expected = [[exact(function, a, b) for b in x.tolist()] for a in x.tolist()]
        assert_identical(execute(op, x[:, None], x), np.array(expected, dtype))


@pytest.mark.parametrize("constants", [(), (1,)])
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 8, 9, -1, -2, -7, 0.5, -0.5, 1.5, 0.25])
def test_pow_has_the_special_values_of_c(exponent, constants):
    x, y = np.array(SPECIALS, "f4"), np.array(exponent, "f4")
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.longdouble), np.full(len(x), y, np.longdouble)).astype("f4")
    (actual,) = run(one_node("Pow", x, y, constants=constants), x, y)
    assert_same(actual, expected, rtol=3e-7, atol=0)


def test_pow_of_a_small_constant_becomes_a_formula():
    x, y = np.ones(3, "f4"), np.array(2, "f4")
    graph = opsreg.onnx.load(one_node("Pow", x, y, constants=[1]))
    assert [node.op.name for node in graph.nodes] == ["rational_pow"]


def test_a_constant_exponent_still_broadcasts():
    assert_matches_onnxruntime("Pow", np.ones(3, "f4"), np.full((1, 1), 2, "f4"), constants=[1])


def test_pow_of_mixed_dtypes_keeps_all_digits():
    assert execute("pow", np.array(46340, "i4"), np.array(2, "f4")) == 46340**2
    assert execute("pow", np.array(-1, "f4"), np.array(2**24 + 1)) == -1
    assert execute("pow", np.array([8, 9]), np.array(0.5)).tolist() == [2, 3]


def test_gradients_of_pow_at_zero():
    x, y = np.array([0.0, 0.0, 2.0]), np.array([0.0, 2.0, 3.0])
    dx, dy = execute("pow_bp", x, y, np.ones(3))
    np.testing.assert_allclose(dx, [0, 0, 12])
    np.testing.assert_allclose(dy, [0, 0, 8 * math.log(2)])


@pytest.mark.parametrize("op_type", ["Max", "Min"])
def test_extremes_keep_nan_from_any_input(op_type):
    inputs = np.where(np.eye(3), np.nan, 1).astype("f4")
    assert np.isnan(run(one_node(op_type, *inputs), *inputs)[0]).all()


def test_sum_and_mean_of_float16_round_once():
    terms = [np.array([value], "f2") for value in (2048, 1, 1)]
    assert run(one_node("Sum", *terms), *terms)[0] == 2050
    large = [np.array([6e4], "f2")] * 2
    assert_identical(run(one_node("Mean", *large), *large)[0], large[0])


def test_clip_keeps_nan_and_lets_max_win():
    inputs = np.array([np.nan, -5, 5], "f4"), np.array(2, "f4"), np.array(1, "f4")
    assert_identical(run(one_node("Clip", *inputs), *inputs)[0], np.array([np.nan, 1, 1], "f4"))


def test_clip_refuses_a_bound_of_several_numbers():
    x = np.ones(3, "f4")
    with pytest.raises(OpError, match="min: expected one number"):
        run(one_node("Clip", x, x), x, x)


def test_opset_6_lines_the_second_input_up_with_an_axis():
    x, y = np.zeros((2, 3, 3), "f4"), np.arange(3, dtype="f4")
    (z,) = run(one_node("Add", x, y, opset=6, broadcast=1, axis=1), x, y)
    assert_identical(z, x + y[:, None])


@pytest.mark.parametrize("seed", range(6))
def test_against_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    opset = int(rng.integers(14, 24))
    for op_type in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"):
        dtype = rng.choice(["float32", "float64", "int32"])
        x, y = (random_array(rng, shape, dtype) for shape in broadcastable_shapes(rng, 2))
        fmod = {"fmod": int(dtype != "int32" or seed % 2)} if op_type == "Mod" else {}
        assert_matches_onnxruntime(op_type, x, y, opset=opset, **fmod)
    for op_type in ("Sum", "Mean", "Max", "Min"):
        shapes = broadcastable_shapes(rng, rng.integers(1, 5))
        terms = [random_array(rng, shape, "float32") for shape in shapes]
        assert_matches_onnxruntime(op_type, *terms, opset=int(rng.integers(8, 24)))
    x, y = (random_array(rng, shape, "float32") for shape in broadcastable_shapes(rng, 2))
    assert_matches_onnxruntime("Pow", x, y, opset=int(rng.integers(7, 24)))
    x = np.array(SPECIALS, "f4")
    bounds = [np.array(bound, "f4") if rng.random() < 0.6 else None for bound in (-1, 2)]
    assert_matches_onnxruntime("Clip", x, *bounds, opset=int(rng.integers(11, 24)))
    assert_matches_onnxruntime("Clip", x, min=-1.5, opset=int(rng.integers(7, 11)))


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_slope_of_pow_keeps_its_sign_where_y_less_one_is_rounded(dtype, kernel):
    """It is y * x**(y - 1), and y - 1 is odd just if y is even."""
    x, y, expected = np.array(
        [
            (-20, 2.0**70, -np.inf),
            (-0.5, -(2.0**70), np.inf),
            (-np.inf, 2.0**70, -np.inf),
            (-0.0, -(2.0**70), np.inf),
            (-0.0, 2.0**-70, np.inf),
            (-0.0, -2, np.inf),
            (-0.0, -3, -np.inf),
            (-(2.0**-70), 2, -(2.0**-69)),
        ],
        dtype,
    ).T
    dx, _ = execute("pow_bp", x, y, np.ones_like(x), kernel=kernel)
    np.testing.assert_allclose(dx, expected, rtol=1e-6)
