"""ONNX's comparisons, selection, and logic on booleans and on bits."""

from typing import Any

from opsreg.core.errors import Mismatch
from opsreg.onnx.arithmetic import operands
from opsreg.onnx.converters import OnnxNode, converts, maps

_BINARY = {
    "Equal": "equals",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "And": "boolean_and",
    "Or": "boolean_or",
    "Xor": "boolean_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
_SHIFTS = {"LEFT": "shift_bits", "RIGHT": "rshift_bits"}

maps("Not", "boolean_not")
maps("BitwiseNot", "toggle_bits")
maps("IsNaN", "isnan")
maps("IsInf", "isinf", negative="detect_negative", positive="detect_positive")
maps("Where", "select")


@converts(*_BINARY)
def binary(node: OnnxNode) -> Any:
    return node.emit(_BINARY[node.op_type], *operands(node))


@converts("BitShift")
def shift(node: OnnxNode) -> Any:
    if node["direction"] not in _SHIFTS:
        raise Mismatch("direction", "LEFT or RIGHT", repr(node["direction"]))
    return node.emit(_SHIFTS[node["direction"]], *node.inputs)
