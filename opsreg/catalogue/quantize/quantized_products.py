"""Matrix products and convolutions of 8-bit codes. Their integer sums are exact."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.catalogue.linalg import linalg  # noqa: F401  (it declares matmul)
from opsreg.catalogue.nn import convolution  # noqa: F401  (it declares conv)
from opsreg.catalogue.quantize.quantization import may_be_single, require_code_dtype
from opsreg.core.dtypes import FLOAT32, as_dtypes
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Constraint, Input, OpDef, Output, Rule, Sample
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.rules import constraint, require_broadcast_to, shapes_differ
from opsreg.core.spec import Shape, TensorSpec
from opsreg.declaring.family import Family

family = Family("quantized_products")

_BYTES = as_dtypes(["int8", "uint8"])
_CODES = _BYTES + [f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
_MATMUL, _CONV = lookup(BUILTINS, "matmul"), lookup(BUILTINS, "conv")


def _float_shape(op: OpDef, arguments: dict[str, Any]) -> Shape:
    """The shape that the float op gives, after its checks, on the arguments that it shares."""
    given = {each.name: arguments.get(each.name, each.default) for each in op.attributes}
    for part in op.inputs:
        spec = arguments.get(part.name)
        given[part.name] = spec and TensorSpec(spec.shape, FLOAT32)
    for each in op.constraints:
        each.check(given)
    shape: Shape = op.infer(given).shape
    return shape


def _valid_for(op: OpDef) -> Constraint:
    doc = f"The shapes and attributes are valid for `{op.name}`."
    return Constraint("shapes_valid", doc, Rule(lambda **given: _float_shape(op, given)))


def _result(op: OpDef) -> Callable[..., TensorSpec]:
    def infer(z_zero_point: TensorSpec | None = None, **given: Any) -> TensorSpec:
        return TensorSpec(_float_shape(op, given), z_zero_point.dtype if z_zero_point else "int32")

    return infer


def _zero_point_dtypes(*operands: str) -> Constraint:
    def check(*specs: TensorSpec) -> None:
        for name, codes, zero_point in zip(operands, specs[::2], specs[1::2], strict=True):
            require_code_dtype(f"{name}_zero_point", zero_point, codes.dtype)

    needs = [each for name in operands for each in (name, f"{name}_zero_point")]
    return constraint("zero_point_dtypes", "A zero point has its codes' dtype.", needs, check)


def _parameters(operand: str, given: dict[str, Any]) -> list[tuple[str, TensorSpec]]:
    """The scale and zero point of an operand, where they have several numbers."""
    named = [(name, given.get(name)) for name in (f"{operand}_scale", f"{operand}_zero_point")]
    return [(name, spec) for name, spec in named if spec and not may_be_single(spec)]


def _require_single(operand: str, given: dict[str, Any]) -> None:
    for name, spec in _parameters(operand, given):
        raise Mismatch(name, "one number", f"shape {spec.shape}")


def per_row_and_column(x: TensorSpec, y: TensorSpec, **given: Any) -> None:
    """A scale or zero point is one number, or one for each row of x or each column of y."""
    for name, spec in _parameters("x", given):
        shape = (*spec.shape, 1) if spec.rank == 1 else spec.shape
        require_broadcast_to(name, shape, (*x.shape[:-1], 1))
    for name, spec in _parameters("y", given):
        columns = (*y.shape[:-2], 1, y.shape[-1]) if y.rank > 1 else (1,)
        require_broadcast_to(name, spec.shape, columns)
    _require_single("z", given)


def per_channel(weights: TensorSpec, **given: Any) -> None:
    """A scale or zero point is one number. That of weights may have one for each output channel."""
    for name, spec in _parameters("weights", given):
        if shapes_differ(spec.shape, weights.shape[:1]):
            raise Mismatch(name, f"one number or shape {weights.shape[:1]}", f"shape {spec.shape}")
    _require_single("x", given)
    _require_single("z", given)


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
    constraints=[_valid_for(_MATMUL), _zero_point_dtypes("x", "y"), per_row_and_column],
    infer=_result(_MATMUL),
    samples=[
        Sample(_codes(2, 3, 4), _codes(4, 5, dtype="int8"), _codes(), None),
        Sample(_codes(3, 4), _codes(2, 4, 5), _codes(3), _codes(2, 1, 5)),
        Sample(_codes(600), _codes(600), None, None),
        Sample(_codes(3, 4), _codes(3, 4), None, None, violates="shapes_valid"),
        Sample(_codes(3, 4), _codes(4, 2), _INT8, None, violates="zero_point_dtypes"),
        Sample(_codes(3, 4), _codes(4, 2), _codes(4), None, violates="per_row_and_column"),
    ],
)

_X = (_codes(3, 4), _SCALE, _codes())

family.declare(
    "quantized_matmul",
    "The product of the matrices that x and y stand for, quantized by z's scale and zero point.",
    inputs=[*_quantized("x", _CODES), *_quantized("y", _CODES), *_quantized("z", _CODES)[1:]],
    outputs=[Output("z", _CODES)],
    constraints=[_valid_for(_MATMUL), _zero_point_dtypes("x", "y"), per_row_and_column],
    infer=_result(_MATMUL),
    samples=[
        Sample(*_X, _codes(2, 4, 2, dtype="int8"), np.array([0.25, 0.5]), _INT8, *_Z),
        Sample(_codes(2, 4), np.array([0.25, 0.5]), _codes(2), _codes(4), _SCALE, _codes(), *_Z),
        Sample(*_X, *_X, *_Z, violates="shapes_valid"),
        Sample(*_X, _codes(4, 2), _SCALE, _INT8, *_Z, violates="zero_point_dtypes"),
        Sample(*_X, _codes(4, 2), _SCALE, _codes(4), *_Z, violates="per_row_and_column"),
    ],
)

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
    constraints=[_valid_for(_CONV), _zero_point_dtypes("x", "weights"), per_channel],
    infer=_result(_CONV),
    samples=[
        Sample(_IMAGE, _codes(6, 2, 2, 2), _codes(), _codes(6), group=2, pads=(1, 0, 1, 1)),
        Sample(_codes(1, 200, 4), _codes(2, 200, 3), None, None),
        Sample(_IMAGE, _codes(2, 3, 1, 1), None, None, violates="shapes_valid"),
        Sample(_IMAGE, _codes(2, 4, 1, 1), _INT8, None, violates="zero_point_dtypes"),
        Sample(_IMAGE, _codes(2, 4, 1, 1), None, _codes(3), violates="per_channel"),
    ],
)

_X, _FILTERS = (_IMAGE, _SCALE, _codes()), _codes(2, 4, 2, 2, dtype="int8")

family.declare(
    "quantized_conv",
    "`conv` of what x and weights stand for, quantized by z's scale and zero point.",
    inputs=[
        *_quantized("x", _BYTES),
        *_quantized("weights", _BYTES),
        *_quantized("z", _BYTES)[1:],
        Input("bias", "int32", "In units of x_scale * weights_scale.", optional=True),
    ],
    outputs=[Output("z", _BYTES)],
    attributes=_CONV.attributes,
    constraints=[_valid_for(_CONV), _zero_point_dtypes("x", "weights"), per_channel],
    infer=_result(_CONV),
    samples=[
        Sample(*_X, _FILTERS, np.array([0.0625, 0.03125]), _INT8, *_Z, _codes(2, dtype="int32")),
        Sample(*_X, _FILTERS, _SCALE, _INT8, *_Z, None, strides=(2, 1), auto_pad="SAME_UPPER"),
        Sample(*_X, _FILTERS, _SCALE, _INT8, *_Z, None, group=2, violates="shapes_valid"),
        Sample(*_X, _FILTERS, _SCALE, _codes(), *_Z, None, violates="zero_point_dtypes"),
        Sample(*_X, _FILTERS, np.ones(3), _INT8, *_Z, None, violates="per_channel"),
    ],
)
