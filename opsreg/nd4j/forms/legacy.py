"""ND4J's legacy elementwise ops: transforms, derivatives, and ops on a scalar or a second array."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, filled, in_one_dtype, rounded_once
from opsreg.core.dtypes import BOOL, FLOAT64, FLOATS
from opsreg.core.opdef import Sample
from opsreg.nd4j.arguments import expect, spanning, spanning_patterns
from opsreg.nd4j.checks import BROADCAST
from opsreg.nd4j.conditions import CONDITION, TESTS_DOC, as_compared, passes
from opsreg.nd4j.declaring import Function, form, respell
from opsreg.nd4j.kinds import Float, Ints, Number, Real

_X = np.array([[0.25, 1.75, 0.625], [3.125, 0.875, 2.25]])
_ALIKE = {"x y z": "*shape"}


def _numeric(x: Any) -> Any:
    return x.astype("uint8") if x.dtype == BOOL else x


def _transform(
    name: str, doc: str, function: Function, takes: Any = Float, gives: str = "x", **options: Any
) -> None:
    """`takes` is the annotation of x, and `gives` the result's dtype or whose it is."""
    sample = Sample(_X, **options.pop("sample", {}))
    options |= {"outputs": "z", "shapes": {"x z": "*shape"}}

    @form(sample, name=name, doc=doc, takes=takes, gives=gives, **options)
    def transform(x: Any, **attributes: Any) -> Any:
        return (function if gives == "bool" else rounded_once(function))(_numeric(x), **attributes)


def _erfc(x: Any) -> Any:
    """1 - erf(x) would cancel in the tail, where the normal CDF at z is gelu(z) / z."""
    z = ops.maximum(as_dtype_of(x, FLOAT64), 0.5) * -math.sqrt(2)
    return ops.select(x < 0.5, 1 - ops.erf(x), as_dtype_of(2 * ops.gelu(z) / z, x.dtype))


def _round(x: Any) -> Any:
    if x.dtype not in FLOATS:
        return x
    return ops.rint(ops.select(abs(x - ops.rint(x)) == 0.5, x + 0.5 * ops.sign(x), x))


def _stabilize(x: Any, k: float) -> Any:
    return ops.minimum(ops.maximum(x, -3.79297773665 / k), 3.79297773665 / k)


respell(__name__, "reciprocal", "Reciprocal")
_transform("erfc", "1 - erf(x).", _erfc)
_transform("logsigmoid", "log(sigmoid(x)).", lambda x: -ops.softplus(-x))
_transform("precise_gelu", "`gelu` in its tanh form.", lambda x: ops.gelu(x, approximate="tanh"))
_transform("rsqrt", "1 / sqrt(x).", lambda x: 1 / ops.sqrt(x))
_transform("oneminus", "1 - x.", lambda x: 1 - x, Real)
_transform("timesoneminus", "x * (1 - x).", lambda x: x * (1 - x), Real)
_transform("round", "The nearest whole number. Halves go away from 0.", _round, Real)
_transform("bool_not", "Where x is 0 or false.", lambda x: x == 0, Number, "bool")
_transform("isfinite", "Where x is finite.", lambda x: abs(x) < math.inf, Number, "bool")
_K: Any = {"defaults": {"k": 1.0}, "ranges": {"k": "(0, inf)"}}
_transform("stabilize", "x held within 3.79297773665 / k of 0.", _stabilize, **_K)
_TESTED: Any = {"sample": {"test": 3, "value": 1}, **CONDITION}
_DOC = f"Where x passes a test against a value.\n\n{TESTS_DOC}"
_transform("match_condition_transform", _DOC, passes, Number, "bool", **_TESTED)


def _derivative(name: str, of: str, **attributes: str) -> None:
    def slope(x: Any) -> Any:
        return getattr(ops, f"{of}_bp")(x, ops.ones_like(x), **attributes)

    variant = "".join(f" in its {each} form" for each in attributes.values())
    _transform(name, f"The slope of `{of}`{variant} at x.", slope)


_derivative("cubederivative", "cube")
_derivative("_geluderivative", "gelu", approximate="sigmoid")
_derivative("_precise_geluderivative", "gelu", approximate="tanh")
_derivative("hard_sigmoidderivative", "hardsigmoid")
_derivative("hardtanhderivative", "hardtanh")
_derivative("_mishderivative", "mish")
_derivative("rational_tanh_derivative", "rationaltanh")
_derivative("rectified_tanh_derivative", "rectifiedtanh")
_derivative("seluderivative", "selu")
_derivative("_sigmoidderivative", "sigmoid")
_derivative("softsignderivative", "softsign")
_derivative("_swishderivative", "swish")
_derivative("tanderivative", "tan")
_derivative("_tanhderivative", "tanh")


def _fits(y: float, dtype: Any) -> bool:
    return np.iinfo(dtype).min <= y <= np.iinfo(dtype).max and y == int(y)


def _scalar(
    name: str, doc: str, function: Function, takes: Any = Real, gives: str = "x", y: Any = float
) -> None:
    """`y` is the scalar's default, if it has one."""

    def apply(x: Any, scalar: float) -> Any:
        if x.dtype in FLOATS:
            return function(x, as_compared(x, scalar))
        if _fits(scalar, x.dtype):
            return function(x, int(scalar))
        expect(gives == "bool", "scalar", f"a whole number that fits x's {x.dtype}", scalar)
        return function(x.astype(FLOAT64), scalar)

    options = {"defaults": {"scalar": y}, "sample": {"scalar": 2}}
    _transform(name, f"{doc} y is the scalar.", apply, takes, gives, **options)


def _pairwise(
    name: str, doc: str, function: Function, takes: Any = Real, gives: str = "x y", **options: Any
) -> None:
    sample = Sample(_X, _X[::-1] + 0.1, **options.pop("sample", {}))

    @form(sample, name=name, doc=doc, takes=takes, gives=gives, shapes=_ALIKE, **options)
    def pairwise(x: Any, y: Any, **attributes: Any) -> Any:
        return rounded_once(function)(*in_one_dtype([_numeric(x), _numeric(y)]), **attributes)


def _broadcast(
    name: str, doc: str, function: Function, takes: Any = Real, gives: str = "x y"
) -> None:
    sample, doc = Sample((2, 3), (2,), axes=(0,)), f"{doc} y spans these axes of x."

    @form(sample, name=name, doc=doc, takes=takes, gives=gives, shapes=spanning_patterns)
    def broadcast(x: Any, y: Any, *, axes: Ints = ()) -> Any:
        return function(*in_one_dtype([_numeric(x), _numeric(spanning(y, x, axes))]))


def _binary(names: str, doc: str, function: Function, takes: Any = Real, **gives: str) -> None:
    """One function in up to three forms, which their names tell apart."""
    for name in names.split():
        kind = _scalar if "scalar" in name else _broadcast if "broadcast" in name else _pairwise
        kind(name, doc, function, takes, **gives)


def _comparison(names: str, what: str, function: Function) -> None:
    _binary(names, f"Where {what}.", function, Number, gives="bool")


def _remainder(x: Any, y: Any) -> Any:
    """Taken of 2y first, which is exact and leaves an even quotient at a tie."""
    y = abs(y)
    left = ops.fmod(ops.select(x < 0, -x, x), 2 * y)
    once = left - y
    left = ops.select(left <= -once, left, ops.select(once < y - once, once, once - y))
    return ops.select(x < 0, -left, left)


def _is_near(x: Any, y: Any) -> Any:
    return abs(x - y) <= 1e-12 if x.dtype in FLOATS else x == y


def _larger(x: Any, y: Any) -> Any:
    return ops.select(abs(x) > abs(y), x, y)


def _smaller(x: Any, y: Any) -> Any:
    return ops.select(abs(x) < abs(y), x, y)


_binary("add_scalar broadcastadd", "x + y.", ops.add)
_binary("sub_scalar broadcastsub", "x - y.", ops.subtract)
_binary("rsub_scalar broadcastrsub", "y - x.", lambda x, y: y - x)
_binary("mul_scalar broadcastmul", "x * y.", ops.multiply)
_binary("div_scalar broadcastdiv", "x / y.", ops.divide)
_binary("rdiv_scalar broadcastrdiv", "y / x.", lambda x, y: ops.divide(y, x))
_binary("max_scalar max_pairwise broadcast_max", "The larger of x and y.", ops.maximum)
_binary("scalar_min min_pairwise broadcast_min", "The smaller of x and y.", ops.minimum)
_binary("amax_pairwise broadcast_amax", "x if it is larger than y in magnitude, else y.", _larger)
_binary("amin_pairwise broadcast_amin", "x if it is smaller than y in magnitude, else y.", _smaller)
_binary("remainder_scalar remainder", "x - y * rint(x / y), exactly.", _remainder, Float)
_binary("fmod_scalar", "The remainder of x / y that has the sign of x.", ops.fmod)
_binary("pow_pairwise", "x to the power y.", ops.pow)
_binary("broadcastcopy", "y in the shape of x.", lambda x, y: ops.broadcast_to(y, x.shape))
_scalar("set_scalar", "y in the shape of x.", lambda x, y: filled(x, x.shape, y))
_scalar("replace_nans", "y where x is NaN, else x.", lambda x, y: ops.select(x != x, y, x))
_scalar("step", "1 where x > y, else 0.", lambda x, y: (x > y).astype(x.dtype), y=0.0)
_scalar("log_x", "log(x) / log(y).", lambda x, y: ops.log(x) / float(np.log(y)), Float)
_scalar("_powderivative", "y * x ** (y - 1).", lambda x, y: y * x ** (y - 1), Float)
_comparison("equals_scalar broadcast_equalto", "x = y", ops.equals)
_comparison("notequals_scalar not_scalar not broadcast_notequal", "x ≠ y", ops.not_equals)
_comparison("greaterthan_scalar broadcast_greaterthan", "x > y", ops.greater)
_comparison("greaterthanorequal_scalar broadcast_greaterthanorequal", "x ≥ y", ops.greater_equal)
_comparison("lessthan_scalar broadcast_lessthan", "x < y", ops.less)
_comparison("lessthanorequal_scalar broadcast_lessthanorequal", "x ≤ y", ops.less_equal)
_comparison("eps_scalar eps", "x is within 1e-12 of y", _is_near)


def _logic(name: str) -> None:
    def combine(x: Any, y: Any, false: float = 0) -> Any:
        return getattr(ops, f"boolean_{name}")(x != false, y != false)

    _comparison(f"{name}_scalar", f"x {name} y is other than 0", combine)
    doc = f"Where x {name} y is other than `false`."
    _pairwise(name, doc, combine, Number, "bool", defaults={"false": 0.0})


for _name in ("and", "or", "xor"):
    _logic(_name)


def _relative_error(x: Any, y: Any) -> Any:
    total = abs(x) + abs(y)
    return abs(x - y) / ops.select(total == 0, 1, total)


def _is_far(x: Any, y: Any, threshold: float, least_difference: float = 0) -> Any:
    return ((_relative_error(x, y) > threshold) & (abs(x - y) >= least_difference)).astype(x.dtype)


_pairwise("RelativeError", "|x - y| / (|x| + |y|), or 0 if both are 0.", _relative_error, Float)
for _name, _thresholds, _also in [
    ("BinaryRelativeError", "threshold", ""),
    ("BinaryMinimalRelativeError", "threshold least_difference", " and |x - y| ≥ least_difference"),
]:
    _DOC = f"1 where `RelativeError` is above the threshold{_also}, else 0."
    _pairwise(_name, _DOC, _is_far, Float, defaults={_thresholds: 0.0})


def _replaced(x: Any, y: Any, **condition: Any) -> Any:
    return ops.select(passes(x, **condition), y, x)


_DOC = f"y where x passes a test against a value, else x.\n\n{TESTS_DOC}"
_pairwise("car", _DOC, _replaced, **{**_TESTED, "t": "value _ epsilon test"})


@form(
    Sample(_X, _X[::-1], test=3, value=1),
    doc=f"y where y passes a test, else x. With no y, `new` where x passes.\n\n{TESTS_DOC}",
    shapes=_ALIKE,
    **{**CONDITION, "t": "value new epsilon test"},
)
def cas(x: Real, y: Real = None, *, new: float = 0, **condition: Any) -> Any:
    if y is not None:
        return ops.select(passes(y, **condition), as_dtype_of(y, x.dtype), x)
    is_float = x.dtype in FLOATS
    expect(is_float or _fits(new, x.dtype), "new", f"a whole number that fits x's {x.dtype}", new)
    return ops.select(passes(x, **condition), new if is_float else int(new), x)


@form(Sample(_X, exponent=2.5), Sample(_X, (3,)), shapes=BROADCAST)
def _pow(x: Real, y: Real = None, *, exponent: float | None = None) -> Any:
    """x to the power y, or else to the power of the exponent."""
    expect(y is not None or exponent is not None, "exponent", "a value, or an input y", "none")
    return x**exponent if y is None else ops.pow(x, y)
