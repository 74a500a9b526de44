"""ONNX's quantization and quantized products."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32
from opsreg.onnx.converters import OnnxNode, converts, maps, unset
from opsreg.onnx.forms import OpNode, exports, has_dtype, known_dtype, require

maps("QuantizeLinear", "quantize_linear", dtype=unset("output_dtype"), precision=unset("precision"))
maps("DequantizeLinear", "dequantize_linear", dtype=unset("output_dtype"))
maps("DequantizePacked", "dequantize_packed", dtype="output_dtype")
maps("DynamicQuantizeLinear", "dynamic_quantize_linear")
maps("MatMulInteger", "matmul_integer")
maps("QLinearMatMul", "quantized_matmul")


@converts("QuantizeLinear", until=22)
def quantize(node: OnnxNode) -> Any:
    """Only from opset 23 does a 16-bit scale ask for a 16-bit division."""
    return node.mapped(precision=FLOAT32)


@exports("quantize_linear")
def export_quantize(node: OpNode) -> Any:
    x, scale, zero_point = node.inputs
    precision, dtype = node["precision"], node["dtype"]
    if node.opset < 23:
        divided_in = known_dtype(scale) if precision is None else precision
        is_float32 = divided_in is None or divided_in == FLOAT32
        require(is_float32, "QuantizeLinear divides in float32 before opset 23")
        x, scale, precision = node.cast(x, FLOAT32), node.cast(scale, FLOAT32), None
    elif precision is not None and has_dtype(scale, precision):
        precision = None
    if zero_point is None and dtype is not None and node.opset < 21:
        zero_point = node.constant(np.zeros(scale.sizes, dtype))
    dtype = dtype if zero_point is None else None
    return node.mapped(x, scale, zero_point, dtype=dtype, precision=precision)


@exports("dequantize_linear")
def export_dequantize(node: OpNode) -> Any:
    x, scale, zero_point = node.inputs
    if node["dtype"] is None or has_dtype(scale, node["dtype"]):
        return node.mapped(dtype=None)
    y = node.mapped(x, node.cast(scale, FLOAT32), zero_point, dtype=None)
    return node.cast(y, node["dtype"])
