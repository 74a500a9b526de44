"""TensorScatter, CausalConvWithState and LinearAttention."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts

# Whether each rule takes decay, and whether it takes beta.
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@converts("TensorScatter")
def update_cache(node: OnnxNode) -> Any:
    mode = node["mode"]
    if mode not in ("linear", "circular"):
        raise Mismatch("mode", "'linear' or 'circular'", repr(mode))
    return node.emit("update_cache", *node.inputs, axis=node["axis"], circular=mode == "circular")


@converts("CausalConvWithState")
def causal_conv(node: OnnxNode) -> Any:
    activation = "silu" if node["activation"] == "swish" else node["activation"]
    return node.emit("causal_conv", *node.inputs, dilation=node["dilation"], activation=activation)


@converts("LinearAttention")
def linear_attention(node: OnnxNode) -> Any:
    gates = tuple(gate is not None for gate in node.inputs[4:])
    if UPDATE_RULES.get(node["update_rule"]) != gates:
        fitting = next(rule for rule, taken in UPDATE_RULES.items() if taken == gates)
        expected = f"{fitting!r}, for which of decay and beta are given"
        raise Mismatch("update_rule", expected, repr(node["update_rule"]))
    return node.emit(
        "linear_attention",
        *node.inputs,
        q_heads=node["q_num_heads"],
        k_heads=node["kv_num_heads"],
        v_heads=node["v_num_heads"] or None,
        scale=node["scale"] or None,
        trajectory=node.wants(2),
    )
