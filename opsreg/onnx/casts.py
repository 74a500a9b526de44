"""ONNX's changes of element type."""

import math
from typing import Any

from opsreg.core.dtypes import FLOATS, name_of
from opsreg.onnx.converters import OnnxNode, Value, converts, dtype_of, maps

maps("BitCast", "bitcast", dtype="to")


@converts("Cast", "CastLike", since=6)
def cast(node: OnnxNode) -> Any:
    x = node.inputs[0]
    dtype = dtype_of(node["to"]) if node.op_type == "Cast" else node.inputs[1].dtype
    if x.dtype == dtype:
        return x
    if node.opset < 24 and name_of(dtype).endswith("fnuz"):
        x = _without_infinities(node, x)
    return node.emit(
        "cast", x, dtype=dtype, saturate=node["saturate"], round_mode=node["round_mode"]
    )


def _without_infinities(node: OnnxNode, x: Value) -> Any:
    """Before opset 24, infinity became NaN in the fnuz types, even with saturation."""
    if x.dtype not in FLOATS:
        x = node.emit("cast", x, dtype="float64")
    return node.emit("select", node.emit("isinf", x), math.nan, x)
