"""ONNX's reductions, scans and sorting."""

from typing import Any

from opsreg.core.rules import normal_axis
from opsreg.onnx.converters import OnnxNode, converts, maps

_REDUCTIONS = {
    "ReduceL1": "reduce_norm1",
    "ReduceL2": "reduce_norm2",
    "ReduceLogSum": "reduce_logsum",
    "ReduceLogSumExp": "reduce_logsumexp",
    "ReduceMax": "reduce_max",
    "ReduceMean": "reduce_mean",
    "ReduceMin": "reduce_min",
    "ReduceProd": "reduce_prod",
    "ReduceSum": "reduce_sum",
    "ReduceSumSquare": "reduce_sqnorm",
}

maps("ArgMax", "argmax", axis="axis", keepdims="keepdims", last="select_last_index")
maps("ArgMin", "argmin", axis="axis", keepdims="keepdims", last="select_last_index")
maps("Hardmax", "hardmax", since=13, axis="axis")


@converts(*_REDUCTIONS)
def reduce(node: OnnxNode) -> Any:
    axes, axes_input = node["axes"], node.input(1)
    if axes_input is not None and axes_input.is_constant and axes_input.rank <= 1:
        # As an attribute, so that passes see one form for every opset.
        axes, axes_input = axes_input.contents.reshape(-1).tolist(), None
    if not axes:
        axes = () if node["noop_with_empty_axes"] else None
    op = _REDUCTIONS[node.op_type]
    return node.emit(op, node.inputs[0], axes_input, axes=axes, keepdims=node["keepdims"])


@converts("Hardmax", until=12)
def flattened_hardmax(node: OnnxNode) -> Any:
    """There is one maximum over `axis` and every axis after it."""
    (x,) = node.inputs
    rows = node.emit("flatten_2d", x, axis=normal_axis(node["axis"], x.rank))
    return node.emit("reshape", node.emit("hardmax", rows), node.emit("shape_of", x))


maps("CumSum", "cumsum", exclusive="exclusive", reverse="reverse")
maps("CumProd", "cumprod", exclusive="exclusive", reverse="reverse")
maps("LogCumSumExp", "logcumsumexp", axis="axis")


maps("Unique", "unique_all", axis="axis", sorted="sorted")


@converts("TopK")
def top_k(node: OnnxNode) -> Any:
    """`sorted=0` allows any order, so the sorted one will do."""
    k = node.inputs[1] if node.opset >= 10 else node["k"]
    return node.emit("top_k", node.inputs[0], k, axis=node["axis"], largest=node["largest"])
