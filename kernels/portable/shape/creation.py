"""Constant arrays, ranges and one-hot codes."""

from typing import Any

from opsreg.core.dtypes import FLOAT64, FLOATS, Array
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula import cast, trunc, where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed
from ..pieces import Box, assembled
from ..support import Sizes, output_shape, planned, portable, zeros


@portable()
def zeros_like(xp: Any, x: Array) -> Array:
    return zeros(xp, x.shape, x.dtype)


@portable()
def ones_like(xp: Any, x: Array) -> Array:
    return xp.ones(x.shape, x.dtype)


@planned(shape=output_shape)
def fill(xp: Any, _: Array, value: Array, *, shape: Sizes) -> Array:
    return xp.broadcast_to(value.reshape(()), shape).copy()


@planned("range", y=lambda outputs: outputs[0])
def arange(xp: Any, start: Array, limit: Array, delta: Array, *, y: TensorSpec) -> Array:
    is_float = any(each.dtype in FLOATS for each in (start, limit, delta))
    dtype = xp.float64 if is_float else xp.int64  # uint64 wraps here, and back when it is rounded
    first, step = start.astype(dtype).item(), delta.astype(dtype).item()

    def part(box: Box) -> Array:
        return first + xp.arange(box[0].start, box[0].stop, dtype=dtype) * step

    return assembled(xp, sizes_of(y), y.dtype, 24, part)


@planned()
def eye_like(xp: Any, x: Array, *, k: int) -> Array:
    rows, columns = x.shape
    return xp.arange(columns) == xp.arange(rows)[:, None] + min(max(k, -rows), columns)


@indexed()
def one_hot(
    program: Program, indices: Table, values: Table, axis: int, from_end: bool, **given: Any
) -> Table:
    shape = sizes_of(given["outputs"][0])
    axis %= len(shape)

    def element(*place: Expr) -> Expr:
        # In float64 a huge index stays outside the axis, and NaN matches no place.
        hot = trunc(cast(indices[place[:axis] + place[axis + 1 :]], FLOAT64))
        hot = where(hot < 0, hot + program.number(shape[axis]), hot) if from_end else hot
        hot = cast(where(hot >= 0, hot, -1), program.index_dtype)
        return values.get([1], values[0], when=hot == place[axis])

    return program.computed(shape, values.dtype, element)
