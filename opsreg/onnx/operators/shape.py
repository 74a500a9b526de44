"""ONNX's operators that name, make, reshape, cut and join tensors."""

from typing import Any

import numpy as np

from opsreg.core.errors import Mismatch, OpError
from opsreg.onnx.converters import OnnxNode, Value, converts, maps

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


@converts("Reshape")
def reshape(node: OnnxNode) -> Any:
    shape = node.inputs[1] if node.opset >= 5 else node["shape"]
    return node.emit("reshape", node.inputs[0], shape, copy_zeros=not node["allowzero"])


@converts("Squeeze", "Unsqueeze", until=12)
def with_axes_attribute(node: OnnxNode) -> Any:
    op = "squeeze" if node.op_type == "Squeeze" else "expand_dims"
    return node.emit(op, node.inputs[0], node["axes"] or None)


# Concat, Split, Slice and Pad. CenterCropPad runs through its function body.

maps("Concat", "concat", since=4, axis="axis")
maps("Pad", "pad", since=11, mode="mode")


@converts("Pad", since=2, until=10)
def pad_by_attributes(node: OnnxNode) -> Any:
    (x,) = node.inputs
    value = node.constant(node["value"], x.dtype)
    return node.emit("pad", x, node["pads"], value, mode=node["mode"])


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


maps("DepthToSpace", "depth_to_space", block_size="blocksize", mode="mode")
maps("SpaceToDepth", "space_to_depth", block_size="blocksize", mode="mode")
maps("ReverseSequence", "reverse_sequence", time_axis="time_axis", batch_axis="batch_axis")
maps("Trilu", "trilu", upper="upper")


maps("Range", "range")
maps("EyeLike", "eye_like", k="k", dtype="dtype")


@converts("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Any:
    return node.emit("fill", *node.inputs, node.get("value", np.zeros((), np.float32)))


@converts("OneHot")
def one_hot(node: OnnxNode) -> Any:
    return node.emit("one_hot", *node.inputs, axis=node["axis"], from_end=node.opset >= 11)
