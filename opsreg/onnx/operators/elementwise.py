"""ONNX's arithmetic, activations, logic and casts."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opsreg.catalogue.composing import as_dtype_of
from opsreg.catalogue.elementwise.arithmetic import as_small_fraction
from opsreg.core.dtypes import BOOL, FLOAT64, FLOATS, compute_dtype, finfo, name_of
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ, require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.onnx.converters import OnnxNode, Spelt, Value, converts, dtype_of, maps
from opsreg.onnx.expressions import aligned
from opsreg.onnx.forms import OpNode, exports, has_dtype, require

_NAMESAKES = """Abs Neg Sign Reciprocal Sqrt Floor Ceil Exp Expm1 Log Log1p Clip
    Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh IsNaN
    Relu Elu Celu Sigmoid Softplus Softsign Mish HardSwish SwiGLU GeGLU"""
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Pow": "pow",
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

for op_type in _NAMESAKES.split():
    maps(op_type, op_type.lower())
for op_type, op in _BINARY.items():
    maps(op_type, op)
maps("Max", "maximum")
maps("Min", "minimum")
maps("Round", "rint")
maps("Not", "boolean_not")
maps("BitwiseNot", "toggle_bits")
maps("IsInf", "isinf", negative="detect_negative", positive="detect_positive")
maps("Where", "select")
maps("CastLike", "cast")
maps("Cast", "cast", since=6, dtype="to")
maps("BitCast", "bitcast", dtype="to")
maps("LeakyRelu", "lrelu")
maps("PRelu", "prelu_broadcast")
maps("Selu", "scaled_elu")
maps("HardSigmoid", "clipped_linear")
maps("Swish", "scaled_swish")
maps("Gelu", "gelu", approximate=Spelt("approximate", {"none": "none", "tanh": "tanh"}, only=True))


def with_trailing_axes(node: OnnxNode, x: Value, count: int) -> Any:
    return node.emit("expand_dims", x, list(range(x.rank, x.rank + count))) if count > 0 else x


def operands(node: OnnxNode) -> tuple[Value, Value]:
    """The two inputs. Before opset 7, the second could be lined up with an axis of the first."""
    x, y = node.inputs
    if not node["broadcast"] or node["axis"] is None:
        return x, y
    following = x.rank - y.rank - node["axis"] % max(x.rank, 1)
    return x, with_trailing_axes(node, y, following)


@converts(*_BINARY, until=6)
def binary(node: OnnxNode) -> Any:
    return node.mapped(*operands(node))


@converts("Mod")
def modulo(node: OnnxNode) -> Any:
    return node.emit("fmod" if node.one_of("fmod", (0, 1)) else "floormod", *node.inputs)


@exports("fmod", operator="Mod")
def export_fmod(node: OpNode) -> Any:
    return node.onnx("Mod", *node.inputs, fmod=1)


@exports("floormod", operator="Mod")
def export_floormod(node: OpNode) -> Any:
    x, y = node.inputs
    if node.opset >= 28 or not any(has_dtype(each, FLOATS) for each in node.inputs):
        return node.onnx("Mod", x, y)
    rest = node.onnx("Mod", x, y, fmod=1)
    y = node.cast(y, rest.dtype)
    return node.emit("select", (rest < 0) & (y > 0) | (rest > 0) & (y < 0), rest + y, rest)


@converts("Pow")
def power(node: OnnxNode) -> Any:
    x, y = operands(node)
    is_number = x.dtype in FLOATS and y.is_constant and y.contents.size == 1 and y.rank <= x.rank
    fraction = is_number and as_small_fraction(float(y.contents.item()))
    return node.emit("rational_pow", x, **fraction) if fraction else node.mapped(x, y)


@exports("rational_pow", operator="Pow")
def export_rational_power(node: OpNode) -> Any:
    (x,) = node.inputs
    return node.onnx("Pow", x, node.number_like(node["numerator"] / node["denominator"], x))


@converts("Max", "Min")
def extreme(node: OnnxNode) -> Any:
    return reduce(node.mapped, node.inputs)


@converts("Sum", "Mean")
def total(node: OnnxNode) -> Any:
    (first, *rest), is_mean = node.inputs, node.op_type == "Mean"
    # One wide term widens every sum after it, so that 16-bit floats are rounded once.
    wide = compute_dtype(first.dtype) if len(rest) + is_mean > 1 else first.dtype
    y = reduce(partial(node.emit, "add"), rest, as_dtype_of(first, wide))
    y = node.emit("divide", y, len(node.inputs)) if is_mean else y
    return y if wide == first.dtype else y.astype(first.dtype)


@converts("Clip")
def clip(node: OnnxNode) -> Any:
    """A missing bound is the dtype's own finite limit, so even then infinities are clipped."""
    x = node.inputs[0]
    limits = (finfo if x.dtype in FLOATS else np.iinfo)(x.dtype)
    low = _bound(node, "min", node.input(1), limits.min)
    return node.mapped(x, low, _bound(node, "max", node.input(2), limits.max))


@exports("clip")
def export_clip(node: OpNode) -> Any:
    x, low, high = node.inputs
    if all(getattr(bound.spec, "shape", None) == () for bound in (low, high)):
        return node.onnx("Clip", x, low, high)
    return node.onnx("Min", node.onnx("Max", x, low), high)


def _bound(node: OnnxNode, name: str, given: Value | None, limit: Any) -> Any:
    if given is None:
        with np.errstate(over="ignore"):  # before opset 11, bounds were float32 attributes
            return node.constant(node.get(name, limit), node.inputs[0].dtype)
    if given.rank == 0:
        return given
    if any(differ(size, 1) for size in given.shape):
        raise Mismatch(name, "one number", f"shape {given.shape}")
    return node.emit("reshape", given, np.zeros(0, np.int64))  # some exporters write a vector


def through_floats(node: OnnxNode, op: str, **attributes: Any) -> Any:
    """An op of floats, for an operator that also takes integers and truncates its result."""
    (x,) = node.inputs
    if x.dtype in FLOATS:
        return node.emit(op, x, **attributes)
    return node.emit(op, x.astype(FLOAT64), **attributes).astype(x.dtype)


@converts("Erf")
def erf(node: OnnxNode) -> Any:
    return through_floats(node, "erf")


@converts("Cast", "CastLike", since=6)
def cast(node: OnnxNode) -> Any:
    x = node.inputs[0]
    dtype = dtype_of(node["to"]) if node.op_type == "Cast" else node.inputs[1].dtype
    if x.dtype == dtype:
        return x
    if node.opset < 24 and name_of(dtype).endswith("fnuz"):
        # Infinity becomes NaN, even with saturation.
        x = x if x.dtype in FLOATS else x.astype(FLOAT64)
        x = node.emit("select", node.emit("isinf", x), math.nan, x)
    return node.mapped(x, dtype=dtype)


@exports("cast")
def export_cast(node: OpNode) -> Any:
    (x,), dtype = node.inputs, node["dtype"]
    if has_dtype(x, dtype):
        return x
    if not name_of(dtype).startswith("float8"):
        return node.onnx("Cast", x, to=dtype)
    if node.opset < 24 and name_of(dtype).endswith("fnuz") and node["saturate"]:
        largest = float(finfo(dtype).max)
        x = node.emit("clip", node.cast(x, FLOAT64), -largest, largest)
    return node.mapped(x)


@converts("Shrink")
def shrink(node: OnnxNode) -> Any:
    (x,), threshold, bias = node.inputs, node["lambd"], node["bias"]
    if x.dtype in FLOATS or not bias.is_integer() or not math.isfinite(threshold):
        return through_floats(node, "shrink", threshold=threshold, bias=bias)
    # In the integers' own dtype, since float64 would round those past 2 ** 53.
    limits = np.iinfo(x.dtype)
    shift, zero = np.array(int(bias) % 2**64).astype(x.dtype), np.zeros((), x.dtype)
    y = node.constant(zero)
    edge = math.floor(threshold)
    if edge < limits.max:
        above = x >= np.array(max(edge + 1, limits.min), x.dtype)
        y = node.emit("select", above, x - shift, y)
    if -edge > limits.min:
        below = x <= np.array(min(-edge - 1, limits.max), x.dtype)
        y = node.emit("select", below, x + shift, y)
    return y if not y.is_constant else node.emit("zeros_like", x)


@exports("not_equals")
def export_not_equals(node: OpNode) -> Any:
    return node.onnx("Not", node.emit("equals", *node.inputs))


@exports("select")
def export_select(node: OpNode) -> Any:
    condition, x, y = node.inputs
    if has_dtype(x, BOOL):  # which ONNX Runtime's Where lacks
        return condition & x | ~condition & y
    return node.onnx("Where", condition, x, y)


@converts("BitShift")
def shift(node: OnnxNode) -> Any:
    return node.emit(_SHIFTS[node.one_of("direction", _SHIFTS)], *node.inputs)


@exports(*_SHIFTS.values(), operator="BitShift")
def export_shift(node: OpNode) -> Any:
    require(node.inputs[0].dtype == node.inputs[1].dtype, "BitShift takes one dtype")
    return node.mapped(direction="LEFT" if node.op.name == "shift_bits" else "RIGHT")


@converts("Relu")
def relu(node: OnnxNode) -> Any:
    (x,) = node.inputs
    return node.mapped() if x.dtype in FLOATS else node.emit("maximum", x, 0)


@exports("prelu", "prelu_broadcast", operator="PRelu")
def export_prelu(node: OpNode) -> Any:
    is_ranked = all(isinstance(x.spec, TensorSpec) for x in node.inputs)
    return node.onnx("PRelu", *(aligned(node) if is_ranked or node.attributes else node.inputs))


@converts("PRelu")
def prelu(node: OnnxNode) -> Any:
    x, slope = node.inputs
    if node.opset < 7 and slope.rank == 1:  # there was a slope for each channel
        slope = with_trailing_axes(node, slope, x.rank - 2)
    if x.dtype in FLOATS:
        return node.mapped(x, slope)
    if (surplus := slope.rank - x.rank) > 0:  # as for floats, leading axes of size 1 are dropped
        slope = node.emit("squeeze", slope, list(range(surplus)))
    require_broadcast_to("slope", slope.sizes, x.sizes)
    return node.emit("select", node.emit("less", x, 0), x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(node: OnnxNode) -> Any:
    """ONNX gives 0 for NaN, which `thresholdedrelu` passes on."""
    (x,) = node.inputs
    return node.emit("select", node.emit("greater", x, node["alpha"]), x, 0.0)
