"""ONNX's mathematical functions of one tensor."""

from typing import Any

from opsreg.core.dtypes import FLOAT64, FLOATS
from opsreg.onnx.converters import OnnxNode, converts, maps

for op_type in (
    *("Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Floor", "Ceil"),
    *("Exp", "Expm1", "Log", "Log1p"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
):
    maps(op_type, op_type.lower())

maps("Round", "rint")


def through_floats(node: OnnxNode, op: str, **attributes: Any) -> Any:
    """An op of floats, for an operator that also takes integers and truncates its result."""
    (x,) = node.inputs
    if x.dtype in FLOATS:
        return node.emit(op, x, **attributes)
    y = node.emit(op, node.emit("cast", x, dtype=FLOAT64), **attributes)
    return node.emit("cast", y, dtype=x.dtype)


@converts("Erf")
def erf(node: OnnxNode) -> Any:
    return through_floats(node, "erf")
