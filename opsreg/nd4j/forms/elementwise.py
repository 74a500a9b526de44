"""Arithmetic, bits, casts, special functions and activations."""

import functools
import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, rounded_once
from opsreg.core.dtypes import EVERY_DTYPE, FLOAT32, FLOATS, INT64, INTEGERS, REALS, DType, promote
from opsreg.core.opdef import Sample
from opsreg.core.rules import differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import INT32, ONE_VALUE, expect, vector
from opsreg.nd4j.checks import ALIKE, BROADCAST, one_size
from opsreg.nd4j.declaring import Function, form, respell, vjp
from opsreg.nd4j.kinds import Data, Float, Index, IntegerType, Number, NumberType, Real, Text

for _builtin, _names in {
    "subtract": "subtract Sub",
    "multiply": "multiply Mul",
    "divide": "divide Div",
    "equals": "equals equal",
    "floormod": "mod",
    "floor": "Floor floor",
    "log1p": "Log1p log1p",
    "atan2": "tf_atan2",
    "betainc": "betainc BetaInc betaInc",
    "polygamma": "polygamma polyGamma PolyGamma",
    "zeta": "zeta Zeta",
}.items():
    respell(__name__, _builtin, _names)
respell(__name__, "divide", "realdiv RealDiv")
for _builtin, _gradient in {
    "identity": "LinearGrad",
    "relu": "ReluGrad",
    "softplus": "SoftplusGrad",
    "softsign": "SoftsignGrad",
    "tanh": "TanhGrad",
    "biasadd": "BiasAddGrad",
}.items():
    respell(__name__, _builtin, _builtin, _gradient)

_X = Sample((2, 3))
_PAIR = Sample((2, 3), (3,))
_INTEGERS = Sample(np.array([[5, -3, 96]], np.int32), np.array([1, 7, 30], np.int32))


def _binary(name: str, doc: str, function: Function, gives: Any = "x y", **options: Any) -> None:
    @form(_PAIR, name=name, doc=doc, shapes=BROADCAST, gives=gives, **options)
    def binary(x: Real, y: Real) -> Any:
        return (function if function is _assigned else rounded_once(function))(x, y)


def _truncated(x: Any) -> Any:
    return ops.select(x < 0, ops.ceil(x), ops.floor(x)) if x.dtype in FLOATS else x


def _truncated_quotient(x: Any, y: Any) -> Any:
    return _truncated(ops.divide(_truncated(x), _truncated(y)))


def _reversed_remainder(x: Any, y: Any) -> Any:
    return ops.fmod(_truncated(y), _truncated(x))


def _floor_divided(x: Any, y: Any) -> Any:
    return ops.floor(x / y) if promote(x.dtype, y.dtype) in FLOATS else x // y


def _divided_or_zero(x: Any, y: Any) -> Any:
    return ops.select(y == 0, 0, ops.divide(x, ops.select(y == 0, 1, y)))


def _assigned(x: Any, y: Any) -> Any:
    return ops.broadcast_to(as_dtype_of(y, x.dtype), np.broadcast_shapes(x.shape, y.shape))


_binary("reversedivide RDiv", "y / x.", lambda x, y: ops.divide(y, x))
_binary("reversesubtract RSub", "y - x.", lambda x, y: y - x)
_binary("squaredsubtract squareddifference", "(x - y)².", lambda x, y: (x - y) * (x - y))
_binary("divide_no_nan", "x / y, or 0 where y is 0.", _divided_or_zero)
_binary("floordiv", "x / y, rounded down.", _floor_divided)
_binary("truncatediv", "x / y, with both operands and the quotient truncated.", _truncated_quotient)
_binary("reversemod", "C's y % x, on the truncated operands.", _reversed_remainder)
_binary("assign set copy", "y, broadcast against x and in its dtype.", _assigned, gives="x")
_binary("Pow", "x to the power y.", ops.pow, REALS, own_bp=True)
_binary("maximum", "The larger of x and y.", ops.maximum, own_bp=True)
_binary("minimum", "The smaller of x and y.", ops.minimum, own_bp=True)
_TRIPLE = Sample((2, 3), (3,), (2, 3))
_BACK: Any = {"outputs": "dx dy", "shapes": {"x y": "*#shape"}}


@form(_TRIPLE, **_BACK)
def Pow_bp(x: Float, y: Float, g: Float) -> Any:
    """The gradient of `Pow`, in which the logarithm of a negative x counts as 0."""
    return ops.pow_bp(x, y, g)[0], ops.pow_bp(ops.select(x < 0, 1, x), y, g)[1]


@form(_TRIPLE, **_BACK)
def maximum_bp(x: Float, y: Float, g: Float) -> Any:
    """The gradient of `maximum`. At a tie both inputs take g."""
    return ops.maximum_bp(x, y, g)[0], ops.maximum_bp(y, x, g)[0]


@form(_TRIPLE, **_BACK)
def minimum_bp(x: Float, y: Float, g: Float) -> Any:
    """The gradient of `minimum`. At a tie both inputs take g."""
    return ops.minimum_bp(x, y, g)[0], ops.minimum_bp(y, x, g)[0]


@form(_X, own_bp=True, shapes=ALIKE)
def elu(x: Float, *, alpha: float = 1) -> Any:
    """alpha * (exp(x) - 1) below 0, and x elsewhere."""
    return ops.elu(x, alpha=alpha)


@form(Sample((2, 3), (2, 3)), shapes={"x g": "*shape"})
def elu_bp(x: Float, g: Float, *, alpha: float = 1) -> Any:
    """The gradient of `elu`, whose slope at 0 is 1."""
    return ops.select(x == 0, as_dtype_of(g, x.dtype), vjp(elu)(x, g, alpha=alpha))


@form(_X, shapes=ALIKE)
def square(x: Real) -> Any:
    """x * x."""
    return x * x


@form(Sample(np.array([0.5, 3.0])), shapes=ALIKE)
def digamma(x: Float) -> Any:
    """The derivative of `lgamma`. It is +∞ at 0 and at the negative integers."""
    return ops.select((x <= 0) & (x == ops.floor(x)), math.inf, ops.digamma(x))


@form(_PAIR, shapes={**BROADCAST, "a_input": ONE_VALUE})
@rounded_once
def axpy(x: Float, y: Float, a_input: Float = None, *, a: float = 1) -> Any:
    """a * y + x."""
    return (a if a_input is None else ops.reshape(a_input, ())) * y + x


def bounds_in_order(low: float, high: float) -> None:
    """high is not below low."""
    expect(low <= high, "high", f"{low} or more, as low is", high)


@form(
    Sample((2, 3), low=-0.5, high=0.25),
    synonyms="ClipByValue",
    constraints=[bounds_in_order],
    shapes=ALIKE,
)
def clipbyvalue(x: Real, *, low: float, high: float) -> Any:
    """x held between two bounds."""
    if x.dtype not in FLOATS:
        limits = np.iinfo(x.dtype)
        low, high = (int(min(max(each, limits.min), limits.max)) for each in (low, high))
    return ops.clip(x, low, high)


_MERGING = {"xs y": "*shape"}


@form(synonyms="mergesum add_n addn accumulaten accumulate_n", shapes=_MERGING)
@rounded_once
def mergeadd(*xs: Real) -> Any:
    """The sum of arrays of one shape."""
    return functools.reduce(ops.add, xs)


@form(shapes=_MERGING)
@rounded_once
def mergeavg(*xs: Float) -> Any:
    """The mean of arrays of one shape."""
    return mergeadd(*xs) / len(xs)


@form(synonyms="MergeMax", shapes=_MERGING)
def mergemax(*xs: Real) -> Any:
    """The maximum of arrays of one shape. The first to hold it takes the gradient."""
    return functools.reduce(ops.maximum, xs)


@form(synonyms="MergeMaxIndex", i="dtype", outputs="indices", shapes={"xs indices": "*shape"})
def mergemaxindex(*xs: Real, dtype: IntegerType = INT32) -> Any:
    """Which input is the first to hold the maximum."""
    return as_dtype_of(ops.argmax(ops.stack(*xs), axis=0), dtype)


@form(outputs="*ys", gradient=False, shapes={"xs": "..."}, gives=EVERY_DTYPE)
def identity_n(*xs: Data) -> Any:
    """A copy of each input."""
    return xs


@form(_X, shapes=ALIKE)
def check_numerics(x: Float, message: Text = None) -> Any:
    """A copy, or an error if an element is not finite."""
    said = "" if message is None else f" ({' '.join(map(str, message.flat))})"
    return ops.ensure(x, abs(x) < math.inf, expected=f"finite numbers{said}")


@form(Sample((2, 3), dtype="float64"), synonyms="Cast", i="dtype", d="dtype", shapes=ALIKE)
def cast(x: Data, *, dtype: DType) -> Any:
    """x in another dtype."""
    return x.astype(dtype)


def _declare_conversion(name: str, dtype: str) -> None:
    @form(_X, name=f"to_{name}", doc=f"x in {dtype}.", shapes=ALIKE, gives=dtype)
    def convert(x: Number) -> Any:
        return x.astype(dtype)


for _name in ("double", "float32", "float16", "int32", "int64", "uint32", "uint64"):
    _declare_conversion(_name, _name.replace("double", "float64"))


def _unsigned(size: int) -> DType:
    return np.dtype(f"u{size}")


def _bits(x: Any) -> Any:
    return ops.bitcast(x, dtype=_unsigned(x.dtype.itemsize))


def last_axis_fills_dtype(x: TensorSpec, dtype: DType) -> None:
    """For a wider dtype, the last axis of x holds the bytes of one element."""
    count = dtype.itemsize // x.dtype.itemsize
    fits = count <= 1 or (x.rank > 0 and not differ(x.shape[-1], count))
    expect(fits, "x", f"a last axis of {count}, to make a {dtype}", f"shape {x.shape}")


@form(
    Sample(_INTEGERS.inputs[0], dtype="uint8"),
    synonyms="BitCast",
    i="dtype",
    outputs="y!",
    constraints=[last_axis_fills_dtype],
)
def bitcast(x: Real, *, dtype: NumberType) -> Any:
    """The same bytes as another dtype. A narrower one adds a last axis, a wider one takes it."""
    old, new = x.dtype.itemsize, dtype.itemsize
    narrow, wide = sorted((old, new))
    shifts = np.arange(0, 8 * wide, 8 * narrow, dtype=_unsigned(wide))
    bits = _bits(x)
    if new < old:
        bits = (ops.rshift_bits(bits[..., None], shifts) & 256**new - 1).astype(_unsigned(new))
    elif new > old:
        bits = ops.reduce_sum(ops.shift_bits(bits.astype(shifts.dtype), shifts), axes=-1)
    return ops.bitcast(bits, dtype=dtype)


_ROTATING = {"x count": "*#shape", "y": "*shape"}


def _rotated_left(x: Any, count: Any) -> Any:
    width, bits = 8 * x.dtype.itemsize, _bits(x)
    left, right = ((each % width).astype(bits.dtype) for each in (count, -count))
    return ops.bitcast(ops.shift_bits(bits, left) | ops.rshift_bits(bits, right), dtype=x.dtype)


@form(_INTEGERS, shapes=_ROTATING)
def cyclic_shift_bits(x: Index, count: Index) -> Any:
    """The bits of x rotated left."""
    return _rotated_left(x, count.astype(INT64))


@form(_INTEGERS, shapes=_ROTATING)
def cyclic_rshift_bits(x: Index, count: Index) -> Any:
    """The bits of x rotated right."""
    return _rotated_left(x, -count.astype(INT64))


@form(_INTEGERS, shapes={"z": ""}, dtype_of={"y": "x", "z": "int64"}, constraints=[one_size])
def bits_hamming_distance(x: Index, y: Index) -> Any:
    """How many bits differ between two arrays of one dtype and size."""
    ones_in_byte = np.array([byte.bit_count() for byte in range(256)], INT64)
    return ops.reduce_sum(ops.gather(ones_in_byte, bitcast(flat(x) ^ flat(y), dtype="uint8")))


@form(_INTEGERS, outputs="*ys", shapes={"xs": "..."}, gives=INTEGERS)
def toggle_bits(*xs: Index) -> Any:
    """Each input with every bit flipped."""
    return tuple(~x for x in xs)


def _declare_logic(name: str) -> None:
    doc = f"The {name} of bools, or of the bits of truncated numbers, which keep their dtype."

    @form(_INTEGERS, name=f"boolean_{name}", doc=doc, outputs="z!", shapes=BROADCAST, gives="x y")
    def logic(x: Number, y: Number) -> Any:
        dtype = promote(x.dtype, y.dtype)
        if dtype.kind == "b":
            return getattr(ops, f"boolean_{name}")(x, y)
        return getattr(ops, f"bitwise_{name}")(x.astype(INT64), y.astype(INT64)).astype(dtype)


for _name in ("and", "or", "xor"):
    _declare_logic(_name)


@form(_X, shapes=ALIKE, gives="bool")
def boolean_not(x: Number) -> Any:
    """Where x is 0 or false."""
    return ~x if x.dtype.kind == "b" else x == 0


@form(Sample((2, 3), ()), shapes={"x y": "*shape", "threshold": "*#shape"}, gives="uint8")
def compare_and_bitpack(x: Real, threshold: Real) -> Any:
    """x > threshold, as uint8. Unlike TensorFlow's op, it packs nothing."""
    return (x > threshold).astype("uint8")


_QUANTIZED: Any = {
    "b": "narrow",
    "defaults": {"bits": 8, "narrow": False},
    "ranges": {"bits": "[2, 16]"},
    "gives": "x",
    "gradient": False,
}


@form(
    Sample((2, 3), low=-1, high=2),
    synonyms="fake_quant_with_min_max_args",
    shapes=ALIKE,
    **_QUANTIZED,
)
def fake_quant_with_min_max_vars(x: Float, low: float, high: float, **grid: Any) -> Any:
    """`fake_quantize` with one range."""
    expect(low < high, "low, high", "bounds with low < high", (low, high))
    bounds = np.array([low, high], promote(x.dtype, FLOAT32))
    return as_dtype_of(ops.fake_quantize(x, *bounds, **grid), x.dtype)


@form(
    Sample((3, 2), np.array([-1.0, 0]), np.array([2.0, 1])),
    synonyms="fake_quant_with_min_max_args_per_channel",
    shapes={"x y": "*batch n", "low high": vector("n")},
    **_QUANTIZED,
)
def fake_quant_with_min_max_vars_per_channel(x: Float, low: Float, high: Float, **grid: Any) -> Any:
    """`fake_quantize` with a range for each position on the last axis."""
    low, high = (as_dtype_of(flat(each), x.dtype) for each in (low, high))
    low = ops.ensure(low, low < high, argument="low, high", expected="bounds with low < high")
    return ops.fake_quantize(x, low, high, **grid)
