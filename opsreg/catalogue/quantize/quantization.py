"""Linear quantization, where a code q stands for (q - zero_point) * scale."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import dtype_among
from opsreg.catalogue.composing import (
    Tensor,
    along,
    as_dtype_of,
    at_least,
    filled,
    is_one,
    positions,
    summed_like,
    total_like,
    widened,
)
from opsreg.catalogue.elementwise.casts import SATURATE
from opsreg.core.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    DType,
    as_dtypes,
    compute_dtype,
)
from opsreg.core.rules import differ, normal_axis, shapes_differ
from opsreg.core.spec import Shape
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec
from opsreg.formula import cast, clip, minimum, where
from opsreg.formula.expr import Expr

family = Family("quantization")

_CODES = (
    as_dtypes(["uint8", "int8", "int16", "uint16", "int32"])
    + NARROW_INTEGERS
    + [name for name in NARROW_FLOATS.names if name != "float8_e8m0fnu"]
)
_SCALES = FLOATS + as_dtypes("float8_e8m0fnu")
_INT32 = as_dtypes("int32")

_GRANULARITY = [
    Attribute("axis", "int", 1, "The axis along which the scale varies, if it does."),
    Attribute("block_size", "int", 0, "Neighbours that share a scale; 0 is off.", range="[0, inf)"),
]
_QUANTIZING = [
    *_GRANULARITY,
    Attribute("dtype", "dtype", None, "The codes' dtype."),
    Attribute("precision", "dtype", None, "The dtype to divide in. By default, scale's."),
    SATURATE,
]
_SCALE_DOC = "One number, a vector along axis, or of x's rank with one number for each block."


def may_be_single(spec: TensorSpec) -> bool:
    """Whether it could be one number, which models write with rank 0 or 1."""
    return not spec.shape or (spec.rank == 1 and not differ(spec.shape[0], 1))


def _scale_shape(x: TensorSpec, axis: int, block_size: int) -> Shape:
    axis = normal_axis(axis, x.rank)
    length = x.shape[axis]
    if not block_size:
        return (length,)
    blocks = -(-length // block_size) if isinstance(length, int) else None
    return (*x.shape[:axis], blocks, *x.shape[axis + 1 :])


def scale_fits(x: TensorSpec, scale: TensorSpec, axis: int, block_size: int) -> None:
    """scale is one number, or has one for each index along axis, or one for each block."""
    if may_be_single(scale) and (scale.rank == 0 or not block_size):
        return
    expected = _scale_shape(x, axis, block_size)
    if shapes_differ(scale.shape, expected):
        reason = f"for x of shape {x.shape}, axis {axis} and block_size {block_size}"
        raise Mismatch("scale", f"one number or shape {expected}, {reason}", f"shape {scale.shape}")


def zero_point_shape(scale: TensorSpec, zero_point: TensorSpec | None) -> None:
    """zero_point has the shape of scale."""
    if zero_point is None or (may_be_single(scale) and may_be_single(zero_point)):
        return
    if shapes_differ(scale.shape, zero_point.shape):
        raise Mismatch(
            "zero_point", f"shape {scale.shape}, like scale", f"shape {zero_point.shape}"
        )


def zero_point_dtype(zero_point: TensorSpec | None, dtype: DType | None) -> None:
    """zero_point has the dtype asked for."""
    if zero_point is not None and dtype is not None and zero_point.dtype != dtype:
        raise Mismatch("zero_point", f"the codes' dtype, {dtype}", zero_point.dtype)


def _quantized(x: TensorSpec, zero_point: TensorSpec | None, dtype: DType | None) -> TensorSpec:
    implied = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    return TensorSpec(x.shape, implied if dtype is None else dtype)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, in a shape that broadcasts to x."""
    if all(map(is_one, parameter.shape)):
        return ops.reshape(parameter, [])
    if block_size:
        return ops.gather(parameter, positions(x, x.shape[axis]) // block_size, axis=axis)
    return along(parameter, axis, x.ndim)


def _summed(terms: Tensor, scale: Tensor, axis: int, block_size: int) -> Tensor:
    """The gradient of `_spread`."""
    if all(map(is_one, scale.shape)):
        return total_like(terms, scale)
    if not block_size:
        return ops.reshape(summed_like(terms, along(scale, axis, terms.ndim)), list(scale.shape))
    axis %= terms.ndim
    length, blocks = terms.shape[axis], scale.shape[axis]
    width = length + block_size - at_least(length, block_size)
    whole = ops.pad(terms, [0, blocks * width - length], None, [axis])
    split = [*scale.shape[: axis + 1], width, *scale.shape[axis + 1 :]]
    return ops.reduce_sum(ops.reshape(whole, split), axes=axis + 1)


def _centred(
    codes: Tensor, scale: Tensor, zero_point: Tensor, g: Tensor, **granularity: Any
) -> Tensor:
    """codes - zero_point, in a dtype that holds it and suits g."""
    dtype = FLOAT64 if codes.dtype.itemsize == 4 else compute_dtype(g.dtype)
    ones = filled(g, list(scale.shape), 1, dtype)
    return ops.dequantize_linear(codes, ones, zero_point, **granularity)


def _scale_gradient(
    x: Tensor, scale: Tensor, zero_point: Tensor, g: Tensor, *, dtype: Any, **granularity: Any
) -> Tensor:
    return _summed(_centred(x, scale, zero_point, g, **granularity) * g, scale, **granularity)


def _steps(x: Tensor, scale: Tensor, precision: DType | None) -> Tensor:
    """x / scale, rounded as `quantize_linear` rounds it."""
    if precision is None:
        others = FLOAT64 if scale.dtype in _INT32 else FLOAT32
        precision = scale.dtype if scale.dtype in FLOATS else others
    return widened((x.astype(precision) / scale.astype(precision)).astype(precision))[0]


def _straight_through(*inputs: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
    x, scale, zero_point, out_scale, out_zero_point, g = inputs
    granularity = {name: attributes[name] for name in ("axis", "block_size")}
    codes = ops.quantize_linear(x, scale, zero_point, **attributes)
    divisor = _spread(scale, x, **granularity)
    steps = _steps(x, divisor, attributes["precision"])
    centred = _centred(codes, scale, zero_point, steps, **granularity)
    if codes.dtype in NARROW_FLOATS:
        offset = 0 if zero_point is None else _spread(zero_point.astype(FLOAT32), x, **granularity)
        largest = float(ops.cast(np.float32(1e30), dtype=codes.dtype, saturate=True))
        inside = abs(steps + offset) <= largest
    else:
        inside = ops.rint(steps) == centred
    (g,) = widened(g)
    dx, steps = ops.select(inside, g, 0), ops.select(inside, steps, 0)
    if out_scale is None:
        return dx, _summed((centred - steps) * g, scale, **granularity), None
    factor = _spread(out_scale, x, **granularity)
    dx = dx * (as_dtype_of(factor, g.dtype) / as_dtype_of(divisor, g.dtype))
    dout = _scale_gradient(codes, out_scale, out_zero_point, g, dtype=None, **granularity)
    return dx, -_summed(dx * steps, scale, **granularity), dout


_ONE_SCALE = np.array(0.0625)
_THREE_SCALES = np.array([0.25, 0.03125, 2.0])
_BLOCK_SCALES = np.array([[0.25, 0.03125], [0.5, 2.0]])
_THREE_ZEROS = np.array([-100, 0, 120], np.int8)
_SOME_CODES = np.array([[-128, 0, 127], [5, -6, 77]], np.int8)

family.declare(
    "quantize_linear",
    """x / scale, rounded to nearest even, plus zero_point, saturated to the codes' dtype.

    That dtype is `dtype`, or else zero_point's, or else uint8. NaN gives the integer code 0.

    In a graph or a definition, a gradient passes straight through this op and a
    `dequantize_linear` of its codes, except where x saturated. The scale's gradient is that of
    PyTorch's learnable fake quantization. A gradient through any other use of codes is refused.
    """,
    inputs=[
        Input("x", FLOATS + _INT32),
        Input("scale", _SCALES + _INT32, _SCALE_DOC),
        Input("zero_point", _CODES, optional=True),
    ],
    outputs=[Output("y", _CODES)],
    attributes=_QUANTIZING,
    shapes={"x": "*shape", "y": "*shape"},
    constraints=[
        scale_fits,
        zero_point_shape,
        zero_point_dtype,
        dtype_among(_CODES),
        dtype_among(FLOATS, "precision"),
    ],
    infer=_quantized,
    samples=[
        Sample((2, 5), _ONE_SCALE, None),
        Sample((2, 3, 4), _THREE_SCALES, _THREE_ZEROS),
        Sample((2, 3), _BLOCK_SCALES, None, block_size=2, dtype="int16", precision="float32"),
        Sample((2, 4), _THREE_SCALES, None, violates="scale_fits"),
        Sample((2, 3), _ONE_SCALE, _THREE_ZEROS, violates="zero_point_shape"),
        Sample((2, 3), _THREE_SCALES, _THREE_ZEROS, dtype="uint8", violates="zero_point_dtype"),
        Sample((2,), _ONE_SCALE, None, dtype="float32", violates="dtype_allowed"),
        Sample((2,), _ONE_SCALE, None, precision="int8", violates="precision_allowed"),
    ],
)


family.declare(
    "dequantize_linear",
    "(x - zero_point) * scale.",
    inputs=[
        Input("x", _CODES),
        Input("scale", _SCALES, _SCALE_DOC),
        Input("zero_point", _CODES, optional=True),
    ],
    outputs=[Output("y", FLOATS)],
    attributes=[
        *_GRANULARITY,
        Attribute("dtype", "dtype", None, "The result's dtype. By default, scale's."),
    ],
    shapes={"x": "*shape", "y": "*shape"},
    dtype_of={"zero_point": "x", "y": "dtype scale float"},
    constraints=[scale_fits, zero_point_shape],
    gradient_rule=_scale_gradient,
    samples=[
        Sample(_SOME_CODES, _ONE_SCALE, None),
        Sample(_SOME_CODES, _THREE_SCALES, _THREE_ZEROS, axis=-1),
        Sample(_SOME_CODES, _BLOCK_SCALES, None, block_size=2, dtype="float32"),
        Sample(_SOME_CODES, _THREE_SCALES, None, axis=0, violates="scale_fits"),
        Sample(_SOME_CODES, _ONE_SCALE, _THREE_ZEROS, violates="zero_point_shape"),
    ],
)


@family.define(
    inputs=[
        Input("x"),
        Input("scale", _SCALES + _INT32),
        Input("zero_point", _CODES, optional=True),
        Input("out_scale", _SCALES, optional=True),
        Input("out_zero_point", _CODES, optional=True),
    ],
    attributes=_QUANTIZING,
    gradient=_straight_through,
)
def _fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    out_scale: Tensor,
    out_zero_point: Tensor,
    **given: Any,
) -> Tensor:
    """quantize_linear and then dequantize_linear, with a gradient that ignores the rounding.

    Without `out_scale`, both use the same scale and zero point.
    """
    codes = ops.quantize_linear(x, scale, zero_point, **given)
    back = (scale, zero_point) if out_scale is None else (out_scale, out_zero_point)
    return ops.dequantize_linear(
        codes, *back, axis=given["axis"], block_size=given["block_size"], dtype=x.dtype
    )


@family.elementwise(
    name="_saturated",
    attributes=[Attribute("dtype", "dtype", "uint8")],
    outputs=[Output("y", _CODES)],
    infer=lambda x, dtype: TensorSpec(x.shape, dtype),
    derivative=False,
)
def saturated(x: Expr, *, dtype: DType) -> Expr:
    """Whole numbers as the nearest that an integer dtype of 8 or 16 bits holds. NaN gives 0."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    # Without a sign, the lower limit catches NaN at no cost.
    return cast(clip(x, low, high) if low else minimum(where(x > 0, x, 0), high), dtype)


@family.define(
    inputs=[Input("x", "float32")],
    outputs=[Output("y", "uint8"), Output("scale", "float32"), Output("zero_point", "uint8")],
    shapes={"x": "*shape", "y": "*shape", "scale": "", "zero_point": ""},
    infer=None,
    gradient=False,
    samples=[Sample((3, 7)), Sample(np.array([1.0, 2.5])), Sample(np.zeros(3)), Sample((2, 0))],
)
def dynamic_quantize_linear(x: Any) -> Any:
    """x in uint8, with the scale and zero point whose 256 codes span x and 0.

    If x holds nothing but 0, the scale is 1.
    """
    low, high = ops.minimum(ops.reduce_min(x), 0), ops.maximum(ops.reduce_max(x), 0)
    scale = (high - low) / 255
    # The span may overflow where its 255th part does not.
    scale = ops.select(ops.isinf(scale), high / 255 - low / 255, scale)
    scale = ops.select(ops.equals(scale, 0), 1, scale)
    zero_point = saturated(ops.rint(-low / scale))
    return saturated(ops.rint(x / scale) + zero_point.astype("float32")), scale, zero_point
