"""Division, remainders and powers of integers, where NumPy, CuPy and C disagree."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.formula.specialising import is_covered

from .. import formula
from ..conversion import converted
from ..support import in_float64


def _promoted(*arrays: Array) -> list[Array]:
    dtype = compute_dtype(*(array.dtype for array in arrays))
    return [array.astype(dtype, copy=False) for array in arrays]


def _require_nonzero(x: Array, y: Array) -> None:
    if x.size and not y.all():
        raise Mismatch("y", "an integer divisor other than 0", 0)


def _truncated_quotient(xp: Any, x: Array, y: Array) -> Array:
    x, y = _promoted(x, y)
    _require_nonzero(x, y)
    if x.dtype.kind == "u":
        return x // y
    # As unsigned numbers, even the lowest integer has a magnitude.
    unsigned = f"u{x.itemsize}"
    magnitude = (abs(x).astype(unsigned) // abs(y).astype(unsigned)).astype(x.dtype)
    return xp.where((x < 0) == (y < 0), magnitude, -magnitude)


def _fmod(xp: Any, x: Array, y: Array) -> Array:
    x, y = _promoted(x, y)
    return x - _truncated_quotient(xp, x, y) * y  # CuPy's fmod takes integers through float64


def _floormod(xp: Any, x: Array, y: Array) -> Array:
    if xp is np:
        _require_nonzero(x, y)
        return np.remainder(*_promoted(x, y))
    remainder = _fmod(xp, x, y)
    return xp.where((remainder != 0) & ((x < 0) != (y < 0)), remainder + y, remainder)


def _integer_power(xp: Any, x: Array, y: Array) -> Array:
    if y.dtype.kind == "i" and ((x == 0) & (y < 0)).any():
        raise Mismatch("y", "no negative power of the integer 0", int(y.min()))
    # The low bits of a product do not depend on the factors' signs or on their higher bits.
    power = xp.power(x.astype(np.uint64), abs(y).astype(f"u{y.itemsize}").astype(np.uint64))
    return (power * ((y >= 0) | (abs(x) == 1))).astype(x.dtype)


def _power(xp: Any, x: Array, y: Array) -> Array:
    if x.dtype not in FLOATS and y.dtype not in FLOATS:
        return _integer_power(xp, x, y)
    wide = xp.power(in_float64(x), in_float64(y))
    if x.dtype not in FLOATS:
        # A GPU's pow may fall just short of a whole result, which truncation would magnify.
        nearest = xp.rint(wide)
        wide = xp.where(abs(wide - nearest) <= 2.0**-51 * abs(wide), nearest, wide)
    return converted(xp, wide, x.dtype)


def _register_for_integers(op: str, function: Callable[..., Array]) -> None:
    own = function_kernel(PORTABLE, function, rounds=True)

    def bind(call: Call, device: Device) -> Runner | None:
        return (formula.KERNEL if is_covered(call) else own).bind(call, device)

    builtin_kernel(op, attrs.evolve(formula.KERNEL, bind=bind))


_register_for_integers("divide", _truncated_quotient)
_register_for_integers("fmod", _fmod)
_register_for_integers("floormod", _floormod)
_register_for_integers("pow", _power)
