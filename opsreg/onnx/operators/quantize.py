"""ONNX's quantization and quantized products."""

from typing import Any

from opsreg.catalogue.checks import expect_shape
from opsreg.core.dtypes import FLOAT32
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, converts, maps

maps("DequantizePacked", "dequantize_packed", format="format", shape="shape", dtype="output_dtype")


maps("DynamicQuantizeLinear", "dynamic_quantize_linear")


def _shared_attributes(node: OnnxNode) -> dict[str, int | None]:
    dtype = node["output_dtype"] or None  # 0 is ONNX's undefined type
    return {"axis": node["axis"], "block_size": node["block_size"], "dtype": dtype}


@converts("QuantizeLinear")
def quantize(node: OnnxNode) -> Any:
    # Only from opset 23 does a 16-bit scale ask for a 16-bit division.
    precision = FLOAT32 if node.opset < 23 else node["precision"] or None
    return node.emit(
        "quantize_linear",
        *node.inputs,
        precision=precision,
        saturate=node["saturate"],
        **_shared_attributes(node),
    )


@converts("DequantizeLinear")
def dequantize(node: OnnxNode) -> Any:
    return node.emit("dequantize_linear", *node.inputs, **_shared_attributes(node))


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
