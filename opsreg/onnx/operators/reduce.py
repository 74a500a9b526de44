"""ONNX's reductions, scans and sorting."""

from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import BOOL, FLOAT64, INT64, INTEGERS
from opsreg.core.rules import normal_axis
from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.forms import OpNode, exports, known_dtype, require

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


def export_reduction(op_type: str, node: OpNode) -> Any:
    x, axes_input = node.inputs
    axes, dtype = node["axes"], known_dtype(x)
    if dtype == BOOL:
        x = node.cast(x, np.dtype(np.uint8))
    elif dtype is not None and dtype in INTEGERS and op_type.startswith(("ReduceLog", "ReduceL2")):
        x = node.cast(x, FLOAT64)
    elif dtype is not None and dtype in INTEGERS and dtype.itemsize < 4:
        is_allowed = dtype.itemsize == 1 and op_type in ("ReduceMax", "ReduceMin")
        x = x if is_allowed else node.cast(x, INT64)
    if axes_input is not None and axes_input.is_constant:
        axes, axes_input = tuple(axes_input.contents.ravel().tolist()) or axes, None
    options = {"keepdims": node["keepdims"]}
    if axes_input is not None:
        require(not axes, "it has axes both as an attribute and as an input")
        is_noop = axes is not None
        return node.onnx(
            op_type, x, node.vector(axes_input), noop_with_empty_axes=is_noop, **options
        )
    if axes == ():  # each element is reduced alone
        x, axes, options = node.onnx("Unsqueeze", x, [0]), (0,), {"keepdims": False}
    if axes and hasattr(x.spec, "rank"):  # ONNX Runtime misreads negative axes of an empty array
        axes = tuple(axis % x.rank for axis in axes)
    if node.opset >= 18 or op_type == "ReduceSum":
        return node.onnx(op_type, x, axes, **options)
    return node.onnx(op_type, x, axes=axes, **options)


for op_type, op in _REDUCTIONS.items():
    exports(op, op_type)(partial(export_reduction, op_type))


@exports("argmax", "ArgMax")
@exports("argmin", "ArgMin")
def export_position(node: OpNode) -> Any:
    (x,), axis, keepdims = node.inputs, node["axis"], node["keepdims"]
    op_type = "ArgMax" if node.op.name == "argmax" else "ArgMin"
    options = {"select_last_index": node["last"], "keepdims": keepdims and axis is not None}
    if axis is not None:
        return node.onnx(op_type, x, axis=axis, **options)
    position = node.onnx(op_type, node.reshape(x, [-1]), **options)
    return node.reshape(position, [1] * x.rank) if keepdims else position


@converts("Hardmax", until=12)
def flattened_hardmax(node: OnnxNode) -> Any:
    """There is one maximum over `axis` and every axis after it."""
    (x,) = node.inputs
    rows = node.emit("flatten_2d", x, axis=normal_axis(node["axis"], x.rank))
    return node.emit("reshape", node.emit("hardmax", rows), node.emit("shape_of", x))


maps("CumSum", "cumsum", exclusive="exclusive", reverse="reverse")
maps("CumProd", "cumprod", exclusive="exclusive", reverse="reverse")
maps("LogCumSumExp", "logcumsumexp", axis="axis")


@exports("cumsum", "CumSum")
@exports("cumprod", "CumProd")
def export_scan(node: OpNode) -> Any:
    x, axis = node.inputs
    return node.onnx(
        "CumSum" if node.op.name == "cumsum" else "CumProd",
        x,
        node["axis"] if axis is None else node.scalar(axis),
        exclusive=node["exclusive"],
        reverse=node["reverse"],
    )


maps("Unique", "unique_all", axis="axis", sorted="sorted")


@converts("TopK")
def top_k(node: OnnxNode) -> Any:
    """`sorted=0` allows any order, so the sorted one will do."""
    k = node.inputs[1] if node.opset >= 10 else node["k"]
    return node.emit("top_k", node.inputs[0], k, axis=node["axis"], largest=node["largest"])


@exports("top_k", "TopK")
def export_top_k(node: OpNode) -> Any:
    x, k = node.inputs
    return node.onnx(
        "TopK", x, node.vector(k), outputs=2, axis=node["axis"], largest=node["largest"]
    )
