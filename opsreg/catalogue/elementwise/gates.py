"""Activations with the parameters that ONNX gives them, and gated units of two inputs."""

from opsreg import formula as f
from opsreg.catalogue.elementwise.activations import FAR, gelu
from opsreg.catalogue.elementwise.rectifiers import SELU_ALPHA, SELU_SCALE
from opsreg.core.spec import Shape
from opsreg.declaring import Attribute, Family, Sample, TensorSpec
from opsreg.formula import clip, expm1, minimum, where
from opsreg.formula.expr import Expr, Operand, as_number

family = Family("gates")


@family.elementwise
def scaled_elu(x: Expr, *, alpha: Operand = SELU_ALPHA, gamma: Operand = SELU_SCALE) -> Expr:
    """gamma * alpha * (exp(x) - 1) below 0, else gamma * x: `selu` with any constants."""
    return gamma * where(x < 0, alpha * expm1(minimum(x, 0)), x)


@family.elementwise
def clipped_linear(x: Expr, *, alpha: Operand = 0.2, beta: Operand = 0.5) -> Expr:
    """alpha * x + beta, clipped to [0, 1]: `hardsigmoid` with any constants."""
    return clip(alpha * x + beta, 0, 1)


@family.elementwise(
    derivative=lambda x, threshold, bias: (abs(x) > threshold) | (threshold == 0),
    samples=[Sample((3, 7), threshold=1.5, bias=0.25)],
)
def shrink(x: Expr, *, threshold: Operand = 0.5, bias: Operand = 0.0) -> Expr:
    """x + bias below -threshold, x - bias above threshold, and otherwise 0, even for NaN."""
    return where(x < -threshold, x + bias, where(x > threshold, x - bias, 0))


def _gate(x: Expr, alpha: Operand) -> Expr:
    return where(as_number(alpha) == 0, 0, alpha * x)  # x may be infinite


def _swish(x: Expr, alpha: Operand) -> Expr:
    gate = _gate(x, alpha)
    return where(gate < -FAR, 0, x * f.sigmoid(gate))


def _swish_slope(x: Expr, alpha: Operand) -> Expr:
    gate = clip(_gate(x, alpha), -FAR, FAR)
    return f.sigmoid(gate) * (1 + gate * f.sigmoid(-gate))


@family.elementwise(derivative=_swish_slope)
def scaled_swish(x: Expr, *, alpha: Operand = 1.0) -> Expr:
    """x * sigmoid(alpha * x): `swish` with any steepness."""
    return _swish(x, alpha)


def _unbroadcast_shapes(value: TensorSpec) -> dict[str, Shape]:
    return {"value": value.shape}


_ONE_SHAPE = dict.fromkeys(["x", "value", "y"], "*shape")


@family.elementwise(
    derivative=lambda x, value, alpha: (_swish_slope(x, alpha) * value, _swish(x, alpha)),
    shapes=_ONE_SHAPE,
    align=_unbroadcast_shapes,
    samples=[Sample((4,), (4,), alpha=1.702), Sample((3, 5), (3, 5))],
)
def swiglu(x: Expr, value: Expr, *, alpha: Operand = 1.0) -> Expr:
    """x * sigmoid(alpha * x) * value."""
    return _swish(x, alpha) * value


@family.elementwise(
    attributes=[Attribute("approximate", "str", "none", choices=["none", "tanh"])],
    shapes=_ONE_SHAPE,
    align=_unbroadcast_shapes,
    samples=[Sample((4,), (4,), approximate="tanh"), Sample((3, 5), (3, 5))],
)
def geglu(x: Expr, value: Expr, *, approximate: str) -> Expr:
    """gelu(x) * value."""
    activated: Expr = gelu(x, approximate=approximate)
    return activated * value
