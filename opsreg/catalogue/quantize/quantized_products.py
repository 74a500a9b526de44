"""Matrix products and convolutions of 8-bit codes. Their integer sums are exact."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, along, is_one
from opsreg.catalogue.linalg.linalg import product_shapes
from opsreg.catalogue.nn.convolution import conv_shapes, convolved, groups_fit
from opsreg.catalogue.nn.windows import window_fits
from opsreg.catalogue.quantize.quantization import may_be_single, saturated
from opsreg.core.dtypes import FLOAT32, FLOAT64, as_dtypes
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.rules import require_broadcast_to
from opsreg.declaring import Family, Input, Output, Sample, TensorSpec

family = Family("quantized_products")

_BYTES = as_dtypes(["int8", "uint8"])
_CODES = _BYTES + [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
_CONV = lookup(BUILTINS, "conv")
_SHIFT = 1.5 * 2**23
"""Near it float32 has only whole numbers, and float64 is just coarse enough that a tie stays one,
though the ratio of the scales is inexact."""
_SINGLE = ["", "1"]


def _conv_shapes(x_rank: int, group: int) -> dict[str, Any]:
    shapes = conv_shapes(x_rank, group)
    return {
        "x": shapes["x"],
        "weights": shapes["weights"],
        "x_zero_point": _SINGLE,
        "weights_zero_point": ["", "#filters"],
        "z": shapes["y"],
    }


def _convolved(z_zero_point: TensorSpec | None = None, **given: Any) -> TensorSpec:
    return TensorSpec(convolved(**given).shape, z_zero_point.dtype if z_zero_point else "int32")


def _parameters(operand: str, given: dict[str, Any]) -> list[tuple[str, TensorSpec]]:
    """The scale and zero point of an operand, where they have several numbers."""
    named = [(name, given.get(name)) for name in (f"{operand}_scale", f"{operand}_zero_point")]
    return [(name, spec) for name, spec in named if spec and not may_be_single(spec)]


def per_row_and_column(x: TensorSpec, y: TensorSpec, **given: Any) -> None:
    """A scale or zero point is one number, or one for each row of x or each column of y."""
    for name, spec in _parameters("x", given):
        shape = (*spec.shape, 1) if spec.rank == 1 else spec.shape
        require_broadcast_to(name, shape, (*x.shape[:-1], 1))
    for name, spec in _parameters("y", given):
        columns = (*y.shape[:-2], 1, y.shape[-1]) if y.rank > 1 else (1,)
        require_broadcast_to(name, spec.shape, columns)


def _quantized(name: str, dtypes: Any) -> list[Input]:
    return [Input(name, dtypes), Input(f"{name}_scale"), Input(f"{name}_zero_point", dtypes)]


def _codes(*shape: int, dtype: str = "uint8") -> Any:
    """Sample codes, which hop about the dtype's whole range."""
    return (np.arange(np.prod(shape, dtype=int)) * 73 + 131).astype(dtype).reshape(shape)


_SCALE, _Z = np.array(0.125), (np.array(4.0), np.array(100, np.uint8))
_INT8 = _codes(dtype="int8")

family.declare(
    "matmul_integer",
    "(x - x_zero_point) @ (y - y_zero_point), in int32.",
    inputs=[
        Input("x", _BYTES),
        Input("y", _BYTES),
        Input("x_zero_point", _BYTES, optional=True),
        Input("y_zero_point", _BYTES, optional=True),
    ],
    outputs=[Output("z", "int32")],
    shapes=product_shapes(),
    dtype_of={"x_zero_point": "x", "y_zero_point": "y", "z": "int32"},
    constraints=[per_row_and_column],
    samples=[
        Sample(_codes(2, 3, 4), _codes(4, 5, dtype="int8"), _codes(), None),
        Sample(_codes(3, 4), _codes(2, 4, 5), _codes(3), _codes(2, 1, 5)),
        Sample(_codes(600), _codes(600), None, None),
        Sample(_codes(3, 4), _codes(4, 2), _codes(4), None, violates="per_row_and_column"),
    ],
)

_X = (_codes(3, 4), _SCALE, _codes())


def _wide(parameter: Tensor) -> Tensor:
    """In float64, and of rank 0 if it is one number."""
    is_single = all(map(is_one, parameter.shape))
    return (ops.reshape(parameter, []) if is_single else parameter).astype(FLOAT64)


def _per_row(parameter: Tensor) -> Tensor:
    wide = _wide(parameter)
    return wide[:, None] if wide.ndim == 1 else wide


def _requantized(sums: Tensor, scale: Tensor, z_scale: Tensor, zero_point: Tensor) -> Tensor:
    if zero_point.dtype not in _BYTES:
        return ops.quantize_linear(sums.astype(FLOAT64) * scale, _wide(z_scale), zero_point)
    whole = (sums.astype(FLOAT64) * (scale / _wide(z_scale)) + _SHIFT).astype(FLOAT32)
    return saturated(whole + (zero_point.astype(FLOAT32) - _SHIFT), dtype=zero_point.dtype)


@family.define(
    inputs=[*_quantized("x", _CODES), *_quantized("y", _CODES), *_quantized("z", _CODES)[1:]],
    outputs=[Output("z", _CODES)],
    shapes={**product_shapes(), "z_scale": _SINGLE, "z_zero_point": _SINGLE},
    dtype_of={"x_zero_point": "x", "y_zero_point": "y", "z": "z_zero_point"},
    constraints=[per_row_and_column],
    samples=[
        Sample(*_X, _codes(2, 4, 2, dtype="int8"), np.array([0.25, 0.5]), _INT8, *_Z),
        Sample(_codes(2, 4), np.array([0.25, 0.5]), _codes(2), _codes(4), _SCALE, _codes(), *_Z),
        Sample(*_X, _codes(4, 2), _SCALE, _codes(4), *_Z, violates="per_row_and_column"),
    ],
    gradient=False,
)
def quantized_matmul(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    """The product of the matrices that x and y stand for, quantized by z's scale and zero point."""
    if x.dtype in _BYTES and y.dtype in _BYTES:
        sums = ops.matmul_integer(x, y, x_zero_point, y_zero_point)
    else:
        sums = (x.astype(FLOAT64) - _per_row(x_zero_point)) @ (
            y.astype(FLOAT64) - _wide(y_zero_point)
        )
    rows, columns = _per_row(x_scale), _wide(y_scale)
    # A vector leaves the product without one of its axes.
    rows = rows[..., 0] if y.ndim == 1 and rows.ndim else rows
    columns = columns[..., 0, :] if x.ndim == 1 and columns.ndim > 1 else columns
    return _requantized(sums, rows * columns, z_scale, z_zero_point)


_IMAGE = _codes(2, 4, 5, 3)

family.declare(
    "conv_integer",
    "`conv` of x - x_zero_point and weights - weights_zero_point, in int32.",
    inputs=[
        Input("x", _BYTES),
        Input("weights", _BYTES),
        Input("x_zero_point", _BYTES, optional=True),
        Input("weights_zero_point", _BYTES, optional=True),
    ],
    outputs=[Output("z", "int32")],
    attributes=_CONV.attributes,
    shapes=_conv_shapes,
    dtype_of={"x_zero_point": "x", "weights_zero_point": "weights"},
    constraints=[groups_fit, window_fits],
    infer=_convolved,
    samples=[
        Sample(_IMAGE, _codes(6, 2, 2, 2), _codes(), _codes(6), group=2, pads=(1, 0, 1, 1)),
        Sample(_codes(1, 200, 4), _codes(2, 200, 3), None, None),
        Sample(_IMAGE, _codes(2, 3, 1, 1), None, None, group=2, violates="groups_fit"),
        Sample(_IMAGE, _codes(2, 4, 6, 1), None, None, violates="window_fits"),
    ],
)

_X, _FILTERS = (_IMAGE, _SCALE, _codes()), _codes(2, 4, 2, 2, dtype="int8")


@family.define(
    inputs=[
        *_quantized("x", _BYTES),
        *_quantized("weights", _BYTES),
        *_quantized("z", _BYTES)[1:],
        Input("bias", "int32", "In units of x_scale * weights_scale.", optional=True),
    ],
    outputs=[Output("z", _BYTES)],
    attributes=_CONV.attributes,
    shapes=lambda x_rank, group: {
        **_conv_shapes(x_rank, group),
        **dict.fromkeys(["x_scale", "z_scale", "z_zero_point"], _SINGLE),
        "weights_scale": ["", "#filters"],
        "bias": "filters",
    },
    dtype_of={"x_zero_point": "x", "weights_zero_point": "weights", "z": "z_zero_point"},
    constraints=[groups_fit, window_fits],
    infer=_convolved,
    samples=[
        Sample(*_X, _FILTERS, np.array([0.0625, 0.03125]), _INT8, *_Z, _codes(2, dtype="int32")),
        Sample(*_X, _FILTERS, _SCALE, _INT8, *_Z, None, strides=(2, 1), auto_pad="SAME_UPPER"),
        Sample(*_X, _FILTERS, _SCALE, _INT8, *_Z, None, group=2, violates="groups_fit"),
        Sample(*_X, _FILTERS, _SCALE, _INT8, *_Z, None, pads=(1,), violates="window_fits"),
    ],
    gradient=False,
)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
    bias: Tensor,
    **attributes: Any,
) -> Tensor:
    """`conv` of what x and weights stand for, quantized by z's scale and zero point."""
    sums = ops.conv_integer(x, weights, x_zero_point, weights_zero_point, **attributes)
    if bias is not None:
        sums = sums + along(bias, 1, x.ndim)
    scale = _wide(x_scale) * along(weights_scale, 1, x.ndim).astype(FLOAT64)
    return _requantized(sums, scale, z_scale, z_zero_point)
