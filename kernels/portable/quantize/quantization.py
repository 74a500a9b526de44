"""Linear quantization."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import (
    FLOAT64,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    DType,
    as_dtype,
    compute_dtype,
    name_of,
)
from opsreg.formula import bitwise_and, bitwise_or, cast, clip, minimum, rint, where
from opsreg.formula.expr import Expr, Operand, as_number
from opsreg.formula.indexed import Table

from ..axes import around
from ..conversion import decoded, integer_limits
from ..indexed import indexed

_BYTE = as_dtype("uint8")


def _planes(x: Table, scale: Table, axis: int) -> Table:
    """x as (outer, size, inner), around the axis that its scale varies along."""
    return x.reshaped(*((1, 1, x.size) if scale.size == 1 else around(x.shape, axis)))


def _number(table: Table, place: Sequence[Operand]) -> Expr:
    """An element. One of a dtype narrower than 16 bits is looked up by its byte."""
    if table.dtype not in NARROW_FLOATS and table.dtype not in NARROW_INTEGERS:
        return table[place]
    values = decoded(np, np.arange(256, dtype=_BYTE).view(table.dtype))
    return table.program.constant(values)[table.viewed(_BYTE)[place]]


def _parameter(table: Table, x: Table, place: Sequence[Expr], block_size: int) -> Expr:
    """The scale or the zero point for a place in the planes of x."""
    if table.size == 1 or not block_size:
        return _number(table.reshaped(table.size), [0 if table.size == 1 else place[1]])
    (outer, size, inner), width = x.shape, min(block_size, x.shape[1] or 1)
    block = place[1] // x.program.number(width)
    return _number(table.reshaped(outer, -(-size // width), inner), [place[0], block, place[2]])


def _float_code(x: Expr, dtype: DType, saturate: bool) -> Expr:
    """The byte of the nearest narrow float, as `conversion` gives it."""
    info = importlib.import_module("ml_dtypes").finfo(dtype)
    magnitude, unit = minimum(abs(x), 2 * float(info.max)), as_number(float(info.smallest_normal))
    exponent = as_number(0)
    for step in (16, 8, 4, 2, 1):
        is_above = magnitude >= unit * 2**step
        unit, exponent = unit * where(is_above, 2**step, 1), exponent + where(is_above, step, 0)
    # Counting in units of the last place, a mantissa that rounds up carries into the exponent.
    code = rint(magnitude / unit * 2**info.nmant) + exponent * 2**info.nmant
    largest, nan = np.array([info.max, np.nan]).astype(dtype).view(_BYTE).tolist()
    code = minimum(code, largest + (info.bits == 8 and not saturate))
    is_negative = (x < 0) & (code != 0) if name_of(dtype).endswith("fnuz") else x + 1 / x < 0
    return where(
        x != x, nan, bitwise_or(cast(code, _BYTE), where(is_negative, 2 ** (info.bits - 1), 0))
    )


def _code(steps: Expr, zero_point: Expr | None, dtype: DType, saturate: bool) -> Expr:
    """The code that is `steps` from the zero point, or its byte if its dtype is a narrow one."""
    if dtype in NARROW_FLOATS:
        if zero_point is not None:  # adding 0 would turn -0 into 0
            steps = where(zero_point == 0, steps, steps + zero_point)
        return _float_code(steps, dtype, saturate)
    whole = rint(cast(steps, FLOAT64) if dtype.itemsize == 4 else steps)
    low, high = int(integer_limits(dtype).min), int(integer_limits(dtype).max)
    code = clip(whole if zero_point is None else whole + zero_point, low, high)
    if dtype in NARROW_INTEGERS:
        return bitwise_and(cast(code, "int32"), high - low)
    return code


@indexed()
def quantize_linear(x: Table, scale: Table, zero_point: Table | None, **given: Any) -> Table:
    planes, dtype = _planes(x, scale, given["axis"]), given["outputs"][0].dtype

    def code(*place: Expr) -> Expr:
        divisor, offset = _parameter(scale, planes, place, given["block_size"]), None
        if zero_point is not None:
            offset = _parameter(zero_point, planes, place, given["block_size"])
        own = given["precision"] or (divisor.dtype if divisor.dtype in FLOATS else FLOAT64)
        steps = cast(cast(planes[place], own) / cast(divisor, own), own)
        return _code(steps, offset, dtype, given["saturate"])

    if dtype in INTEGERS:
        return x.program.computed(planes.shape, dtype, code).reshaped(*x.shape)
    return x.program.computed(planes.shape, _BYTE, code).reshaped(*x.shape).viewed(dtype)


@indexed()
def dequantize_linear(x: Table, scale: Table, zero_point: Table | None, **given: Any) -> Table:
    planes, dtype = _planes(x, scale, given["axis"]), given["outputs"][0].dtype

    def value(*place: Expr) -> Expr:
        factor = _parameter(scale, planes, place, given["block_size"])
        wide = FLOAT64 if x.dtype.itemsize == 4 else compute_dtype(factor.dtype, dtype)
        centred = cast(_number(planes, place), wide)
        if zero_point is not None:
            centred -= _parameter(zero_point, planes, place, given["block_size"])
        return centred * factor

    return x.program.computed(planes.shape, dtype, value).reshaped(*x.shape)
