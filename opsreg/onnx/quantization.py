"""ONNX's linear quantization."""

from typing import Any

from opsreg.core.dtypes import FLOAT32
from opsreg.onnx.converters import OnnxNode, converts, maps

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
