"""ONNX's Relu and its relatives."""

from typing import Any

from opsreg.core.dtypes import FLOATS
from opsreg.core.rules import require_broadcast_to
from opsreg.onnx.arithmetic import with_trailing_axes
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("LeakyRelu", "lrelu", alpha="alpha")
maps("Elu", "elu", alpha="alpha")
maps("Celu", "celu", alpha="alpha")
maps("HardSwish", "hardswish")


@converts("Relu")
def relu(node: OnnxNode) -> Any:
    (x,) = node.inputs
    return node.emit("relu", x) if x.dtype in FLOATS else node.emit("maximum", x, 0)


@converts("PRelu")
def prelu(node: OnnxNode) -> Any:
    x, slope = node.inputs
    if node.opset < 7 and slope.rank == 1:  # there was a slope for each channel
        slope = with_trailing_axes(node, slope, x.rank - 2)
    if x.dtype in FLOATS:
        return node.emit("prelu_broadcast", x, slope)
    require_broadcast_to("slope", slope.sizes, x.sizes)
    return node.emit("select", node.emit("less", x, 0), x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(node: OnnxNode) -> Any:
    """ONNX gives 0 for NaN, which `thresholdedrelu` passes on."""
    (x,) = node.inputs
    return node.emit("select", node.emit("greater", x, node["alpha"]), x, 0.0)
