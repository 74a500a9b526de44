"""ONNX's quantization and quantized products."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import expect_shape
from opsreg.core.dtypes import FLOAT32
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.forms import OpNode, exports, exports_as, known_dtype, require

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


@exports("quantize_linear", "QuantizeLinear")
def export_quantize(node: OpNode) -> Any:
    x, scale, zero_point = node.inputs
    precision, dtype = node["precision"], node["dtype"]
    if precision is None and known_dtype(scale) is not None:
        precision = scale.dtype
    if node.opset < 23:
        require(precision in (None, FLOAT32), "QuantizeLinear divides in float32 before opset 23")
        if known_dtype(x) != FLOAT32 or known_dtype(scale) != FLOAT32:
            x, scale = node.cast(x, FLOAT32), node.cast(scale, FLOAT32)
    if zero_point is None and dtype is not None and node.opset < 21:
        zero_point = node.constant(np.zeros(scale.sizes, dtype))
    return node.onnx(
        "QuantizeLinear",
        x,
        scale,
        zero_point,
        output_dtype=dtype if zero_point is None else None,
        precision=None if node.opset < 23 or precision == known_dtype(scale) else precision,
        **{name: node[name] for name in ("axis", "block_size", "saturate")},
    )


@exports("dequantize_linear", "DequantizeLinear")
def export_dequantize(node: OpNode) -> Any:
    (x, scale, zero_point), dtype = node.inputs, node["dtype"]
    options = {name: node[name] for name in ("axis", "block_size")}
    if dtype is None or dtype == known_dtype(scale):
        return node.onnx("DequantizeLinear", x, scale, zero_point, **options)
    wide = node.onnx("DequantizeLinear", x, node.cast(scale, FLOAT32), zero_point, **options)
    return node.cast(wide, dtype)


@exports("_fake_quantize")
def export_fake_quantize(node: OpNode) -> Any:
    x, scale, zero_point, out_scale, out_zero_point = node.inputs
    codes = node.emit("quantize_linear", x, scale, zero_point, **node.attributes)
    back = (scale, zero_point) if out_scale is None else (out_scale, out_zero_point)
    granularity = {name: node[name] for name in ("axis", "block_size")}
    return node.emit("dequantize_linear", codes, *back, **granularity)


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


_WINDOW = {name: name for name in ("strides", "dilations", "pads", "auto_pad", "group")}
exports_as("conv_integer", "ConvInteger", **_WINDOW)
exports_as("quantized_conv", "QLinearConv", **_WINDOW)
