"""ONNX's losses, optimisers and Gradient."""

from typing import Any

from opsreg.core.dtypes import INT64
from opsreg.core.errors import Mismatch
from opsreg.graph.autodiff.backward import gradients
from opsreg.onnx.converters import OnnxNode, Value, converts, maps
from opsreg.onnx.forms import OpNode, exports

maps("NegativeLogLikelihoodLoss", "nll_loss")
maps("SoftmaxCrossEntropyLoss", "softmax_cross_entropy")


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(node: OnnxNode) -> Any:
    loss = node.mapped()
    return loss, node.emit("log_softmax", node.inputs[0], axis=1) if node.wants(1) else None


@exports("softmax_cross_entropy", "nll_loss")
def export_loss(node: OpNode) -> Any:
    """Their function bodies, which ONNX Runtime runs, mean int64 labels."""
    x, labels, weights = node.inputs
    return node.mapped(x, node.cast(labels, INT64), weights)


_ARRAYS = {"Adagrad": 3, "Adam": 4, "Momentum": 3}
"""How many inputs there are for each tensor: itself, its gradient and its state."""


@converts(*_ARRAYS, domain="ai.onnx.preview.training")
def optimizer(node: OnnxNode) -> list[Value]:
    rate, step, *arrays = node.inputs
    each = _ARRAYS[node.op_type]
    count, left_over = divmod(len(arrays), each)
    if left_over or node.output_count != count * (each - 1):
        expected = f"2 inputs, and then {each} inputs and {each - 1} outputs for each tensor"
        raise Mismatch("inputs", expected, f"{len(node.inputs)} and {node.output_count} outputs")
    updates = [
        node.emit(node.op_type.lower(), rate, step, *arrays[index::count], **node.attributes)
        for index in range(count)
    ]
    return [value for kind in zip(*updates, strict=True) for value in kind]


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
