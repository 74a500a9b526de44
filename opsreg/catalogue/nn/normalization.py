"""Layer normalisation, and the rules that the other normalisations share with it."""

from collections.abc import Iterable
from typing import Any

from opsreg import ops
from opsreg.catalogue.checks import common_dtype
from opsreg.catalogue.reduce import blocks
from opsreg.catalogue.reduce.blocks import from_the_right, is_double
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import promote
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Output, Sample
from opsreg.core.rules import named, normal_axes, require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("normalization")

EPSILON = Attribute("epsilon", "float", 1e-5)


@named("axes_valid")
def normalized_axes_valid(x: TensorSpec, axes: tuple[int, ...]) -> None:
    """axes names one or more axes of x, each once."""
    if not normal_axes(axes, x.rank):
        raise Mismatch("axes", "one or more axes", axes)


def epsilon_nonnegative(epsilon: float) -> None:
    """epsilon is 0 or more."""
    if epsilon < 0:
        raise Mismatch("epsilon", "0 or more", epsilon)


def gain_and_bias_fit(
    x: TensorSpec, gain: TensorSpec, bias: TensorSpec | None, channels_first: bool
) -> None:
    """gain and bias broadcast to x: from the right, or from axis 1 with channels_first."""
    if channels_first and x.rank < 2:
        raise Mismatch("x", "rank 2 or more with channels_first", f"shape {x.shape}")
    for name, spec in (("gain", gain), ("bias", bias)):
        if spec is not None:
            target = x.shape[1 : 1 + spec.rank] if channels_first else x.shape
            require_broadcast_to(name, spec.shape, target)


def in_common_dtype(x: Any, *others: Any) -> Any:
    """x, widened if a parameter is wider, so that the result has all the digits of its dtype."""
    dtype = promote(*(each.dtype for each in (x, *others) if each is not None))
    return x if x.dtype == dtype else x.astype(dtype)


def normalized(x: Any, gain: Any, bias: Any, axes: Iterable[int], epsilon: float) -> Any:
    x = in_common_dtype(x, gain, bias)
    z = blocks.standardized(x, axes=from_the_right(axes, x), epsilon=epsilon, double=is_double(x))
    return z * gain if bias is None else z * gain + bias


def from_axis_1(parameter: Any, rank: int) -> Any:
    """A parameter with trailing axes, so that it broadcasts from axis 1 of an array of `rank`."""
    if parameter is None or parameter.rank >= rank - 1:
        return parameter
    return ops.expand_dims(parameter, range(parameter.rank, rank - 1))


def promoted(x: TensorSpec, gain: TensorSpec, bias: TensorSpec | None) -> TensorSpec:
    return TensorSpec(x.shape, common_dtype(x, gain, bias))


@family.define(
    outputs=[Output("y", overwrites="x")],
    attributes=[
        Attribute("axes", "axes", (-1,), position="i0:"),
        EPSILON,
        Attribute(
            "channels_first", "bool", False, "Align gain and bias with axis 1.", position="b0"
        ),
    ],
    constraints=[normalized_axes_valid, epsilon_nonnegative, gain_and_bias_fit],
    infer=promoted,
    along="axes",
    samples=[
        Sample((3, 37), (37,), (37,)),
        Sample((9,), (9,), None),
        Sample((2, 3, 5), (3, 5), (5,), axes=(1, 2)),
        Sample((2, 5, 3), (3,), (), axes=(1,), epsilon=0.1),
        Sample((2, 4, 3, 2), (4,), (4,), axes=(1, 2, 3), channels_first=True),
        Sample((2, 3), (3,), None, axes=(1, -1), violates="axes_valid"),
        Sample((2, 3), (3,), None, epsilon=-1, violates="epsilon_nonnegative"),
        Sample((2, 3), (2,), None, violates="gain_and_bias_fit"),
    ],
)
def layer_norm(
    x: Any,
    gain: Any,
    bias: Any = None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    channels_first: bool,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with the moments taken over `axes`.

    The variance is the population's. Where it and epsilon are both 0, the result is the bias.
    """
    if channels_first:
        gain, bias = from_axis_1(gain, x.rank), from_axis_1(bias, x.rank)
    return normalized(x, gain, bias, axes, epsilon)
