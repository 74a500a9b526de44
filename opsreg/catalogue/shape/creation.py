"""Ops that make an array from a few numbers, or from the shape of another."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import one_number
from opsreg.catalogue.composing import Tensor, at_least_as_wide, total_like
from opsreg.catalogue.host_inputs import host_integers, of_shape, shape_valid, single
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.dtypes import (
    EVERY_DTYPE,
    FLOATS,
    NUMBERS,
    REALS,
    STRINGS,
    as_dtypes,
    compute_dtype,
    promote,
)
from opsreg.core.rules import normal_axis
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("creation")

for _name, _doc, _dtypes in (
    ("zeros", "Zeros, or empty strings,", EVERY_DTYPE),
    ("ones", "Ones", as_dtypes(name for name in EVERY_DTYPE.names if name not in STRINGS)),
):
    family.declare(
        f"{_name}_like",
        f"{_doc} in the shape and dtype of x.",
        synonyms=[f"{_name}_as"],
        inputs=[Input("x", _dtypes)],
        samples=[Sample((2, 3)), Sample(())],
        **LIKE_X,
    )

family.declare(
    "fill",
    "An array of the given shape with `value` everywhere.",
    inputs=[host_integers("shape"), Input("value", EVERY_DTYPE)],
    dtype_of={"y": "value"},
    constraints=[shape_valid, one_number("value")],
    infer=lambda shape, value: of_shape(shape, value.dtype),
    gradient_rule=lambda shape, value, g: total_like(g, value),
    samples=[Sample(np.array([2, 3]), ()), Sample(np.array([], np.int64), (1,))],
)


def _step_count(start: TensorSpec, limit: TensorSpec, delta: TensorSpec) -> int:
    given = {"start": start, "limit": limit, "delta": delta}
    first, last, step = (single(spec, name) for name, spec in given.items())
    if delta.contents.item() == 0:
        raise Mismatch("delta", "a step other than 0", 0)
    dtype = compute_dtype(start.dtype, limit.dtype, delta.dtype)
    if dtype not in FLOATS:
        return max(-((first - last) // step), 0)
    # In the values' own precision, so that 0 to 0.3 by 0.1 stops short of 0.3.
    a, b, d = (spec.contents.astype(dtype).reshape(()) for spec in given.values())
    with np.errstate(all="ignore"):
        steps = (b - a) / d if np.isfinite(b - a) else b / d - a / d
    if not steps < 2**63:
        raise Mismatch("delta", "fewer than 2**63 steps from start to limit", steps)
    return math.ceil(max(steps, 0))


def steps_are_countable(start: TensorSpec, limit: TensorSpec, delta: TensorSpec) -> None:
    """start, limit and delta are single finite numbers, and delta is not 0."""
    _step_count(start, limit, delta)


def _ranged(start: TensorSpec, limit: TensorSpec, delta: TensorSpec) -> TensorSpec:
    is_known = all(spec.value is not None for spec in (start, limit, delta))
    count = _step_count(start, limit, delta) if is_known else None
    return TensorSpec((count,), promote(start.dtype, limit.dtype, delta.dtype))


family.declare(
    "range",
    "start + i * delta for i = 0, 1, 2 ..., stopping short of limit.",
    inputs=[Input(name, REALS, host=True) for name in ("start", "limit", "delta")],
    dtype_of={"y": "start limit delta"},
    constraints=[steps_are_countable],
    infer=_ranged,
    samples=[
        Sample(np.array(1.0), np.array(8.0), np.array(1.5)),
        Sample(np.array(10), np.array(-4), np.array(-3)),
        Sample(np.array(3.0), np.array(1.0), np.array(1.0)),
        Sample(np.array(0), np.array(4), np.array(0), violates="steps_are_countable"),
    ],
)


family.declare(
    "eye_like",
    "A matrix in the shape of x, with ones at [i, i + k] and zeros elsewhere.",
    inputs=[Input("x", NUMBERS)],
    outputs=[Output("y", NUMBERS)],
    attributes=[
        Attribute("k", "int", 0),
        Attribute("dtype", "dtype", None, "That of x unless given."),
    ],
    shapes={"x": "rows columns", "y": "rows columns"},
    dtype_of={"y": "dtype x"},
    samples=[Sample((3, 4)), Sample((4, 3), k=-2, dtype="int32")],
)


def new_axis_valid(indices: TensorSpec, depth: TensorSpec, axis: int) -> None:
    """axis is an axis of the result, and depth is a size."""
    normal_axis(axis, indices.rank + 1)
    if (size := single(depth, "depth")) < 0:
        raise Mismatch("depth", "0 or more", size)


def _one_hot(indices: TensorSpec, depth: TensorSpec, values: TensorSpec, axis: int) -> TensorSpec:
    shape = list(indices.shape)
    shape.insert(axis % (indices.rank + 1), None if depth.value is None else single(depth, "depth"))
    return TensorSpec(shape, values.dtype)


def _one_hot_gradient(
    indices: Tensor, depth: Tensor, values: Tensor, g: Tensor, **placing: Any
) -> tuple[None, Tensor]:
    """An index is truncated, so it has no slope."""
    marks = ops.one_hot(indices, depth, np.array([0, 1]), **placing)
    g = at_least_as_wide(g, values)
    return None, ops.concat(*(ops.reduce_sum(ops.select(marks == n, g, 0))[None] for n in (0, 1)))


family.declare(
    "one_hot",
    """A new axis of size `depth`, with `values[1]` at each index and `values[0]` elsewhere.

    An index outside the axis marks no place. Floats are truncated.
    """,
    inputs=[
        Input("indices", REALS),
        Input("depth", REALS, host=True),
        Input("values", EVERY_DTYPE),
    ],
    shapes={"values": "2"},
    dtype_of={"y": "values"},
    attributes=[
        Attribute("axis", "axis", -1),
        Attribute("from_end", "bool", True, "Count a negative index from the end."),
    ],
    constraints=[new_axis_valid],
    infer=_one_hot,
    gradient_rule=_one_hot_gradient,
    samples=[
        Sample(np.array([[0, 2], [-1, 7]]), np.array(3), (2,)),
        Sample(np.array([1, -2, 0]), np.array([4]), (2,), axis=0, from_end=False),
    ],
)
