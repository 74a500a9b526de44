"""Division, remainders and powers, where NumPy and CuPy disagree with each other or with C."""

from typing import Any

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Runner
from opsreg.core.registry import builtin_kernel

from .. import formula
from ..conversion import converted
from ..support import in_float64, portable, sum_to_shape


def _alike(*arrays: Array) -> list[Array]:
    dtype = compute_dtype(*(array.dtype for array in arrays))
    return [array.astype(dtype, copy=False) for array in arrays]


def _require_nonzero(x: Array, y: Array) -> None:
    if x.size and not y.all():
        raise Mismatch("y", "an integer divisor other than 0", 0)


def _truncated_quotient(xp: Any, x: Array, y: Array) -> Array:
    x, y = _alike(x, y)
    _require_nonzero(x, y)
    if x.dtype.kind == "u":
        return x // y
    # As unsigned numbers, even the lowest integer has a magnitude.
    unsigned = f"u{x.itemsize}"
    magnitude = (abs(x).astype(unsigned) // abs(y).astype(unsigned)).astype(x.dtype)
    return xp.where((x < 0) == (y < 0), magnitude, -magnitude)


_INTEGER_DIVISION = function_kernel(PORTABLE, _truncated_quotient, rounds=True)


def _bind_divide(call: Call, device: Device) -> Runner | None:
    kernel = formula.KERNEL if call.outputs[0].dtype in FLOATS else _INTEGER_DIVISION
    return kernel.bind(call, device)


builtin_kernel("divide", attrs.evolve(formula.KERNEL, bind=_bind_divide))


@portable()
def fmod(xp: Any, x: Array, y: Array) -> Array:
    x, y = _alike(x, y)
    if x.dtype in FLOATS:
        return xp.fmod(x, y)
    return x - _truncated_quotient(xp, x, y) * y  # CuPy's fmod takes integers through float64


@portable()
def floormod(xp: Any, x: Array, y: Array) -> Array:
    x, y = _alike(x, y)
    remainder = fmod(xp, x, y)
    remainder = xp.where((remainder != 0) & ((x < 0) != (y < 0)), remainder + y, remainder)
    return xp.copysign(remainder, y) if x.dtype in FLOATS else remainder


def _remainder_gradients(xp: Any, x: Array, y: Array, g: Array, modulo: Any) -> tuple[Array, Array]:
    x, y, g = in_float64(x), in_float64(y), in_float64(g)
    # Rounding x / y itself could land on the wrong side of a whole number.
    quotient = xp.rint((x - modulo(xp, x, y)) / y)
    return sum_to_shape(g, x.shape), sum_to_shape(-quotient * g, y.shape)


@portable()
def fmod_bp(xp: Any, x: Array, y: Array, g: Array) -> tuple[Array, Array]:
    return _remainder_gradients(xp, x, y, g, fmod)


@portable()
def floormod_bp(xp: Any, x: Array, y: Array, g: Array) -> tuple[Array, Array]:
    return _remainder_gradients(xp, x, y, g, floormod)


def _integer_power(xp: Any, x: Array, y: Array) -> Array:
    if y.dtype.kind == "i" and ((x == 0) & (y < 0)).any():
        raise Mismatch("y", "no negative power of the integer 0", int(y.min()))
    # The low bits of a product do not depend on the factors' signs or on their higher bits.
    power = xp.power(x.astype(np.uint64), abs(y).astype(f"u{y.itemsize}").astype(np.uint64))
    return (power * ((y >= 0) | (abs(x) == 1))).astype(x.dtype)


def _float_power(xp: Any, x: Array, y: Array) -> Array:
    power = xp.power(x, y)
    if xp is np and (y == 0.5).any():  # NumPy may take a square root, which differs at -infinity
        return np.where(y == 0.5, np.where(x == -np.inf, np.inf, abs(power)), power)
    return power


@portable("pow")
def power(xp: Any, x: Array, y: Array) -> Array:
    if x.dtype not in FLOATS and y.dtype not in FLOATS:
        return _integer_power(xp, x, y)
    if x.dtype == y.dtype:
        return _float_power(xp, *_alike(x, y))
    wide = _float_power(xp, in_float64(x), in_float64(y))
    if x.dtype not in FLOATS:
        # A GPU's pow may fall just short of a whole result, which truncation would magnify.
        nearest = xp.rint(wide)
        wide = xp.where(abs(wide - nearest) <= 2.0**-51 * abs(wide), nearest, wide)
    return converted(xp, wide, x.dtype)


@portable()
def pow_bp(xp: Any, x: Array, y: Array, g: Array) -> tuple[Array, Array]:
    x, y, g = in_float64(x), in_float64(y), in_float64(g)
    # x**0 and 0**y are flat, though the formulas give 0 times infinity there.
    dx = xp.where(y == 0, 0.0, y * _float_power(xp, x, y - 1))
    dy = xp.where((x == 0) & (y >= 0), 0.0, _float_power(xp, x, y) * xp.log(x))
    return sum_to_shape(dx * g, x.shape), sum_to_shape(dy * g, y.shape)
