"""ONNX's broadcasting arithmetic."""

from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np

from opsreg.catalogue.elementwise.arithmetic import LARGEST_NUMERATOR
from opsreg.core.dtypes import FLOATS, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ
from opsreg.onnx.converters import OnnxNode, Value, converts

_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


def with_trailing_axes(node: OnnxNode, x: Value, count: int) -> Any:
    return node.emit("expand_dims", x, list(range(x.rank, x.rank + count))) if count > 0 else x


def operands(node: OnnxNode) -> tuple[Value, Value]:
    """The two inputs. Before opset 7, the second could be lined up with an axis of the first."""
    x, y = node.inputs
    if not node["broadcast"] or node["axis"] is None:
        return x, y
    following = x.rank - y.rank - node["axis"] % max(x.rank, 1)
    return x, with_trailing_axes(node, y, following)


@converts(*_BINARY)
def binary(node: OnnxNode) -> Any:
    return node.emit(_BINARY[node.op_type], *operands(node))


@converts("Mod")
def modulo(node: OnnxNode) -> Any:
    if node["fmod"] not in (0, 1):
        raise Mismatch("fmod", "0 or 1", node["fmod"])
    return node.emit("fmod" if node["fmod"] else "floormod", *node.inputs)


@converts("Pow")
def power(node: OnnxNode) -> Any:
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
def extreme(node: OnnxNode) -> Any:
    op = "maximum" if node.op_type == "Max" else "minimum"
    return reduce(partial(node.emit, op), node.inputs)


@converts("Sum", "Mean")
def total(node: OnnxNode) -> Any:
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
def clip(node: OnnxNode) -> Any:
    """A missing bound is the dtype's own finite limit, so even then infinities are clipped."""
    x = node.inputs[0]
    limits = (ml_dtypes.finfo if x.dtype in FLOATS else np.iinfo)(x.dtype)
    low = _bound(node, "min", node.input(1), limits.min)
    return node.emit("clip", x, low, _bound(node, "max", node.input(2), limits.max))


def _bound(node: OnnxNode, name: str, given: Value | None, limit: Any) -> Any:
    if given is None:
        with np.errstate(over="ignore"):  # before opset 11, bounds were float32 attributes
            return node.constant(node.get(name, limit), node.inputs[0].dtype)
    if given.rank == 0:
        return given
    if any(differ(size, 1) for size in given.shape):
        raise Mismatch(name, "one number", f"shape {given.shape}")
    return node.emit("reshape", given, np.zeros(0, np.int64))  # some exporters write a vector
