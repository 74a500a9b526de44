"""ONNX's reductions, scans and sorting."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import BOOL, FLOAT64, INT64, INTEGERS, compute_dtype
from opsreg.onnx.converters import OnnxNode, converts, maps
from opsreg.onnx.forms import OpNode, exports, has_dtype, require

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

for op_type, op in _REDUCTIONS.items():
    maps(op_type, op)
maps("ArgMax", "argmax", last="select_last_index")
maps("ArgMin", "argmin", last="select_last_index")
maps("CumSum", "cumsum", scalars=True)
maps("CumProd", "cumprod", scalars=True)
maps("LogCumSumExp", "logcumsumexp")
maps("Unique", "unique_all")
maps("TopK", "top_k")  # `sorted=0` allows any order, so the sorted one will do


@converts(*_REDUCTIONS)
def reduce(node: OnnxNode) -> Any:
    axes, axes_input = node["axes"], node.input(1)
    if axes_input is not None and axes_input.is_constant and axes_input.rank <= 1:
        # As an attribute, so that passes see one form for every opset.
        axes, axes_input = axes_input.contents.reshape(-1).tolist(), None
    if not axes:
        axes = () if node["noop_with_empty_axes"] else None
    return node.mapped(node.inputs[0], axes_input, axes=axes)


@exports(*_REDUCTIONS.values())
def export_reduction(node: OpNode) -> Any:
    (x, axes_input), kind = node.inputs, node.op.name.removeprefix("reduce_")
    axes, is_whole = node["axes"], has_dtype(x, INTEGERS)
    if has_dtype(x, BOOL):
        x = node.cast(x, np.dtype(np.uint8))
    elif is_whole and kind.startswith(("log", "norm2")):
        x = node.cast(x, FLOAT64)
    elif is_whole and x.dtype.itemsize < 4:
        is_allowed = x.dtype.itemsize == 1 and kind in ("max", "min")
        x = x if is_allowed else node.cast(x, INT64)
    if axes_input is not None and axes_input.is_constant:
        axes, axes_input = tuple(axes_input.contents.ravel().tolist()) or axes, None
    if axes_input is not None:
        require(not axes, "it has axes both as an attribute and as an input")
        return node.mapped(x, axes_input, axes=None, noop_with_empty_axes=axes is not None)
    keepdims = node["keepdims"]
    if axes == ():  # each element is reduced alone
        x, axes, keepdims = node.onnx("Unsqueeze", x, [0]), (0,), False
    if axes and hasattr(x.spec, "rank"):  # ONNX Runtime misreads negative axes of an empty array
        axes = tuple(axis % x.rank for axis in axes)
    if node.opset >= 18 or kind == "sum":
        return node.mapped(x, axes, axes=None, keepdims=keepdims)
    return node.mapped(x, axes=axes, keepdims=keepdims)


@exports("argmax", "argmin")
def export_position(node: OpNode) -> Any:
    if node["axis"] is not None:
        return node.mapped()
    position = node.mapped(node.reshape(node.inputs[0], [-1]), keepdims=False)
    return node.reshape(position, [1] * node.inputs[0].rank) if node["keepdims"] else position


@exports("cumsum", "cumprod")
def export_scan(node: OpNode) -> Any:
    x, axis = node.inputs
    return node.mapped(x, node["axis"] if axis is None else axis, axis=None)


@exports("_product_of_others")
def export_product_of_others(node: OpNode) -> Any:
    """Without CumProd, which comes only in opset 26. It is right where one element is 0 too."""
    (x,), axes = node.inputs, node["axes"]
    x = node.cast(x, compute_dtype(x.dtype))
    is_zero = node.emit("equals", x, 0)
    factors, zero = node.emit("select", is_zero, 1, x), node.cast(is_zero, x.dtype)
    other_zeros = node.emit("reduce_sum", zero, axes=axes, keepdims=True) - zero
    others = node.emit("reduce_prod", factors, axes=axes, keepdims=True) / factors
    return node.emit("select", other_zeros > 0, 0, others)
