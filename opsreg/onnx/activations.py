"""ONNX's smooth activations."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts, maps

for op_type in ("Sigmoid", "Tanh", "Softplus", "Softsign", "Mish"):
    maps(op_type, op_type.lower())


@converts("Gelu")
def gelu(node: OnnxNode) -> Any:
    if node["approximate"] not in ("none", "tanh"):  # the op has a third form, which ONNX lacks
        raise Mismatch("approximate", "'none' or 'tanh'", repr(node["approximate"]))
    return node.emit("gelu", *node.inputs, approximate=node["approximate"])
