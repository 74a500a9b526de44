"""ONNX's operators that read a shape or change it."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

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
