"""ONNX's operator for GGUF weights."""

from opsreg.onnx.converters import maps

maps("DequantizePacked", "dequantize_packed", format="format", shape="shape", dtype="output_dtype")
