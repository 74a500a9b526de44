"""ONNX's Softmax and LogSoftmax."""

from typing import Any

from opsreg.core.rules import normal_axis
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("Softmax", "softmax", since=13, axis="axis")
maps("LogSoftmax", "log_softmax", since=13, axis="axis")


@converts("Softmax", "LogSoftmax", until=12)
def over_trailing_axes(node: OnnxNode) -> Any:
    """Before opset 13, the axis and all those after it count as one."""
    (x,) = node.inputs
    op = "softmax" if node.op_type == "Softmax" else "log_softmax"
    axis = normal_axis(node["axis"], x.rank)
    if axis == x.rank - 1:
        return node.emit(op, x)
    rows = node.emit("flatten_2d", x, axis=axis)
    return node.emit("reshape", node.emit(op, rows), node.emit("shape_of", x))
