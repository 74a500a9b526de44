"""ONNX's operators that name, make, reshape, cut and join tensors."""

from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import pad_widths
from opsreg.core.dtypes import INT64
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports, exports_as, known_dtype, require

_TO_THE_END = np.iinfo(np.int64).max
_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise OpError(f"Constant: expected one attribute, got {len(node.attributes)}")
    ((name, value),) = node.attributes.items()
    dtype = _DTYPES.get(name.removeprefix("value_").removesuffix("s"))
    return node.draft.constant(np.asarray(value, dtype))


@converts("Identity")
def identity(node: OnnxNode) -> Value:
    value: Value = node.inputs[0]
    return value


maps("Flatten", "flatten_2d", axis="axis")
maps("Transpose", "transpose", perm="perm")
maps("Expand", "broadcast_to")
maps("Tile", "tile", since=6)
maps("Shape", "shape_of", start="start", end="end")
maps("Size", "size")
maps("Squeeze", "squeeze", since=13)
maps("Unsqueeze", "expand_dims", since=13)


@exports("transpose", "Transpose")
def export_transpose(node: OpNode) -> Any:
    perm = node["perm"] and [axis % len(node["perm"]) for axis in node["perm"]]
    return node.onnx("Transpose", *node.inputs, perm=perm)


@exports("broadcast_to", "Expand")
@exports("tile", "Tile")
@exports("squeeze", "Squeeze")
@exports("expand_dims", "Unsqueeze")
def export_with_vector(node: OpNode) -> Any:
    x, vector = node.inputs
    op_type = {"broadcast_to": "Expand", "expand_dims": "Unsqueeze"}.get(node.op.name)
    if vector is not None and getattr(vector.spec, "shape", None) == (0,):
        return x  # runtimes disagree on what no axes means
    return node.onnx(op_type or node.op.name.title(), x, node.vector(vector))


@exports("shape_of", "Shape")
def export_shape(node: OpNode) -> Any:
    (x,), start, end = node.inputs, node["start"], node["end"]
    known = node.outputs[0]
    if isinstance(known, TensorSpec) and known.value is not None:
        return node.constant(known.value)
    if node.opset >= 15 or (start, end) == (0, None):
        return node.onnx("Shape", x, start=start or None, end=end)
    return node.onnx("Slice", node.onnx("Shape", x), [start], [_TO_THE_END if end is None else end])


@exports("reshape", "Reshape")
def export_reshape(node: OpNode) -> Any:
    x, shape = node.inputs
    if node["copy_zeros"] or (shape.is_constant and shape.contents.all()):
        return node.onnx("Reshape", x, node.vector(shape))
    # Opset 13 lacks allowzero, and so differs where a size turns out to be 0.
    is_needed = node.opset >= 14 or shape.is_constant
    return node.onnx("Reshape", x, node.vector(shape), allowzero=1 if is_needed else None)


@converts("Reshape")
def reshape(node: OnnxNode) -> Any:
    shape = node.inputs[1] if node.opset >= 5 else node["shape"]
    return node.emit("reshape", node.inputs[0], shape, copy_zeros=not node["allowzero"])


@converts("Squeeze", "Unsqueeze", until=12)
def with_axes_attribute(node: OnnxNode) -> Any:
    op = "squeeze" if node.op_type == "Squeeze" else "expand_dims"
    return node.emit(op, node.inputs[0], node["axes"] or None)


# Concat, Split, Slice and Pad. CenterCropPad runs through its function body.

maps("Pad", "pad", since=11, mode="mode")
exports_as("concat", "Concat", axis="axis")
exports_as("_loose_concat", "Concat", axis="axis")


@converts("Concat", since=4)
def concat(node: OnnxNode) -> Any:
    op = "_loose_concat" if _may_hold_a_placeholder(node) else "concat"
    return node.emit(op, *node.inputs, axis=node["axis"])


def _may_hold_a_placeholder(node: OnnxNode) -> bool:
    """Whether an operand may be empty along the axis, with other sizes that are not the rest's.

    It must be a feed, or else be seen to differ: passes know `concat` alone, so that is the rule.
    """
    known = [x for x in node.inputs if isinstance(x.spec, TensorSpec)]
    if len({x.rank for x in known}) > 1:
        return any(x.spec.size == 0 for x in known)
    if not known or not -known[0].rank <= node["axis"] < known[0].rank:
        return False
    axis = node["axis"] % known[0].rank
    suspects = [x for x in known if not isinstance(x.shape[axis], int) or x.spec.size == 0]
    fed = [x for x in suspects if x.name in node.draft.inputs]
    for other in set(range(known[0].rank)) - {axis}:
        stated = {str(x.shape[other]) for x in known if x.shape[other] is not None}
        if (suspects and len(stated) > 1) or any(x.shape[other] is None for x in fed):
            return True
    return False


@converts("Pad", since=2, until=10)
def pad_by_attributes(node: OnnxNode) -> Any:
    (x,) = node.inputs
    value = node.constant(node["value"], x.dtype)
    return node.emit("pad", x, node["pads"], value, mode=node["mode"])


@exports("pad", "Pad")
def export_pad(node: OpNode) -> Any:
    x, pads, value, axes = node.inputs
    require(node["mode"] != "wrap" or node.opset >= 19, "Pad cannot wrap before opset 19")
    if axes is not None and node.opset < 18:
        given = (TensorSpec(v.shape, v.dtype, value=v.contents) for v in (pads, axes))
        pads, axes = node.constant(pad_widths(TensorSpec(x.shape, x.dtype), *given)), None
    if getattr(pads.spec, "rank", 1) == 2:
        pads = node.constant(pads.contents.T) if pads.is_constant else pads.T
    if getattr(pads.spec, "shape", None) in ((0,), (2, 0)):
        return x
    value = node.scalar(value) if node["mode"] == "constant" else None
    return node.onnx("Pad", x, node.vector(pads), value, node.vector(axes), mode=node["mode"])


@exports("split", "Split")
def export_split(node: OpNode) -> Any:
    (x, sizes), axis, count = node.inputs, node["axis"], len(node.outputs)
    if sizes is None and all(isinstance(spec, TensorSpec) for spec in node.outputs):
        known = [spec.shape[axis] for spec in node.outputs]  # type: ignore[union-attr]
        sizes = node.constant(known) if all(isinstance(dim, int) for dim in known) else None
    counted = sizes is None and (node.opset >= 18 or node["uneven"])
    options = {"axis": axis, "num_outputs": count if counted else None}
    return node.onnx("Split", x, node.vector(sizes), outputs=count, **options)


@converts("Split", since=2)
def split(node: OnnxNode) -> Any:
    sizes = node["split"] or node.input(1)
    if node["num_outputs"] not in (None, node.output_count):
        raise Mismatch("num_outputs", f"{node.output_count}, as the node has", node["num_outputs"])
    if node["num_outputs"] is not None and sizes is not None:
        raise Mismatch("num_outputs", "none, since split is given", node["num_outputs"])
    options = {"parts": node.output_count, "axis": node["axis"], "uneven": node.opset >= 18}
    return node.emit("split", node.inputs[0], sizes, **options)


@converts("Slice")
def strided_slice(node: OnnxNode) -> Any:
    if node.opset < 10:
        (x,), starts, ends = node.inputs, node["starts"], node["ends"]
        return node.emit("strided_slice", x, starts, ends, None, node["axes"])
    x, starts, ends, axes, steps = node.inputs
    return node.emit("strided_slice", x, starts, ends, steps, axes)


@exports("strided_slice", "Slice")
def export_slice(node: OpNode) -> Any:
    x, starts, ends, steps, axes = node.inputs
    if getattr(starts.spec, "shape", None) == (0,):
        return x
    bounds = [node.cast(node.vector(each), INT64) for each in (starts, ends, axes, steps)]
    if ends.is_constant and steps is not None and steps.is_constant:
        # ONNX Runtime reads the largest integers as the far end, whichever way the slice goes.
        last = ends.contents.ravel().astype(INT64)
        is_misread = (steps.contents.ravel() < 0) & np.isin(last, [2**31 - 1, _TO_THE_END])
        bounds[1] = node.constant(last - is_misread)
    return node.onnx("Slice", x, *bounds)


@exports("space_to_depth", "SpaceToDepth")
def export_space_to_depth(node: OpNode) -> Any:
    (x,), size = node.inputs, node["block_size"]
    if node["mode"] == "DCR" or node.opset >= 28:
        return node.onnx("SpaceToDepth", x, blocksize=size, mode=node["mode"])
    order = np.arange(size * size * x.size(1)).reshape(size * size, -1).T.ravel()
    return node.onnx("Gather", node.onnx("SpaceToDepth", x, blocksize=size), order, axis=1)


@exports("trilu", "Trilu")
def export_trilu(node: OpNode) -> Any:
    x, k = node.inputs
    return node.onnx("Trilu", x, node.scalar(k), upper=node["upper"])


maps("DepthToSpace", "depth_to_space", block_size="blocksize", mode="mode")
maps("SpaceToDepth", "space_to_depth", block_size="blocksize", mode="mode")
maps("ReverseSequence", "reverse_sequence", time_axis="time_axis", batch_axis="batch_axis")
maps("Trilu", "trilu", upper="upper")


maps("Range", "range")
maps("EyeLike", "eye_like", k="k", dtype="dtype")


@exports("range", "Range")
def export_range(node: OpNode) -> Any:
    return node.onnx("Range", *map(node.scalar, node.inputs))


@exports("fill", "ConstantOfShape")
def export_fill(node: OpNode) -> Any:
    shape, value = node.inputs
    if value.is_constant and not value.dtype.hasobject:
        return node.onnx("ConstantOfShape", node.vector(shape), value=value.contents.reshape(1))
    return node.onnx("Expand", node.scalar(value), node.vector(shape))


@exports("zeros_like")
@exports("ones_like")
def export_filled_like(node: OpNode) -> Any:
    (x,) = node.inputs
    if known_dtype(x) is not None and x.dtype.hasobject:
        return node.emit("fill", node.shape(x), np.array("", object))
    return node.emit("fill", node.shape(x), node.number_like(node.op.name == "ones_like", x))


@exports("band_mask")
def export_band_mask(node: OpNode) -> Any:
    (shape,), lowest, highest = node.inputs, node["lowest"], node["highest"]
    rows, columns = (
        node.onnx("Range", 0, node.emit("gather", shape, np.array(at)), 1) for at in (-2, -1)
    )
    offsets = columns - node.emit("expand_dims", rows, [1])
    low, high = (
        -_TO_THE_END if lowest is None else lowest,
        _TO_THE_END if highest is None else highest,
    )
    inside = (offsets >= np.int64(low)) & (offsets <= np.int64(high))
    return node.emit("broadcast_to", node.cast(inside, node["dtype"]), shape)


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Any:
    return node.emit("fill", *node.inputs, node.get("value", np.zeros((), np.float32)))


@converts("OneHot")
def one_hot(node: OnnxNode) -> Any:
    return node.emit("one_hot", *node.inputs, axis=node["axis"], from_end=node.opset >= 11)


@exports("one_hot", "OneHot")
def export_one_hot(node: OpNode) -> Any:
    """ONNX Runtime has few of OneHot's combinations of dtypes, but it has int64 throughout."""
    indices, depth, values = node.inputs
    indices, depth = (node.emit("cast", x, dtype=INT64) for x in (indices, depth))
    if not node["from_end"]:
        indices = node.emit("select", indices < 0, node.scalar(depth), indices)
    marks = node.onnx("OneHot", indices, depth, [0, 1], axis=node["axis"])
    return node.onnx("Gather", values, marks)
