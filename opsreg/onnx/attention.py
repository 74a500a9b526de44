"""Attention and RotaryEmbedding. FlexAttention holds subgraphs, so its function body runs."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts

SCORES = {0: "product", 1: "softcap", 2: "mask", 3: "softmax"}


def _window(node: OnnxNode, attribute: str) -> int | None:
    size: int = node.get(attribute, -1)
    return None if size == -1 else size


@converts("Attention")
def attention(node: OnnxNode) -> Any:
    """softmax_precision is not read: the softmax is in float32, or in float64 for such inputs."""
    mode = node["qk_matmul_output_mode"]
    if mode not in SCORES:
        raise Mismatch("qk_matmul_output_mode", "0 to 3", mode)
    return node.emit(
        "attention",
        *node.inputs,
        causal=node["is_causal"],
        scale=node["scale"],
        q_heads=node["q_num_heads"] or None,
        kv_heads=node["kv_num_heads"] or None,
        softcap=node["softcap"],
        left_window=_window(node, "left_window_size"),
        right_window=_window(node, "right_window_size"),
        pad_mask=node.opset >= 24,
        present=node.wants(1) or node.wants(2),
        scores=SCORES[mode] if node.wants(3) else None,
    )


@converts("RotaryEmbedding")
def rotary_embedding(node: OnnxNode) -> Any:
    return node.emit(
        "rotary_embedding",
        *node.inputs,
        heads=node["num_heads"] or None,
        rotated=node["rotary_embedding_dim"] or None,
        interleaved=node["interleaved"],
    )
