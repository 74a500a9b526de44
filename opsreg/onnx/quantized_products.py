"""ONNX's products of 8-bit codes."""

from typing import Any

from opsreg.catalogue.checks import expect_shape
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("MatMulInteger", "matmul_integer")
maps("QLinearMatMul", "quantized_matmul")


@converts("ConvInteger", "QLinearConv")
def convolution(node: OnnxNode) -> Any:
    op, position = ("conv_integer", 1) if node.op_type == "ConvInteger" else ("quantized_conv", 3)
    attributes, weights = dict(node.attributes), node.inputs[position]
    if kernel_shape := attributes.pop("kernel_shape", None):
        spec = TensorSpec(weights.shape, weights.dtype)
        expect_shape("w", spec, (*spec.shape[:2], *kernel_shape), "M, C / group, *kernel_shape")
    return node.emit(op, *node.inputs, **attributes)
