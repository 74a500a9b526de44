"""Element types, the sets that declarations allow, and how they combine."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opsreg.core.errors import OpError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any
"""A NumPy or CuPy array."""

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

FLOATS: tuple[DType, ...] = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
SIGNED: tuple[DType, ...] = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED: tuple[DType, ...] = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = SIGNED + UNSIGNED
REALS = FLOATS + INTEGERS


def as_dtype(value: Any) -> DType:
    """The dtype that `value` names, in native byte order."""
    if value is None:  # NumPy would read this as float64
        raise OpError("expected a dtype, got None")
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise OpError(f"expected a dtype, got {value!r}") from None
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_dtypes(values: Iterable[Any]) -> tuple[DType, ...]:
    return tuple(map(as_dtype, [values] if isinstance(values, str) else values))


def promote(*dtypes: DType) -> DType:
    """The dtype of a result. Floats decide it where there are any; integers follow NumPy."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if not floats:
        return np.result_type(*dtypes)
    if len(floats) == 1:
        return floats.pop()
    return FLOAT64 if FLOAT64 in floats else FLOAT32


def compute_dtype(*dtypes: DType) -> DType:
    """The dtype that arithmetic on these is done in: 16-bit floats compute in float32."""
    promoted = promote(*dtypes)
    return FLOAT32 if promoted in (FLOAT16, BFLOAT16) else promoted
