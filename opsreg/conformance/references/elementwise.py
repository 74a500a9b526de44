"""References for elementwise ops on integers and booleans, and for those that are no formula."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.conformance.references.table import Refused, Unspecified, moving, reference
from opsreg.core.dtypes import FLOATS, INTEGERS, REALS, Array, DType
from opsreg.core.spec import TensorSpec


def _unbounded(x: Array) -> Array:
    """Integers as Python's, which neither overflow nor pass through floats."""
    return x.astype(object) if x.dtype.kind in "iu" else x


def _wrapped(values: Any, dtype: DType) -> Array:
    """Python's integers with the low bits that `dtype` keeps."""
    if dtype not in INTEGERS:
        return np.asarray(values, dtype if np.asarray(values).dtype.hasobject else None)
    return np.asarray(np.asarray(values, object) % 2**64, np.uint64).astype(dtype)


def _unary(name: str, function: Callable[[Array], Array], *, exact: bool = False) -> None:
    reference(name, exact=exact)(lambda x: function(x))


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    reference(name, exact=True)(lambda x, y: function(x, y))


for _name in ("sin", "cos", "tan", "asin", "acos", "atan"):
    _unary(_name, getattr(np, _name.replace("a", "arc", _name.startswith("a"))))
for _name in ("floor", "ceil", "rint", "abs", "sign", "isnan"):
    _unary(_name, getattr(np, _name), exact=True)
_unary("neg", np.negative, exact=True)
_unary("boolean_not", np.logical_not, exact=True)
_unary("toggle_bits", np.invert, exact=True)

for _name in ("add", "subtract", "multiply", "maximum", "minimum"):
    _binary(_name, getattr(np, _name))
for _name in ("less", "less_equal", "greater", "greater_equal"):
    _binary(_name, getattr(np, _name))
for _name in ("and", "or", "xor"):
    _binary(f"boolean_{_name}", getattr(np, f"logical_{_name}"))
    _binary(f"bitwise_{_name}", getattr(np, f"bitwise_{_name}"))
reference("atan2")(lambda y, x: np.arctan2(y, x))
_binary("equals", np.equal)
_binary("not_equals", np.not_equal)


@reference(exact=True)
def isinf(x: Array, *, negative: bool, positive: bool) -> Array:
    return np.isinf(x) & np.where(x < 0, negative, positive)


@reference(exact=True)
def clip(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


@moving()
def select(condition: Array, x: Array, y: Array, *, like: TensorSpec) -> Array:
    return np.where(condition, x.astype(like.dtype), y.astype(like.dtype))


def _require_divisor(x: Array, y: Array, like: TensorSpec) -> None:
    if like.dtype in INTEGERS and not y.all():
        raise (Refused if x.size else Unspecified)("an integer divisor is 0")


@reference(exact=True)
def floormod(x: Array, y: Array, *, like: TensorSpec) -> Array:
    _require_divisor(x, y, like)
    return np.mod(x, y)


@reference(exact=True)
def fmod(x: Array, y: Array, *, like: TensorSpec) -> Array:
    _require_divisor(x, y, like)
    return np.fmod(x, y)


@reference(exact=True)
def divide(x: Array, y: Array, *, like: TensorSpec) -> Array:
    _require_divisor(x, y, like)
    return (x - np.fmod(x, y)) // y if like.dtype in INTEGERS else x / y


def _integer_power(base: int, exponent: int) -> int:
    if exponent >= 0:
        return pow(base, exponent, 2**64)
    if base == 0:
        raise Refused("0 to a negative power")
    return int(base ** (exponent % 2)) if abs(base) == 1 else 0


@reference("pow")
def power(x: Array, y: Array) -> Array:
    if x.dtype not in INTEGERS:
        return x**y
    if y.dtype not in INTEGERS:
        raise NotImplementedError
    return _wrapped(np.frompyfunc(_integer_power, 2, 1)(_unbounded(x), _unbounded(y)), x.dtype)


def _shift_counts(y: Array) -> Array:
    return _unbounded(np.asarray(np.where((y < 0) | (y > 64), 64, y)))


@reference(exact=True)
def shift_bits(x: Array, y: Array) -> Array:
    return _wrapped(_unbounded(x) << _shift_counts(y), x.dtype)


@reference(exact=True)
def rshift_bits(x: Array, y: Array) -> Array:
    return _wrapped(_unbounded(x) >> _shift_counts(y), x.dtype)


@moving()
def bitcast(x: Array, *, dtype: DType) -> Array:
    if x.dtype not in REALS or dtype not in REALS:
        raise NotImplementedError
    return np.frombuffer(x.tobytes(), dtype).reshape(x.shape)


@reference(exact=True, native=True)
def cast(x: Array, *, dtype: DType, saturate: bool, round_mode: str) -> Array:
    """`saturate` and `round_mode` concern only float8, which this leaves out."""
    if x.dtype not in REALS + "bool" or dtype not in REALS + "bool":
        raise NotImplementedError
    if dtype in FLOATS or x.dtype not in FLOATS:
        return x.astype(np.float64 if dtype in FLOATS else dtype)
    x = x.astype(np.float64)
    if dtype not in INTEGERS:
        return x != 0
    limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    whole = np.frompyfunc(lambda each: min(max(int(each), limits.min), limits.max), 1, 1)
    return _wrapped(whole(np.nan_to_num(x)), dtype)
