"""Element types, the sets that declarations allow, and how they combine.

ml_dtypes, which supplies bfloat16 and narrower types, takes far longer to import than all of
opsreg. So those types go by name until an array or a caller brings one up.
"""

import importlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.errors import OpError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any
"""A NumPy or CuPy array."""

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_ML_DTYPES_NAME = re.compile(r"bfloat16|float[468]_e\dm\d\w*|u?int[24]")


def as_dtype(value: Any) -> DType:
    """The dtype that `value` names, in native byte order."""
    if isinstance(value, np.dtype) and value.isnative:
        return value
    if value is None:  # NumPy would read this as float64
        raise OpError("expected a dtype, got None")
    if _needs_ml_dtypes(value):
        importlib.import_module("ml_dtypes")
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise OpError(f"expected a dtype, got {value!r}") from None
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _needs_ml_dtypes(value: Any) -> bool:
    return isinstance(value, str) and _ML_DTYPES_NAME.fullmatch(value) is not None


@lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out anew each time."""
    return dtype.name


def is_bfloat16(dtype: DType) -> bool:
    return name_of(dtype) == "bfloat16"


def finfo(dtype: DType) -> Any:
    """`np.finfo`, for the floats of ml_dtypes too."""
    owner = importlib.import_module("ml_dtypes") if _needs_ml_dtypes(name_of(dtype)) else np
    return owner.finfo(dtype)


@attrs.frozen
class DTypes:
    """An ordered set of dtypes. `in` takes a dtype or its name, and `+` joins sets."""

    names: tuple[str, ...]

    def __contains__(self, dtype: Any) -> bool:
        name = dtype if isinstance(dtype, str) else name_of(np.dtype(dtype))
        return name in self.names

    def __iter__(self) -> Iterator[DType]:
        return map(as_dtype, self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: Iterable[Any]) -> "DTypes":
        return DTypes(tuple(dict.fromkeys(self.names + as_dtypes(other).names)))

    def __str__(self) -> str:
        return ", ".join(self.names)


def as_dtypes(values: Any) -> DTypes:
    if isinstance(values, DTypes):
        return values
    given: Iterable[Any] = [values] if isinstance(values, str | type | np.dtype) else values
    return DTypes(tuple(each if _needs_ml_dtypes(each) else as_dtype(each).name for each in given))


FLOATS = as_dtypes(["float16", "bfloat16", "float32", "float64"])
SIGNED = as_dtypes(["int8", "int16", "int32", "int64"])
UNSIGNED = as_dtypes(["uint8", "uint16", "uint32", "uint64"])
INTEGERS = SIGNED + UNSIGNED
REALS = FLOATS + INTEGERS
NUMBERS = REALS + as_dtypes("bool")
"""What a formula can compute with."""
NARROW_FLOATS = as_dtypes(
    [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    + ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
)
NARROW_INTEGERS = as_dtypes(["int2", "uint2", "int4", "uint4"])
STRINGS = as_dtypes("object")
"""Strings are Python `str` in an array of objects, as in ONNX."""
_OTHER_NUMBERS = as_dtypes(["bool", "complex64", "complex128"])
EVERY_DTYPE = REALS + _OTHER_NUMBERS + NARROW_FLOATS + NARROW_INTEGERS + STRINGS
"""For ops that only move elements."""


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
    return FLOAT32 if promoted.itemsize == 2 and promoted in FLOATS else promoted


def bit_width(dtype: DType) -> int:
    """NumPy gives a whole byte to the types that have less."""
    if dtype in NARROW_FLOATS or dtype in NARROW_INTEGERS:
        return int(next(filter(str.isdigit, name_of(dtype))))
    return 8 * dtype.itemsize
