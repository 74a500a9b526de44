"""Changes of dtype."""

import numpy as np

from opsreg import formula as f
from opsreg.core.dtypes import (
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    NUMBERS,
    STRINGS,
    DType,
    as_dtypes,
    bit_width,
    is_bfloat16,
)
from opsreg.core.kernel import Call
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec
from opsreg.formula.expr import Expr

family = Family("casts")

_NUMBERS = NUMBERS + NARROW_FLOATS + NARROW_INTEGERS
_CASTABLE = _NUMBERS + STRINGS
_BIT_PATTERNS = _NUMBERS + as_dtypes(["complex64", "complex128"])

SATURATE = Attribute(
    "saturate",
    "bool",
    True,
    "Whether a float8 result out of range is the largest number, rather than infinity or NaN.",
)


def _in_dtype(x: TensorSpec, dtype: DType) -> TensorSpec:
    return TensorSpec(x.shape, dtype)


def _is_plain(call: Call) -> bool:
    """64-bit integers would be rounded twice on their way to a bfloat16."""
    source, dtype = call.inputs[0].dtype, call.outputs[0].dtype
    rounds_twice = source in INTEGERS and source.itemsize == 8 and is_bfloat16(dtype)
    return source in NUMBERS and dtype in NUMBERS and not rounds_twice


@family.elementwise(
    covers=_is_plain,
    inputs=[Input("x", _CASTABLE)],
    outputs=[Output("y", _CASTABLE)],
    attributes=[
        Attribute("dtype", "dtype"),
        SATURATE,
        Attribute(
            "round_mode",
            "str",
            "up",
            "How a number is rounded to a power of two, for float8_e8m0fnu alone.",
            choices=["up", "down", "nearest"],
        ),
    ],
    dtype_of={"y": "dtype"},
    infer=_in_dtype,
    derivative=lambda x, dtype, **rounding: int(dtype in FLOATS),
    samples=[
        Sample((2, 3), dtype="float64"),
        Sample(np.array([-3.5, 0.0, 0.75, 100.25]), dtype="int32"),
        Sample(np.array([-200, 0, 77, 70000]), dtype="uint8"),
        Sample(np.array([-200, 0, 77, 70000]), dtype="float16"),
        Sample(np.array([2**40 + 2**32 + 1, -7]), dtype="bfloat16"),
        Sample((5,), dtype="bool"),
    ],
)
def cast(x: Expr, *, dtype: DType, saturate: bool, round_mode: str) -> Expr:
    """x converted to another dtype, alike on every device.

    A float result is rounded once, to nearest even. An integer becomes a narrower one by keeping
    its low bits. A float becomes an integer by truncation, and NaN gives 0. Out of range, it gives
    the nearest integer of 32 or 64 bits, the low bits of that int32 for 8 or 16 bits, and 0 for 2
    or 4 bits, as in ml_dtypes. Strings (dtype object) are written as the shortest plain decimal
    that reads back the same, or as NaN, INF and -INF.
    """
    return f.cast(x, dtype) if dtype in NUMBERS else x


@family.elementwise(
    attributes=[Attribute("dtype", "dtype")], outputs=[Output("y")], infer=_in_dtype
)
def _as_stored(x: Expr, *, dtype: DType) -> Expr:
    """x in a narrower float dtype. Unlike a cast, it is rounded only if it has to be stored."""
    return x


def same_width(x: TensorSpec, dtype: DType) -> None:
    """dtype has as many bits as the dtype of x."""
    if bit_width(dtype) != bit_width(x.dtype):
        expected = f"a dtype of {bit_width(x.dtype)} bits, like {x.dtype}"
        raise Mismatch("dtype", expected, f"{dtype}, of {bit_width(dtype)}")


family.declare(
    "bitcast",
    "The bits of x, read as another dtype of the same width.",
    inputs=[Input("x", _BIT_PATTERNS)],
    outputs=[Output("y", _BIT_PATTERNS)],
    attributes=[Attribute("dtype", "dtype")],
    shapes={"x": "*shape", "y": "*shape"},
    dtype_of={"y": "dtype"},
    constraints=[same_width],
    along=(),
    samples=[
        Sample(np.array([[0, 1 << 30], [-(1 << 30), 1 << 29]], np.int32), dtype="float32"),
        Sample(np.array([-1, 5, -128], np.int8), dtype="uint8"),
    ],
)
