"""Users' elementwise ops: the primitives, automatic gradients, and faulty declarations."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import opsreg
from opsreg import Attribute, Input, execute
from opsreg import formula as f
from tests.helpers import assert_same, normal, on_both_kernels, refused, ulp

POSITIVE = [1e-30, 1e-8, 0.01, 0.3, 0.75, 0.99, 1.01, 1.5, 3.7, 8.2, 40]
BOTH_SIGNS = [*POSITIVE, *(-x for x in POSITIVE)]
PRIMITIVES = [
    (f.exp, mp.exp, BOTH_SIGNS),
    (f.expm1, mp.expm1, BOTH_SIGNS),
    (f.log, mp.log, [*POSITIVE, 1e30]),
    (f.log1p, mp.log1p, [*POSITIVE, 1e30, -1e-8, -0.4, -0.99]),
    (f.sqrt, mp.sqrt, POSITIVE),
    (f.tanh, mp.tanh, BOTH_SIGNS),
    (f.sigmoid, mp.sigmoid, BOTH_SIGNS),
    (f.erf, mp.erf, BOTH_SIGNS),
    (f.normal_cdf, mp.ncdf, BOTH_SIGNS),
]


def declared(function, **options):
    """Runs the formula, or its gradient."""
    registry = opsreg.Registry()
    opsreg.elementwise(function, name="f", registry=registry, **options)
    return [functools.partial(execute, name, registry=registry) for name in ("f", "f_bp")]


@on_both_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("primitive", "exact", "points"), PRIMITIVES)
def test_primitives_and_their_derivatives(primitive, exact, points, dtype, kernel):
    forward, backward = declared(primitive)
    x = np.array(points, dtype)
    with mp.workdps(120):
        orders = [[float(mp.diff(exact, mp.mpf(p), n)) for p in x.tolist()] for n in range(3)]
    results = forward(x, kernel=kernel), backward(x, np.ones_like(x), kernel=kernel)
    for result, expected, slope in zip(results, orders, orders[1:], strict=False):
        moved = np.abs(np.array(slope) * x) * np.finfo(dtype).eps
        errors = np.abs(result - np.array(expected)) / np.maximum(ulp(expected, dtype), moved)
        assert errors.max() <= 4, x[errors.argmax()]


@on_both_kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "tanh"])
def test_primitives_at_special_values(name, dtype, kernel):
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny / 4, info.max, np.log(info.max) - 0.01, 1000]
    x = np.array([0, 1, np.inf, np.nan, *edges], dtype)
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    actual = declared(getattr(f, name))[0](x, kernel=kernel)
    np.testing.assert_allclose(actual, expected, 4 * info.eps, 2 * info.smallest_subnormal)


@on_both_kernels
@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (lambda a, b: f.maximum(a, b), np.maximum),
        (lambda a, b: f.minimum(a, b), np.minimum),
        (lambda a, b: f.clip(a, -1, b), lambda a, b: np.clip(a, -1, b)),
        (lambda a, b: (a < b) | ~(a != 2) & (b >= 0), None),
        (lambda a, b: (a <= b) * 2 - (a == b) * 4 + (a > b) * 8, None),
        (lambda a, b: +(a**3) - abs(-b) + b**-2 * a**0, None),
        (lambda a, b: np.float32(3) / a - (1 - b), None),
    ],
)
def test_operators_agree_with_numpy(formula, reference, kernel):
    a = np.array([-2, 0, 0.5, 2, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = (reference or formula)(a[:, None], a).astype(float)
    assert_same(declared(formula)[0](a[:, None], a, kernel=kernel), expected)


@on_both_kernels
def test_a_users_op_and_its_gradient_take_three_lines(registry, kernel):
    @opsreg.elementwise(registry=registry)
    def squareplus(x, b=4.0):
        return (x + f.sqrt(x * x + b)) / 2

    x, g = normal(3001, "float64"), normal(3001, "float64", seed=1)
    y = execute("squareplus", x, registry=registry, kernel=kernel)
    dx = execute("squareplus_bp", x, g, t_args=[9], registry=registry, kernel=kernel)
    np.testing.assert_allclose(y, (x + np.hypot(x, 2)) / 2, rtol=1e-13)
    np.testing.assert_allclose(dx, g * (1 + x / np.hypot(x, 3)) / 2, rtol=1e-13)


@on_both_kernels
def test_gradients_of_broadcast_inputs_are_summed(kernel):
    da, db = declared(lambda a, b: a / b)[1]([[1], [3]], [1, 2], [[1, 2], [3, 4]], kernel=kernel)
    assert_same(da, np.array([[2.0], [5.0]]))
    assert_same(db, np.array([-10, -3.5]))


@on_both_kernels
def test_the_side_not_selected_cannot_spoil_a_gradient(kernel):
    backward = declared(lambda x: f.where(x > 0, f.sqrt(x), f.exp(x)))[1]
    assert_same(backward([1024, -np.inf], [1, 1], kernel=kernel), np.array([1 / 64, 0]))


@on_both_kernels
def test_the_root_of_a_square_is_flat_at_its_kink(kernel):
    backward = declared(lambda x: f.sqrt(x * x))[1]
    assert_same(backward([-2, 0, 4, np.nan], [1] * 4, kernel=kernel), np.array([-1, 0, 1, np.nan]))


def test_a_given_derivative_is_used():
    backward = declared(lambda x: x > 0, derivative=lambda x: 1)[1]
    assert_same(backward([-1, 2], [3, 4]), np.array([3.0, 4.0]))


@pytest.mark.parametrize("derivative", [True, lambda count, x: (x, count)])
def test_an_input_that_is_never_a_float_has_no_gradient(derivative):
    options = {"inputs": [Input("count", "int32")], "derivative": derivative}
    backward = declared(lambda count, x: count * x, **options)[1]
    assert_same(backward([2, 3], [5.0, 7.0], [1.0, 1.0]), np.array([2.0, 3.0]))


def test_annotations_and_defaults_give_attributes_their_kinds():
    def power(x, n: int = 2, negate=False, *, scale, shift: bool):
        return (-scale if negate else scale) * x**n + shift

    forward, backward = declared(power)
    assert forward(2, n=3, negate=True, scale=0.5, shift=True) == -3
    assert backward(2, 1, n=3, scale=0.5, shift=False) == 6
    with refused("scale", "no default"):
        forward(2, shift=True)


@on_both_kernels
def test_an_attribute_of_none_reaches_the_formula_as_none(kernel):
    forward, backward = declared(lambda x, top=None: x if top is None else f.minimum(x, top))
    assert [forward(5, top=top, kernel=kernel) for top in (None, 2)] == [5, 2]
    assert [backward(5, 1, top=top, kernel=kernel) for top in (None, 2)] == [1, 0]


def test_integers_run_in_their_own_dtype():
    forward = declared(lambda x, step=1.0: x * step - 1, dtypes=["int64"], derivative=False)[0]
    assert_same(forward(np.array([2**60 + 1]), step=2), np.array([2**61 + 1]))


@pytest.mark.parametrize(
    ("formula", "obstacle"),
    [
        (lambda x: f.exp(x), "exp"),
        (lambda x: x / 2, "divide"),
        (lambda x: x * 0.5, "0.5"),
        (lambda x, a=0.25: x * a, "0.25"),
        (lambda x, a=1000: x * a, "1000"),
    ],
)
def test_integers_are_refused_where_the_formula_needs_floats(formula, obstacle):
    with refused("f: inputs: expected floats", obstacle, "int8"):
        declared(formula, dtypes=["int8", "float32"])[0](np.int8([4]))


@on_both_kernels
def test_a_formula_that_cannot_be_traced_early_is_checked_at_the_call(kernel):
    def pair(x, *, n: int):
        return x + n, x

    with refused("one value"):
        declared(pair)[0]([1.0], n=1, kernel=kernel)


def test_a_partial_function_can_be_a_formula():
    assert declared(functools.partial(f.maximum, b=1.0))[0](0) == 1


@on_both_kernels
@pytest.mark.parametrize("formula", [lambda x: x, lambda x: 1, lambda x, a=1.0: a + a])
def test_a_trivial_formula_gives_a_new_full_array(formula, kernel):
    x = np.ones((2, 3))
    y = declared(formula)[0](x, kernel=kernel)
    assert_same(y, np.full((2, 3), formula(1.0), float))
    assert y.flags.writeable and y.flags.c_contiguous and not np.shares_memory(x, y)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        (lambda x: x if x > 0 else 0, {}, "where()"),
        (lambda x: np.exp(x), {}, "opsreg.formula"),
        (lambda x: math.exp(x), {}, "opsreg.formula"),
        (lambda x: opsreg.ops.softmax(x), {}, "opsreg.define"),
        (lambda x: opsreg.formula.cast(x, "complex64"), {}, "dtype"),
        (lambda a=1.0: a, {}, "one or more inputs"),
        (lambda x: None, {}, "NoneType"),
        (lambda x: (x, x), {"outputs": ["y"]}, "got 2"),
        (lambda *xs: xs[0], {}, "'xs'"),
        (lambda x, a=1.0, /: x, {}, "given by name"),
        (lambda x, a=(1, 2): x, {}, "a number"),
        (lambda x, *, y: x + y, {"inputs": [Input("y")]}, "positional"),
        (lambda x, y: x + y, {"inputs": [Input("y", optional=True)]}, "optional"),
        (lambda x, alpha=1.0: x, {"attributes": [Attribute("alpah", "float")]}, "'alpha'?"),
        (lambda x, y: x * y, {"derivative": lambda x, y: y}, "2 derivatives"),
        (lambda x: x, {"dtypes": ["int32"], "derivative": True}, "float"),
    ],
)
def test_a_faulty_formula_is_refused_where_it_is_declared(formula, options, cause, registry):
    with refused("cannot declare 'faulty'", cause):
        opsreg.elementwise(formula, name="faulty", registry=registry, **options)
    assert "faulty" not in registry
