"""ONNX's activations with parameters of their own, and its gated units."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.unary import through_floats

maps("Selu", "scaled_elu", alpha="alpha", gamma="gamma")
maps("HardSigmoid", "clipped_linear", alpha="alpha", beta="beta")
maps("Swish", "scaled_swish", alpha="alpha")
maps("SwiGLU", "swiglu", alpha="alpha")
maps("GeGLU", "geglu", approximate="approximate")


@converts("Shrink")
def shrink(node: OnnxNode) -> Any:
    return through_floats(node, "shrink", threshold=node["lambd"], bias=node["bias"])
