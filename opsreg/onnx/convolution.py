"""ONNX's convolutions."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.core.rules import shapes_differ
from opsreg.onnx.converters import OnnxNode, converts, maps


@converts("Conv", "ConvTranspose")
def convolution(node: OnnxNode) -> Any:
    attributes = dict(node.attributes)
    x, weights, _ = node.inputs
    kernel_shape = attributes.pop("kernel_shape", None)
    if kernel_shape and shapes_differ(kernel_shape, weights.shape[2:]):
        raise Mismatch("kernel_shape", f"that of weights of shape {weights.shape}", kernel_shape)
    output_shape = node["output_shape"]
    if output_shape and len(output_shape) == x.rank:  # some exporters put batch and channels first
        attributes["output_shape"] = output_shape[2:]
    op = "conv" if node.op_type == "Conv" else "conv_transpose"
    return node.emit(op, *node.inputs, **attributes)


maps("Col2Im", "fold", strides="strides", dilations="dilations", pads="pads")
