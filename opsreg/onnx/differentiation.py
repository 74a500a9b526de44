"""The Gradient operator of ONNX's training preview."""

from opsreg.core.errors import Mismatch
from opsreg.graph.backward import gradients
from opsreg.onnx.converters import OnnxNode, Value, converts


@converts("Gradient", domain="ai.onnx.preview.training")
def gradient(node: OnnxNode) -> list[Value]:
    """Its attributes name a part of the graph so far, which it differentiates at its inputs."""
    xs, y = node["xs"], node["y"]
    sources = (*xs, *node.get("zs", ()))
    so_far = node.draft.graph([])
    so_far.require([y, *sources])
    part = so_far.between(sources, [y])
    if len(part.inputs) != len(node.inputs):
        raise Mismatch("inputs", f"one for each of {part.inputs}", len(node.inputs))
    return node.draft.inline(gradients(part, y, xs), node.inputs)[1:]
