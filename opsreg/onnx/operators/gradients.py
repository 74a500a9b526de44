"""The gradients of primitives, for which ONNX has no operators.

Those of formulas and definitions are derived, and need nothing here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, INT64, compute_dtype
from opsreg.core.rules import normal_axes
from opsreg.graph.draft import Value
from opsreg.onnx.forms import OpNode, exports


def _zeros(node: OpNode, shape: Value, like: Value) -> Any:
    return node.emit("fill", shape, node.number_like(0, like))


def _widened(node: OpNode, g: Value) -> Any:
    """Sums of 16-bit floats are rounded once."""
    return node.cast(g, compute_dtype(g.dtype))


def added_at(node: OpNode, places: Value, g: Value, x: Value) -> Any:
    """Zeros like `x`, with each element of `g` added at its place in the flattened array."""
    g = _widened(node, g)
    flat = _zeros(node, node.vector(node.emit("size", x)), g)
    places, g = node.reshape(places, [-1]), node.reshape(g, [-1])
    return node.reshape_like(node.emit("scatter_elements", flat, places, g, reduction="add"), x)


def _places(node: OpNode, x: Value) -> Any:
    """The place of each element in the flattened array."""
    return node.reshape_like(node.onnx("Range", 0, node.emit("size", x), 1), x)


@exports("gather_elements_bp")
@exports("gather_nd_bp")
@exports("strided_slice_bp")
@exports("tile_bp")
def movement_gradient(node: OpNode) -> Any:
    """The op moves the places of x as it moved the elements, which says where each came from."""
    x, *others, g = node.inputs
    assert node.op.gradient_of is not None
    sources = node.emit(node.op.gradient_of, _places(node, x), *others, **node.attributes)
    return added_at(node, sources, g, x)


@exports("pad_bp")
def pad_gradient(node: OpNode) -> Any:
    x, pads, value, axes, g = node.inputs
    sources = node.emit("pad", _places(node, x), pads, np.array(-1), axes, mode=node["mode"])
    is_border = sources < 0
    dx = added_at(node, sources, node.emit("select", is_border, 0.0, g), x)
    if value is None:
        return dx
    border = node.emit("reduce_sum", node.emit("select", is_border, g, 0.0))
    return dx, node.reshape_like(border, value)


@exports("gather_bp")
def gather_gradient(node: OpNode) -> Any:
    """Unlike `movement_gradient`, it makes no index for each element of a large table."""
    x, indices, g = node.inputs
    axis, count = node["axis"] % x.rank, node.vector(node.emit("size", indices))
    shape = node.joined(node.shape(x, 0, axis), count, node.shape(x, axis + 1))
    g = node.reshape(_widened(node, g), shape)
    places = node.reshape(indices, [1] * axis, count, [1] * (x.rank - axis - 1))
    zeros, places = _zeros(node, node.shape(x), g), node.onnx("Expand", places, shape)
    return node.emit("scatter_elements", zeros, places, g, axis=axis, reduction="add")


@exports("reshape_bp")
@exports("flatten_2d_bp")
@exports("squeeze_bp")
@exports("expand_dims_bp")
def reshape_gradient(node: OpNode) -> Any:
    return node.reshape_like(node.inputs[-1], node.inputs[0])


@exports("transpose_bp")
def transpose_gradient(node: OpNode) -> Any:
    perm = node["perm"] and np.argsort(np.mod(node["perm"], len(node["perm"]))).tolist()
    return node.emit("transpose", node.inputs[1], perm=perm)


@exports("broadcast_to_bp")
def broadcast_gradient(node: OpNode) -> Any:
    x, _, g = node.inputs
    return node.summed_to(g, x)


@exports("concat_bp")
@exports("_loose_concat_bp")
def concat_gradient(node: OpNode) -> Any:
    *parts, g = node.inputs
    axis = node["axis"] % g.rank
    sizes = node.joined(*(node.shape(x, axis, axis + 1) for x in parts))
    return node.onnx("Split", g, sizes, axis=axis, outputs=len(parts))


@exports("split_bp")
def split_gradient(node: OpNode) -> Any:
    return node.emit("concat", *node.inputs[2:], axis=node["axis"])


@exports("depth_to_space_bp")
@exports("space_to_depth_bp")
def rearrangement_gradient(node: OpNode) -> Any:
    inverse = "space_to_depth" if node.op.gradient_of == "depth_to_space" else "depth_to_space"
    return node.emit(inverse, node.inputs[1], **node.attributes)


@exports("trilu_bp")
def trilu_gradient(node: OpNode) -> Any:
    _, k, g = node.inputs
    return node.emit("trilu", g, k, **node.attributes)


@exports("cumsum_bp")
def cumsum_gradient(node: OpNode) -> Any:
    _, axis, g = node.inputs
    return node.emit("cumsum", g, axis, **{**node.attributes, "reverse": not node["reverse"]})


@exports("cast_bp")
@exports("_as_stored_bp")
def cast_gradient(node: OpNode) -> Any:
    x, g = node.inputs
    return g if x.dtype in FLOATS and node["dtype"] in FLOATS else node.emit("zeros_like", g)


@exports("select_bp")
def select_gradient(node: OpNode) -> Any:
    condition, x, y, g = node.inputs
    dx, dy = node.emit("select", condition, g, 0.0), node.emit("select", condition, 0.0, g)
    return node.summed_to(dx, x), node.summed_to(dy, y)


@exports("matmul_bp")
def matmul_gradient(node: OpNode) -> Any:
    x, y, g = node.inputs
    flip_x, flip_y = node["transpose_x"] and x.rank > 1, node["transpose_y"] and y.rank > 1
    if node["transpose_z"] and min(x.rank, y.rank) > 1:
        g = node.emit("transpose", g, perm=(*range(g.rank - 2), -1, -2))
    # A vector becomes a row of x or a column of y.
    a, b = x, y
    if y.rank == 1:
        b, g = node.emit("expand_dims", y, [-1]), node.emit("expand_dims", g, [-1])
    if x.rank == 1:
        a, g = node.emit("expand_dims", x, [0]), node.emit("expand_dims", g, [-2])

    def product(left: Value, right: Value, flips: Sequence[bool]) -> Any:
        flags = dict(zip(("transpose_x", "transpose_y", "transpose_z"), flips, strict=True))
        return node.emit("matmul", left, right, alpha=node["alpha"], **flags)

    da = node.summed_to(product(g, b, (False, not flip_y, flip_x)), a)
    if b.rank == 2 and a.rank > 2 and not flip_x:  # one product, with no gradient for each batch
        a, g = (node.emit("flatten_2d", each, axis=-1) for each in (a, g))
    db = node.summed_to(product(a, g, (not flip_x, False, flip_y)), b)
    return [dv if v.rank > 1 else node.reshape_like(dv, v) for dv, v in ((da, x), (db, y))]


def _reduced(node: OpNode) -> tuple[Value, tuple[int, ...], Value]:
    """The input of a reduction, its axes, and the upstream gradient with those axes kept."""
    x, axes_input, g = node.inputs
    given = () if axes_input is None else tuple(axes_input.contents.ravel().tolist())
    axes = normal_axes(given or (range(x.rank) if node["axes"] is None else node["axes"]), x.rank)
    return x, axes, g if node["keepdims"] else node.emit("expand_dims", g, np.array(axes, INT64))


@exports("reduce_sum_bp")
def sum_gradient(node: OpNode) -> Any:
    x, _, g = _reduced(node)
    return node.emit("broadcast_to", g, node.shape(x))


@exports("reduce_mean_bp")
def mean_gradient(node: OpNode) -> Any:
    x, axes, g = _reduced(node)
    count = node.emit("reduce_prod", node.emit("gather", node.shape(x), np.array(axes, INT64)))
    g = _widened(node, g)
    return node.emit("broadcast_to", g / node.cast(count, g.dtype), node.shape(x))


@exports("reduce_max_bp")
@exports("reduce_min_bp")
def extreme_gradient(node: OpNode) -> Any:
    x, axes, g = _reduced(node)
    assert node.op.gradient_of is not None
    is_chosen = node.emit("equals", x, node.emit(node.op.gradient_of, x, axes=axes, keepdims=True))
    g = _widened(node, g)
    ties = node.emit("reduce_sum", node.cast(is_chosen, g.dtype), axes=axes, keepdims=True)
    return node.emit("select", is_chosen, g / ties, 0.0)


@exports("reduce_prod_bp")
def product_gradient(node: OpNode) -> Any:
    """The product of the others, also where one element is 0."""
    x, axes, g = _reduced(node)
    x = _widened(node, x)
    is_zero = node.emit("equals", x, 0.0)
    factors, zero = node.emit("select", is_zero, 1.0, x), node.cast(is_zero, x.dtype)
    other_zeros = node.emit("reduce_sum", zero, axes=axes, keepdims=True) - zero
    others = node.emit("reduce_prod", factors, axes=axes, keepdims=True) / factors
    return node.emit("select", (other_zeros > 0) | node.emit("equals", g, 0.0), 0.0, g * others)
