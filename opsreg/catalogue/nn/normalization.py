"""Layer normalisation, and the rules that the other normalisations share with it."""

from collections.abc import Iterable
from typing import Any

from opsreg import ops
from opsreg.catalogue.checks import common_dtype
from opsreg.catalogue.composing import as_dtype_of
from opsreg.catalogue.reduce import formulas
from opsreg.catalogue.reduce.formulas import is_double, negative_axes
from opsreg.catalogue.signatures import axis_names
from opsreg.core.rules import named, normal_axes
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec
from opsreg.formula.reducing import Axes

family = Family("normalization")

EPSILON = Attribute("epsilon", "float", 1e-5, range="[0, inf]")
GAIN_AND_BIAS: Any = {"dtype_of": {"y": "x gain bias"}, "infer": None}


@named("axes_valid")
def normalized_axes_valid(x: TensorSpec, axes: Axes) -> None:
    """axes names one or more axes of x, each once."""
    if not normal_axes(axes, x.rank):
        raise Mismatch("axes", "one or more axes", axes)


def _gain_and_bias(x_rank: int, channels_first: bool) -> dict[str, Any]:
    """They broadcast to x: from the right, or from axis 1 with channels_first."""
    if not channels_first:
        return {"x": "*shape", "gain": "*#shape", "bias": "*#shape", "y": "*shape"}
    axes = axis_names(max(x_rank, 2))
    leading = [" ".join(f"#{axis}" for axis in axes[1:stop]) for stop in range(len(axes), 0, -1)]
    return {"x": " ".join(axes), "gain": leading, "bias": leading, "y": " ".join(axes)}


def in_common_dtype(x: Any, *others: Any) -> Any:
    """x, widened if a parameter is wider, so that the result has all the digits of its dtype."""
    return as_dtype_of(x, common_dtype(x, *others))


def normalized(x: Any, gain: Any, bias: Any, axes: Iterable[int], epsilon: float) -> Any:
    x = in_common_dtype(x, gain, bias)
    z = formulas.standardized(x, axes=negative_axes(axes, x), epsilon=epsilon, double=is_double(x))
    return z * gain if bias is None else z * gain + bias


def from_axis_1(parameter: Any, rank: int) -> Any:
    """A parameter with trailing axes, so that it broadcasts from axis 1 of an array of `rank`."""
    if parameter is None or parameter.rank >= rank - 1:
        return parameter
    return ops.expand_dims(parameter, range(parameter.rank, rank - 1))


@family.define(
    outputs=[Output("y", overwrites="x")],
    attributes=[
        Attribute("axes", "axes", (-1,), position="i0:"),
        EPSILON,
        Attribute(
            "channels_first", "bool", False, "Align gain and bias with axis 1.", position="b0"
        ),
    ],
    shapes=_gain_and_bias,
    constraints=[normalized_axes_valid],
    **GAIN_AND_BIAS,
    along="axes",
    samples=[
        Sample((3, 37), (37,), (37,)),
        Sample((9,), (9,), None),
        Sample((2, 3, 5), (3, 5), (5,), axes=(1, 2)),
        Sample((2, 5, 3), (3,), (), axes=(1,), epsilon=0.1),
        Sample((2, 4, 3, 2), (4,), (4,), axes=(1, 2, 3), channels_first=True),
        Sample((2, 3), (3,), None, axes=(1, -1), violates="axes_valid"),
    ],
)
def layer_norm(
    x: Any, gain: Any, bias: Any = None, *, axes: Axes, epsilon: float, channels_first: bool
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with the moments taken over `axes`.

    The variance is the population's. Where it and epsilon are both 0, the result is the bias.
    """
    if channels_first:
        gain, bias = from_axis_1(gain, x.rank), from_axis_1(bias, x.rank)
    return normalized(x, gain, bias, axes, epsilon)
