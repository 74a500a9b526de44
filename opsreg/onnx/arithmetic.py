"""ONNX's broadcasting arithmetic."""

from functools import partial, reduce

import numpy as np

from opsreg.core.dtypes import FLOATS, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, Value, converts
from opsreg.ops.arithmetic import LARGEST_NUMERATOR

_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


def with_trailing_axes(node: OnnxNode, x: Value, count: int) -> Value:
    return node.emit("expand_dims", x, list(range(x.rank, x.rank + count))) if count > 0 else x


def operands(node: OnnxNode) -> tuple[Value, Value]:
    """The two inputs. Before opset 7, the second could be lined up with an axis of the first."""
    x, y = node.inputs
    if not node["broadcast"] or node["axis"] is None:
        return x, y
    following = x.rank - y.rank - node["axis"] % max(x.rank, 1)
    return x, with_trailing_axes(node, y, following)


@converts(*_BINARY)
def binary(node: OnnxNode) -> Value:
    result: Value = node.emit(_BINARY[node.op_type], *operands(node))
    return result


@converts("Mod")
def modulo(node: OnnxNode) -> Value:
    if node["fmod"] not in (0, 1):
        raise Mismatch("fmod", "0 or 1", node["fmod"])
    result: Value = node.emit("fmod" if node["fmod"] else "floormod", *node.inputs)
    return result


@converts("Pow")
def power(node: OnnxNode) -> Value:
    x, y = operands(node)
    if x.dtype in FLOATS and y.is_constant and y.contents.size == 1 and y.rank <= x.rank:
        exponent = float(y.contents.item())
        for denominator in (1, 2):
            numerator = exponent * denominator
            if numerator.is_integer() and abs(numerator) <= LARGEST_NUMERATOR:
                return node.emit(
                    "rational_pow", x, numerator=int(numerator), denominator=denominator
                )
    return node.emit("pow", x, y)


@converts("Max", "Min")
def extreme(node: OnnxNode) -> Value:
    op = "maximum" if node.op_type == "Max" else "minimum"
    return reduce(partial(node.emit, op), node.inputs)


@converts("Sum", "Mean")
def total(node: OnnxNode) -> Value:
    terms, dtype = list(node.inputs), node.inputs[0].dtype
    is_mean = node.op_type == "Mean"
    # One wide term widens every sum after it, so that 16-bit floats are rounded once.
    widen = compute_dtype(dtype) != dtype and len(terms) + is_mean > 2
    if widen:
        terms[0] = node.emit("cast", terms[0], dtype=compute_dtype(dtype))
    result = reduce(partial(node.emit, "add"), terms)
    if is_mean:
        result = node.emit("divide", result, len(terms))
    return node.emit("cast", result, dtype=dtype) if widen else result


@converts("Clip")
def clip(node: OnnxNode) -> Value:
    x = node.inputs[0]
    low, high = node.get("min", node.input(1)), node.get("max", node.input(2))
    low, high = (_as_scalar(node, name, bound) for name, bound in (("min", low), ("max", high)))
    if low is not None and high is not None:
        return node.emit("clip", x, low, high)
    if low is not None:
        return node.emit("maximum", x, low)
    return x if high is None else node.emit("minimum", x, high)


def _as_scalar(node: OnnxNode, name: str, bound: Value | float | None) -> Value | float | None:
    """Exporters write some bounds as vectors of one number."""
    if not isinstance(bound, Value) or bound.rank == 0:
        return bound
    if any(isinstance(size, int) and size != 1 for size in bound.shape):
        raise Mismatch(name, "one number", f"shape {bound.shape}")
    return node.emit("reshape", bound, np.zeros(0, np.int64))
