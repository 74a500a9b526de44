"""ReLU and its relatives: activations made of pieces that meet at a kink.

Each condition is written so that NaN takes the side that passes it on, and so that the kink
belongs to the side whose slope libnd4j uses there.
"""

import math
from typing import Any

from opsreg import ops
from opsreg.core.dtypes import FLOATS, REALS
from opsreg.core.rules import differ, require_broadcast_to
from opsreg.core.spec import Shape, element_count
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec
from opsreg.formula import clip, exp, expm1, minimum, tanh, where
from opsreg.formula.expr import Expr, Operand

family = Family("rectifiers")

SELU_SCALE = 1.0507009873554805
SELU_ALPHA = 1.6732632423543772


def _leaky(x: Expr, slope: Operand) -> Expr:
    return where(x < 0, slope * x, x)


def _shared(shared_axes: tuple[int, ...], rank: int) -> list[int]:
    return [axis if axis > 0 else axis + rank - 1 for axis in shared_axes]


def _alpha_shape(x: TensorSpec, shared_axes: tuple[int, ...]) -> Shape:
    shared = _shared(shared_axes, x.rank)
    return tuple(1 if axis in shared else x.shape[axis] for axis in range(1, x.rank))


def x_rank(x: TensorSpec) -> None:
    """x has rank 2 or more."""
    if x.rank < 2:
        raise Mismatch("x", "rank 2 or more", f"rank {x.rank}, shape {x.shape}")


def shared_axes_in_range(x: TensorSpec, shared_axes: tuple[int, ...]) -> None:
    """Each shared axis, with rank - 1 added if it is 0 or less, is from 1 to rank - 1."""
    for given, axis in zip(shared_axes, _shared(shared_axes, x.rank), strict=True):
        if not 1 <= axis < x.rank:
            expected = f"axes from 1 to {x.rank - 1} for x of shape {x.shape}"
            raise Mismatch("shared_axes", expected, _explain_axis(given, axis))


def _explain_axis(given: int, axis: int) -> str:
    return f"{given}" if given > 0 else f"{given} (axis {axis}, with rank - 1 added)"


def alpha_size(x: TensorSpec, alpha: TensorSpec, shared_axes: tuple[int, ...]) -> None:
    """alpha has as many elements as x.shape[1:] with 1 at each shared axis."""
    shape = _alpha_shape(x, shared_axes)
    count = element_count(shape)
    known_factor = element_count(dim for dim in shape if isinstance(dim, int)) or 1
    if differ(alpha.size, count) or (alpha.size or 0) % known_factor:
        axes = ", ".join(map(_explain_axis, shared_axes, _shared(shared_axes, x.rank))) or "none"
        size = f"a multiple of {known_factor}" if count is None else count
        raise Mismatch(
            "alpha",
            f"{size} elements, as in shape {shape}, for x {x.shape} and shared axes {axes}",
            f"{alpha.size} in shape {alpha.shape}",
        )


@family.elementwise(
    inputs=[Input("x", REALS), Input("alpha", FLOATS, "The slopes below 0.")],
    attributes=[
        Attribute("shared_axes", "ints", (), "Axes along which one slope serves.", position="i0:")
    ],
    constraints=[x_rank, shared_axes_in_range, alpha_size],
    align=lambda x, shared_axes: {"alpha": _alpha_shape(x, shared_axes)},
    samples=[
        Sample((2, 3, 4), (3, 4)),
        Sample((2, 3, 4, 5), (3, 1, 1), shared_axes=(2, 3)),
        Sample((2, 3, 4, 5), (5, 3), shared_axes=(-1, 2)),
        Sample((3, 4, 5), (4,), shared_axes=(0,)),
        Sample((3, 4, 5), (5,), shared_axes=(1,)),
        Sample((4, 7), (), shared_axes=(1,)),
        Sample((2, 2, 9, 11), (2,), shared_axes=(2, 3)),
        Sample((3,), (), violates="x_rank"),
        Sample((2, 3), (3,), shared_axes=(-1,), violates="shared_axes_in_range"),
        Sample((2, 3, 4), (3,), violates="alpha_size"),
    ],
)
def prelu(x: Expr, alpha: Expr, *, shared_axes: tuple[int, ...]) -> Expr:
    """Parametric ReLU: alpha * x below 0, else x.

    alpha has as many elements as `x.shape[1:]` with 1 at each shared axis, and is reshaped to that
    in C order. As in libnd4j, a shared axis of 0 or less has rank - 1 added: **0 is the last axis
    and -1 the one before it**. An integer x takes alpha's dtype. The slope at 0 is 1.
    """
    return _leaky(x, alpha)


def _without_surplus_ones(shape: Shape, rank: int) -> Shape:
    while len(shape) > rank and not differ(shape[0], 1):
        shape = shape[1:]
    return shape


def slope_broadcasts(x: TensorSpec, slope: TensorSpec) -> None:
    """slope broadcasts to the shape of x from the right."""
    require_broadcast_to("slope", _without_surplus_ones(slope.shape, x.rank), x.shape)


@family.elementwise(
    inputs=[Input("x", REALS)],
    constraints=[slope_broadcasts],
    align=lambda x, slope: {"slope": _without_surplus_ones(slope.shape, x.rank)},
    samples=[
        Sample((2, 3, 4), (4,)),
        Sample((2, 3, 4, 5), (3, 1, 1)),
        Sample((2, 3), (2, 3)),
        Sample((5,), ()),
        Sample((), (1,)),
    ],
)
def prelu_broadcast(x: Expr, slope: Expr) -> Expr:
    """Parametric ReLU whose slope broadcasts to x from the right, as in ONNX and DJL."""
    return _leaky(x, slope)


@family.elementwise(synonyms=["leakyrelu"])
def lrelu(x: Expr, *, alpha: Operand = 0.01) -> Expr:
    """Leaky ReLU: alpha * x below 0, else x. The slope at 0 is 1."""
    return _leaky(x, alpha)


@family.elementwise(derivative=False)
def leakyreluderivative(x: Expr, *, alpha: Operand = 0.01) -> Expr:
    """The slope of `lrelu` itself: alpha below 0, else 1."""
    return where(x < 0, alpha, where(x >= 0, 1, x))


@family.elementwise
def elu(x: Expr, *, alpha: Operand = 1.0) -> Expr:
    """x above 0, else alpha * (exp(x) - 1). The slope at 0 is alpha."""
    return where(x > 0, x, alpha * expm1(minimum(x, 0)))


@family.elementwise
def selu(x: Expr) -> Expr:
    """Scaled ELU: 1.0507 * x above 0, else 1.0507 * 1.6733 * (exp(x) - 1)."""
    return where(x > 0, SELU_SCALE * x, SELU_SCALE * SELU_ALPHA * expm1(minimum(x, 0)))


def alpha_nonzero(alpha: float) -> None:
    """alpha is not 0."""
    if alpha == 0:
        raise Mismatch("alpha", "a number other than 0", alpha)


@family.elementwise(
    derivative=lambda x, alpha: where(x > 0, 1, exp(x / alpha)), constraints=[alpha_nonzero]
)
def celu(x: Expr, *, alpha: Operand = 1.0) -> Expr:
    """Continuously differentiable ELU: x above 0, else alpha * (exp(x / alpha) - 1)."""
    # Near 0 it is x to the last digit, and the quotient may have underflowed.
    is_linear = (x > 0) | (abs(x / alpha) < 1e-20) | (abs(alpha) == math.inf)
    return where(is_linear, x, alpha * expm1(x / alpha))


@family.elementwise(gradient_synonyms=["ReluGrad"])
def relu(x: Expr, *, cutoff: Operand = 0.0) -> Expr:
    """max(x, cutoff). The slope at the cutoff is 0."""
    return where(x <= cutoff, cutoff, x)


@family.elementwise
def relu6(x: Expr, *, cutoff: Operand = 0.0) -> Expr:
    """min(max(x, cutoff), 6). The slope at both kinks is 0."""
    raised = where(x <= cutoff, cutoff, x)
    return where(raised >= 6, 6, raised)


@family.elementwise
def thresholdedrelu(x: Expr, *, theta: Operand = 0.0) -> Expr:
    """x above theta, else 0."""
    return where(x <= theta, 0, x)


@family.elementwise(synonyms=["hard_sigmoid"])
def hardsigmoid(x: Expr) -> Expr:
    """0.2 * x + 0.5, clipped to [0, 1]. The slope at both kinks is 0.2."""
    return (clip(x, -2.5, 2.5) + 2.5) * 0.2


@family.elementwise
def hardtanh(x: Expr) -> Expr:
    """x clipped to [-1, 1]. The slope at both kinks is 1."""
    return clip(x, -1, 1)


@family.elementwise(derivative=lambda x: where(x <= -3, 0, where(x >= 3, 1, (x + 1.5) / 3)))
def hardswish(x: Expr) -> Expr:
    """x * clip(x / 6 + 0.5, 0, 1). The slope is 0 at -3 and 1 at 3."""
    return where(x <= -3, 0, where(x >= 3, x, x * ((x + 3) / 6)))


@family.elementwise(synonyms=["rectified_tanh"])
def rectifiedtanh(x: Expr) -> Expr:
    """max(0, tanh(x)). The slope at 0 is 0."""
    return where(x <= 0, 0, tanh(x))


@family.define(
    shapes={"x": "*batch n", "y": "*batch 2*n"}, samples=[Sample((5,)), Sample((2, 3, 4))]
)
def crelu(x: Any) -> Any:
    """Concatenated ReLU: relu(x) and relu(-x), joined on the last axis."""
    return ops.concat(relu(x), relu(-x), axis=-1)
