"""ONNX's operators that name, make, reshape, cut, join and index tensors."""

from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import pad_widths
from opsreg.core.dtypes import FLOATS, INT64
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, Spelt, Value, converts, maps, unset
from opsreg.onnx.forms import OpNode, exports, known_dtype, require

_TO_THE_END = np.iinfo(np.int64).max
_DTYPES = {"float": np.float32, "int": np.int64, "string": object}

maps("Flatten", "flatten_2d")
maps("Transpose", "transpose")
maps("Reshape", "reshape", copy_zeros=Spelt("allowzero", {None: True, 0: True, 1: False}))
maps("Expand", "broadcast_to")
maps("Tile", "tile", since=6)
maps("Squeeze", "squeeze", axes=unset("axes", ()))
maps("Unsqueeze", "expand_dims")
maps("Shape", "shape_of")
maps("Size", "size")
maps("Concat", "_loose_concat", since=4)
maps("Concat", "concat", since=4)
maps("Split", "split", since=2, sizes=unset("split", ()))
maps("Slice", "strided_slice")
maps("Pad", "pad", since=2)  # CenterCropPad runs through its function body
maps("DepthToSpace", "depth_to_space", block_size="blocksize")
maps("SpaceToDepth", "space_to_depth", block_size="blocksize")
maps("ReverseSequence", "reverse_sequence")
maps("Trilu", "trilu", scalars=True)
maps("Range", "range", scalars=True)
maps("EyeLike", "eye_like")
maps("ConstantOfShape", "fill")
maps("OneHot", "one_hot")
maps("Gather", "gather")
maps("GatherElements", "gather_elements")
maps("GatherND", "gather_nd")
maps("Compress", "compress")
maps("NonZero", "nonzero")
maps("Scatter", "scatter_elements")
maps("ScatterElements", "scatter_elements")
maps("ScatterND", "scatter_nd_update")


@converts("Constant")
def constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise OpError(f"Constant: expected one attribute, got {len(node.attributes)}")
    ((name, value),) = node.attributes.items()
    dtype = _DTYPES.get(name.removeprefix("value_").removesuffix("s"))
    return node.draft.constant(np.asarray(value, dtype))


@converts("Identity")
def identity(node: OnnxNode) -> Any:
    return node.inputs[0]


@exports("transpose")
def export_transpose(node: OpNode) -> Any:
    return node.mapped(perm=node["perm"] and [axis % len(node["perm"]) for axis in node["perm"]])


@exports("broadcast_to", "tile", "squeeze", "expand_dims")
def export_with_vector(node: OpNode) -> Any:
    """Runtimes disagree on what an empty vector means."""
    x, vector = node.inputs
    is_empty = vector is not None and getattr(vector.spec, "shape", None) == (0,)
    return x if is_empty else node.mapped()


@exports("shape_of")
def export_shape(node: OpNode) -> Any:
    (x,), start, end = node.inputs, node["start"], node["end"]
    known = node.outputs[0]
    if isinstance(known, TensorSpec) and known.value is not None:
        return node.constant(known.value)
    if node.opset >= 15 or (start, end) == (0, None):
        return node.onnx("Shape", x, start=start or None, end=end)
    return node.onnx("Slice", node.onnx("Shape", x), [start], [_TO_THE_END if end is None else end])


@exports("reshape")
def export_reshape(node: OpNode) -> Any:
    shape = node.inputs[1]
    may_hold_zeros = not node["copy_zeros"] and not (shape.is_constant and shape.contents.all())
    # Opset 13 lacks allowzero, and so differs where a size turns out to be 0.
    is_needed = may_hold_zeros and (node.opset >= 14 or shape.is_constant)
    return node.mapped(copy_zeros=None, allowzero=is_needed or None)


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
    return node.mapped(value=node.constant(node["value"], node.inputs[0].dtype))


@exports("pad")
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
    return node.mapped(x, pads, value, axes)


@exports("split")
def export_split(node: OpNode) -> Any:
    (x, sizes), axis, count = node.inputs, node["axis"], len(node.outputs)
    if sizes is None and all(isinstance(spec, TensorSpec) for spec in node.outputs):
        known = [spec.shape[axis] for spec in node.outputs]  # type: ignore[union-attr]
        sizes = node.constant(known) if all(isinstance(dim, int) for dim in known) else None
    counted = sizes is None and (node.opset >= 18 or node["uneven"])
    return node.mapped(x, sizes, parts=None, uneven=None, num_outputs=count if counted else None)


@converts("Split", since=2)
def split(node: OnnxNode) -> Any:
    if node["num_outputs"] not in (None, node.output_count):
        raise Mismatch("num_outputs", f"{node.output_count}, as the node has", node["num_outputs"])
    if node["num_outputs"] is not None and node.input(1) is not None:
        raise Mismatch("num_outputs", "none, since split is given", node["num_outputs"])
    return node.mapped(parts=node.output_count, uneven=node.opset >= 18)


@converts("Slice", since=10)
def strided_slice(node: OnnxNode) -> Any:
    x, starts, ends, axes, steps = node.inputs
    return node.mapped(x, starts, ends, steps, axes)


@exports("strided_slice")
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


@exports("space_to_depth")
def export_space_to_depth(node: OpNode) -> Any:
    (x,), size = node.inputs, node["block_size"]
    if node["mode"] == "DCR" or node.opset >= 28:
        return node.mapped()
    order = np.arange(size * size * x.size(1)).reshape(size * size, -1).T.ravel()
    return node.onnx("Gather", node.mapped(mode=None), order, axis=1)


@exports("fill")
def export_fill(node: OpNode) -> Any:
    shape, value = node.inputs
    if value.is_constant and not value.dtype.hasobject:
        return node.mapped(shape, value=value.contents.reshape(1))
    return node.onnx("Expand", node.scalar(value), node.vector(shape))


@exports("zeros_like", "ones_like")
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
    low = -_TO_THE_END if lowest is None else lowest
    high = _TO_THE_END if highest is None else highest
    inside = (offsets >= np.int64(low)) & (offsets <= np.int64(high))
    return node.emit("broadcast_to", node.cast(inside, node["dtype"]), shape)


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Any:
    return node.mapped(value=node.get("value", np.zeros((), np.float32)))


@converts("OneHot")
def one_hot(node: OnnxNode) -> Any:
    return node.mapped(from_end=node.opset >= 11)


@exports("one_hot")
def export_one_hot(node: OpNode) -> Any:
    """ONNX Runtime has few of OneHot's combinations of dtypes, but it has int64 throughout."""
    indices, depth, values = node.inputs
    indices, depth = (node.emit("cast", x, dtype=INT64) for x in (indices, depth))
    if not node["from_end"]:
        indices = node.emit("select", indices < 0, node.scalar(depth), indices)
    marks = node.onnx("OneHot", indices, depth, [0, 1], axis=node["axis"])
    return node.onnx("Gather", values, marks)


_REDUCTIONS_SINCE = {"none": 11, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


@exports("scatter_elements", "scatter_nd_update")
def export_scatter(node: OpNode) -> Any:
    if node["reduction"] == "mean" and node.opset < 29:
        x, indices, updates = node.inputs
        require(x.dtype in FLOATS, "a scatter has no mean of integers before opset 29")
        adding = {**node.attributes, "reduction": "add"}
        ones = (node.emit("ones_like", x), indices, node.emit("ones_like", updates))
        total, count = (node.emit(node.op.name, *each, **adding) for each in (node.inputs, ones))
        return total / count
    since = _REDUCTIONS_SINCE[node["reduction"]]
    require(node.opset >= since, f"a scatter has no {node['reduction']} before opset {since}")
    return node.mapped()


@exports("nonzero")
def export_nonzero(node: OpNode) -> Any:
    """ONNX Runtime gives a row for a scalar."""
    is_scalar = getattr(node.inputs[0].spec, "shape", None) == ()
    return node.onnx("Slice", node.mapped(), [0], [0]) if is_scalar else node.mapped()
