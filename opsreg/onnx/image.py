"""ImageDecoder."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts


@converts("ImageDecoder")
def decode_image(node: OnnxNode) -> Any:
    return node.emit("decode_image", *node.inputs, pixel_format=node["pixel_format"].lower())
