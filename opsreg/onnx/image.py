"""ImageDecoder."""

from opsreg.onnx.converters import OnnxNode, Value, converts


@converts("ImageDecoder")
def decode_image(node: OnnxNode) -> Value:
    return node.emit("decode_image", *node.inputs, pixel_format=node["pixel_format"].lower())
