"""Ops that pick elements by index or by condition.

An index may be negative, to count from the end. One outside its axis is an error.
"""

import math

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import (
    axis_or_none_in_range,
    indexed_slices,
    indices_fit_inside,
    require_index_tuples,
)
from opsreg.catalogue.composing import (
    Tensor,
    added_along,
    added_at,
    filled,
    places_in,
    positions,
    recorded,
    widened,
)
from opsreg.catalogue.signatures import COMPLEX, INDICES, SORTABLE, X
from opsreg.core.dtypes import INT64
from opsreg.core.rules import axis_in_range, shapes_differ, with_dim
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("indexing")

family.declare(
    "gather",
    """The slices of x at `indices` along an axis, as `numpy.take` gives them.

    A negative index counts from the end. One outside the axis is an error.
    """,
    inputs=[X, INDICES],
    dtype_of={"y": "x"},
    attributes=[Attribute("axis", "axis", 0, position="i0")],
    constraints=[axis_in_range()],
    infer=lambda x, indices, axis: TensorSpec(with_dim(x.shape, axis, *indices.shape), x.dtype),
    gradient=True,
    gradient_rule=lambda x, indices, g, axis: added_along(g, indices, x.shape, axis),
    samples=[
        Sample((4, 3), np.array([3, 0, -1])),
        Sample((2, 3, 2), np.array([[0, 2], [2, -2]], np.int32), axis=-2),
        Sample((5,), np.array(-2)),
        Sample((2, 3), np.array([], INT64), axis=1),
        Sample((2, 3), np.array([0]), axis=2, violates="axis_in_range"),
    ],
)


def _elements_gradient(x: Tensor, indices: Tensor, g: Tensor, *, axis: int) -> Tensor:
    (g,) = widened(g)
    zeros = filled(g, list(x.shape), 0)
    return ops.scatter_elements(zeros, indices, g, axis=axis, reduction="add")


family.declare(
    "gather_elements",
    "For each place in `indices`, x at that place but with the index as its position on `axis`.",
    inputs=[X, INDICES],
    dtype_of={"y": "x"},
    attributes=[Attribute("axis", "axis", 0)],
    constraints=[axis_in_range(), indices_fit_inside],
    shapes={"indices": "*shape", "y": "*shape"},
    gradient=True,
    gradient_rule=_elements_gradient,
    samples=[
        Sample((3, 3), np.array([[2, 0], [-1, 1]])),
        Sample((2, 2), np.array([[0, 0, 1], [1, -2, 0]], np.int32), axis=-1),
        Sample((2,), np.array([0]), axis=1, violates="axis_in_range"),
        Sample((2, 1), np.array([[0, 1]]), violates="indices_fit_inside"),
    ],
)


def tuples_fit(x: TensorSpec, indices: TensorSpec, batch_dims: int) -> None:
    """x and indices start with the same batch axes, and x has an axis for each index of a tuple."""
    if batch_dims and not 0 < batch_dims < min(x.rank, indices.rank):
        raise Mismatch("batch_dims", "0 or more, and below the ranks of x and indices", batch_dims)
    if shapes_differ(x.shape[:batch_dims], indices.shape[:batch_dims]):
        expected = f"the batch axes {x.shape[:batch_dims]} of x"
        raise Mismatch("indices", expected, f"shape {indices.shape}")
    require_index_tuples(x.shape[batch_dims:], indices)


def _gathered(x: TensorSpec, indices: TensorSpec, batch_dims: int) -> TensorSpec:
    return TensorSpec(indexed_slices(x.shape[batch_dims:], indices), x.dtype)


def _tuples_gradient(x: Tensor, indices: Tensor, g: Tensor, *, batch_dims: int) -> Tensor:
    """As a gather of rows, from x as a matrix."""
    depth = batch_dims + indices.shape[-1]
    rows = ops.gather_nd(places_in(x, x.shape[:depth]), indices, batch_dims=batch_dims)
    matrix = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    g = ops.reshape(g, [*rows.shape, matrix[1]])
    return ops.reshape(ops.gather_bp(ops.reshape(x, list(matrix)), rows, g), list(x.shape))


family.declare(
    "gather_nd",
    """The elements or slices of x at the index tuples along the last axis of `indices`.

    The first `batch_dims` axes are shared, and the tuples index the axes after them.
    """,
    inputs=[X, INDICES],
    dtype_of={"y": "x"},
    attributes=[Attribute("batch_dims", "int", 0)],
    constraints=[tuples_fit],
    infer=_gathered,
    gradient=True,
    gradient_rule=_tuples_gradient,
    samples=[
        Sample((3, 4), np.array([[0, 1], [-1, 3], [0, 1]])),
        Sample((2, 3, 2), np.array([[[1], [2]], [[-3], [0]]]), batch_dims=1),
        Sample((2, 3), np.array([1, 2])),
        Sample((2,), np.array([[0, 1]]), violates="tuples_fit"),
    ],
)


def _compressed(x: TensorSpec, axis: int | None) -> TensorSpec:
    return TensorSpec((None,) if axis is None else with_dim(x.shape, axis, None), x.dtype)


def _compress_gradient(x: Tensor, condition: Tensor, g: Tensor, *, axis: int | None) -> Tensor:
    places = ops.compress(
        positions(x, math.prod(x.shape) if axis is None else x.shape[axis]), condition
    )
    fits = recorded(g, "equals", places.shape[0], g.shape[axis or 0])
    g = ops.ensure(g, fits, argument="g", expected="a slice for each true condition")
    return added_at(g, places, x) if axis is None else added_along(g, places, x.shape, axis)


family.declare(
    "compress",
    """The slices of x along an axis, or its flattened elements, where `condition` is true.

    What lies past the end of a short condition is dropped.
    """,
    inputs=[X, Input("condition", ["bool"])],
    dtype_of={"y": "x"},
    attributes=[Attribute("axis", "axis", None)],
    shapes={"condition": "_"},
    constraints=[axis_or_none_in_range],
    infer=_compressed,
    gradient_rule=_compress_gradient,
    samples=[
        Sample((2, 3), np.array([False, True, True, False, True])),
        Sample((2, 3), np.array([True, False, True]), axis=-1),
        Sample((2, 3), np.array([True]), axis=2, violates="axis_or_none_in_range"),
    ],
)

family.declare(
    "nonzero",
    "The indices of the elements that are not 0 or empty, in C order: a row for each axis of x.",
    inputs=[Input("x", SORTABLE + COMPLEX)],
    outputs=[Output("indices", ["int64"])],
    shapes=lambda x_rank: {"indices": f"{x_rank} _"},
    samples=[Sample(np.array([[0.0, 2.0, 0.0], [1.0, 0.0, 3.0]])), Sample((4,)), Sample(())],
)
