"""Ops that join and split arrays."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import along, axes_in_range, flat, in_one_dtype, merged_last
from opsreg.catalogue.shape.stacking import dtypes_mix
from opsreg.core.dtypes import EVERY_DTYPE, REALS
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import normal_axes, normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import as_array
from opsreg.nd4j.arguments import C_ORDER, F_ORDER, expect, ints, whole
from opsreg.nd4j.calls import REARRANGEMENTS
from opsreg.nd4j.declaring import form, respell, vjp
from opsreg.nd4j.kinds import Data, Ints, Listed, Positive

_MIXING = Sample(np.ones(2), np.ones(2, np.complex64), violates="dtypes_mix")
_AXIS = Input("axis", REALS, host=True)


def _axis_from_last_input(inputs: list[Any], named: dict[str, Any]) -> None:
    if named.pop("axis_is_input", False) and inputs:
        last = inputs.pop()
        axis = last.contents if isinstance(last, TensorSpec) else as_array(_AXIS, last)
        expect(axis.dtype in _AXIS.dtypes, "axis", "a number", axis.dtype)
        named["axis"] = whole("axis", axis)


@form(
    Sample((2, 3), (2, 1), axis=1),
    _MIXING,
    constraints=[dtypes_mix],
    synonyms="ParallelConcat concat_v2 concatv2",
    b="axis_is_input",
    choices={"axis_is_input": [False]},
    rearrange=_axis_from_last_input,
    gives=EVERY_DTYPE,
)
def concat(*xs: Data, axis: int = 0, axis_is_input: bool = False) -> Any:
    """The arrays joined along an axis. Scalars count as vectors, and empty arrays are skipped.

    With b0, `nd4j.execute` reads the axis from the last input, which in `concat_bp` follows g.
    """
    parts = [x if x.ndim else x[None] for x in xs]
    return ops.concat(*in_one_dtype([x for x in parts if 0 not in x.shape] or parts), axis=axis)


REARRANGEMENTS[vjp(concat)] = _axis_from_last_input


@form(
    Sample((2, 3), (4,), order=F_ORDER),
    _MIXING,
    choices={"order": [C_ORDER, F_ORDER]},
    shapes={"xs": "...", "y": "_"},
    constraints=[dtypes_mix],
)
def flatten(*xs: Data, order: int = C_ORDER) -> Any:
    """The arrays flattened in C order (99) or F order (102), and joined."""
    return ops.concat(*(flat(x if order == C_ORDER else x.T) for x in in_one_dtype(xs)))


respell(__name__, "stack", "stack pack Pack")
respell(__name__, "unstack", "unstack unpack")


@form(Sample((2, 3), (2, 3)), shapes={"xs": "*shape", "y": "_ *shape"})
def parallel_stack(*xs: Data) -> Any:
    """The arrays joined along a new first axis."""
    return ops.stack(*xs)


def _array_before_axis(inputs: list[Any], named: dict[str, Any]) -> None:
    if len(inputs) == 2 and np.size(inputs[0]) == 1 and np.size(inputs[1]) != 1:
        inputs.reverse()


@form(Sample((2, 4), parts=2, axis=1), i="parts axis", outputs="*ys", rearrange=_array_before_axis)
def split(x: Data, axis: int = 0, *, parts: Positive) -> Any:
    """x in equal parts. `nd4j.execute` also takes the inputs as (axis, x)."""
    return ops.split(x, parts=parts, axis=axis)


@form(Sample((2, 5), np.array([2, -1]), axis=1), outputs="*ys")
def split_v(x: Data, sizes: Listed, axis: int = 0) -> Any:
    """x in parts of these sizes, of which one may be -1 for the rest."""
    axis, given = normal_axis(axis, x.ndim), ints(sizes, name="sizes")
    rest = x.shape[axis] - sum(given) - 1
    parts = [rest if size == -1 else size for size in given]
    fits = given.count(-1) <= 1 and min(parts, default=-1) >= 0 and sum(parts) == x.shape[axis]
    expect(fits, "sizes", f"sizes that add up to {x.shape[axis]}, the size of axis {axis}", given)
    return ops.split(x, parts, axis=axis)


@form(Sample((2, 3, 2), axes=(0, 2)), outputs="*ys", constraints=[axes_in_range])
def tear(x: Data, *, axes: Ints) -> Any:
    """The pieces that span these axes: one for each position on the others."""
    spanned = sorted(normal_axes(axes, x.ndim))
    lines = merged_last(x, spanned)
    shape = [math.prod(lines.shape[:-1]), *(x.shape[axis] for axis in spanned)]
    expect(shape[0] > 0, "x", "one piece or more", f"shape {x.shape}")
    return ops.unstack(ops.reshape(lines, shape))


@form(Sample((2,), (3,)), outputs="*grids", gradient=False, shapes={"xs": "..."}, gives=EVERY_DTYPE)
def meshgrid(*xs: Data, swap: bool = True) -> Any:
    """A grid for each flattened input. With `swap`, the first runs along axis 1."""
    axes = [1, 0, *range(2, len(xs))] if swap and len(xs) > 1 else range(len(xs))
    shape = [math.prod(xs[axis].shape) for axis in axes]
    lines = (along(x, axis, len(xs)) for x, axis in zip(xs, axes, strict=True))
    return tuple(ops.broadcast_to(line, shape) for line in lines)
