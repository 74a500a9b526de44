"""ONNX's gathers and scatters."""

from typing import Any

from opsreg.core.dtypes import FLOATS
from opsreg.onnx.converters import maps
from opsreg.onnx.forms import OpNode, exports, require

maps("Gather", "gather", axis="axis")
maps("GatherElements", "gather_elements", axis="axis")
maps("GatherND", "gather_nd", batch_dims="batch_dims")
maps("Compress", "compress", axis="axis")
maps("NonZero", "nonzero")


maps("Scatter", "scatter_elements", axis="axis")
maps("ScatterElements", "scatter_elements", axis="axis", reduction="reduction")
maps("ScatterND", "scatter_nd_update", reduction="reduction")


_REDUCTIONS_SINCE = {"none": 11, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


@exports("scatter_elements", "ScatterElements")
@exports("scatter_nd_update", "ScatterND")
def export_scatter(node: OpNode) -> Any:
    if node["reduction"] == "mean" and node.opset < 29:
        x, indices, updates = node.inputs
        require(x.dtype in FLOATS, "a scatter has no mean of integers before opset 29")
        adding = {**node.attributes, "reduction": "add"}
        ones = (node.emit("ones_like", x), indices, node.emit("ones_like", updates))
        total, count = (node.emit(node.op.name, *each, **adding) for each in (node.inputs, ones))
        return total / count
    since = _REDUCTIONS_SINCE[node["reduction"]]
    require(node.opset >= since, f"a scatter has no {node['reduction']} before opset {since}")
    op_type = "ScatterElements" if node.op.name == "scatter_elements" else "ScatterND"
    return node.onnx(op_type, *node.inputs, **node.attributes)


@exports("nonzero", "NonZero")
def export_nonzero(node: OpNode) -> Any:
    (x,) = node.inputs
    indices = node.onnx("NonZero", x)
    is_scalar = getattr(x.spec, "shape", None) == ()  # for which ONNX Runtime gives a row
    return node.onnx("Slice", indices, [0], [0]) if is_scalar else indices
