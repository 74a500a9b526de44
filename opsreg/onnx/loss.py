"""ONNX's losses."""

from typing import Any

from opsreg.onnx.converters import OnnxNode, converts, maps

maps("NegativeLogLikelihoodLoss", "nll_loss", reduction="reduction", ignore_index="ignore_index")


@converts("SoftmaxCrossEntropyLoss")
def cross_entropy(node: OnnxNode) -> list[Any]:
    loss = node.emit("softmax_cross_entropy", *node.inputs, **node.attributes)
    return [loss, node.emit("log_softmax", node.inputs[0], axis=1) if node.wants(1) else None]
