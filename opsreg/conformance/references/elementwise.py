"""References for elementwise ops on integers, booleans and text, and those that are no formula."""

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


def _exactly(name: str, ufunc: np.ufunc) -> None:
    reference(name, exact=True)(lambda *xs: ufunc(*xs))


for _name in ("floor", "ceil", "rint", "abs", "sign", "isnan", "add", "subtract", "multiply"):
    _exactly(_name, getattr(np, _name))
for _name in ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal"):
    _exactly(_name, getattr(np, _name))
for _name in ("and", "or", "xor"):
    _exactly(f"boolean_{_name}", getattr(np, f"logical_{_name}"))
    _exactly(f"bitwise_{_name}", getattr(np, f"bitwise_{_name}"))
_exactly("neg", np.negative)
_exactly("boolean_not", np.logical_not)
_exactly("toggle_bits", np.invert)
_exactly("equals", np.equal)
_exactly("not_equals", np.not_equal)
reference("atan2")(lambda y, x: np.arctan2(y, x))


@reference(exact=True)
def isinf(x: Array, *, negative: bool, positive: bool) -> Array:
    return np.isinf(x) & np.where(x < 0, negative, positive)


@reference(exact=True)
def clip(x: Array, low: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


@moving()
def select(condition: Array, x: Array, y: Array, *, like: TensorSpec) -> Array:
    return np.where(condition, x.astype(like.dtype), y.astype(like.dtype))


def _divisor(x: Array, y: Array, like: TensorSpec) -> Array:
    if like.dtype in INTEGERS and not y.all():
        raise (Refused if x.size else Unspecified)("an integer divisor is 0")
    return y


@reference(exact=True)
def floormod(x: Array, y: Array, *, like: TensorSpec) -> Array:
    return np.mod(x, _divisor(x, y, like))


@reference(exact=True)
def fmod(x: Array, y: Array, *, like: TensorSpec) -> Array:
    return np.fmod(x, _divisor(x, y, like))


@reference(exact=True)
def divide(x: Array, y: Array, *, like: TensorSpec) -> Array:
    return (x - fmod(x, y, like=like)) // y if like.dtype in INTEGERS else x / y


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
def cast(x: Array, *, dtype: DType) -> Array:
    """It leaves out float8, and with that `saturate` and `round_mode`."""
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


@reference(exact=True)
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(np.frompyfunc("{}{}".format, 2, 1)(x, y), object)


@moving()
def label_encode(x: Array, keys: Array, values: Array, default: Array) -> Array:
    def as_key(each: Any) -> Any:
        return each if each == each else None

    places = {as_key(key): place for place, key in enumerate(keys.tolist())}
    found = [places.get(as_key(each), len(keys)) for each in x.ravel().tolist()]
    return np.concatenate([values, default.ravel()])[np.array(found, int)].reshape(x.shape)
