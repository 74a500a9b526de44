"""Normalisation of images laid out (batch, channels, *spatial)."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.nn.normalization import (
    EPSILON,
    GAIN_AND_BIAS,
    from_axis_1,
    in_common_dtype,
    normalized,
)
from opsreg.catalogue.reduce import formulas
from opsreg.catalogue.reduce.formulas import is_double, negative_axes
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import compute_dtype
from opsreg.core.spec import Shape
from opsreg.declaring import Attribute, Family, Mismatch, Sample, TensorSpec
from opsreg.formula import sqrt
from opsreg.formula.expr import Expr

family = Family("channel_norms")

_STATISTICS = ("gain", "bias", "mean", "variance")


def _patterns(x: str, parameters: str | tuple[str, ...]) -> dict[str, Any]:
    return {"x": x, "gain": parameters, "bias": parameters, "y": x}


def _per_channel(x_rank: int, gain_rank: int, bias_rank: int) -> dict[str, str]:
    """The parameters lie along axis 1 of x, and may go on along the axes after it."""
    count = min(gain_rank, bias_rank, x_rank - 1)
    channels = " ".join(["channels", *axis_names(count + 1)[2:]]) if x_rank > 1 else "1"
    x = f"batch {channels} *rest" if x_rank > 1 else "batch"
    return {"x": x, **dict.fromkeys(_STATISTICS, channels), "y": x}


def _from_axis_1(x: TensorSpec, **arguments: TensorSpec) -> dict[str, Shape]:
    trailing = (1,) * (x.rank - 1 - arguments["gain"].rank)
    return {name: arguments[name].shape + trailing for name in _STATISTICS}


_VARIANCE = np.array([0.5, 2.0, 1.25])


@family.elementwise(
    attributes=[EPSILON],
    shapes=_per_channel,
    dtype_of={"y": "floats"},
    infer=None,
    align=_from_axis_1,
    samples=[
        Sample((2, 3, 4, 5), (3,), (3,), (3,), _VARIANCE),
        Sample((2, 3, 1), (3, 1), (3, 1), (3, 1), _VARIANCE[:, None], epsilon=0.1),
        Sample((5,), (1,), (1,), (1,), _VARIANCE[:1]),
    ],
)
def batch_norm(
    x: Expr, gain: Expr, bias: Expr, mean: Expr, variance: Expr, *, epsilon: float
) -> Expr:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, with statistics known beforehand.

    The parameters lie along axis 1, and along the axes after it if they have more than one.
    A vector x is one channel.
    """
    return (x - mean) * (gain / sqrt(variance + epsilon)) + bias


@family.define(
    outputs=["y", "mean", "variance"],
    attributes=[EPSILON],
    shapes=_per_channel,
    dtype_of={"y": "x gain bias", **dict.fromkeys(["mean", "variance"], "x gain bias float32")},
    infer=None,
    samples=[
        Sample((2, 3, 4, 2), (3,), (3,)),
        Sample((5, 3, 2), (3, 2), (3, 2), epsilon=0.1),
        Sample((5,), (1,), (1,)),
    ],
)
def batch_norm_training(x: Any, gain: Any, bias: Any, *, epsilon: float) -> Any:
    """`batch_norm` with the batch's own mean and population variance, which it also returns.

    They are in float32 or wider, since a variance easily overflows 16 bits.
    """
    x = in_common_dtype(x, gain, bias)
    wide = x.astype(compute_dtype(x.dtype))
    axes = negative_axes([0, *range(1 + gain.rank, x.rank)], x)
    y = normalized(wide, from_axis_1(gain, x.rank), from_axis_1(bias, x.rank), axes, epsilon)
    mean = formulas.kept_mean(wide, axes=axes)
    variance = formulas.kept_variance(wide, axes=axes, double=is_double(x))
    if x.rank > 1:
        mean, variance = ops.squeeze(mean, axes), ops.squeeze(variance, axes)
    return y.astype(x.dtype), mean, variance


@family.define(
    attributes=[EPSILON],
    shapes=_patterns("batch channels length *rest", "channels"),
    **GAIN_AND_BIAS,
    samples=[Sample((2, 3, 4, 2), (3,), (3,)), Sample((1, 2, 7), (2,), (2,), epsilon=0.1)],
)
def instance_norm(x: Any, gain: Any, bias: Any, *, epsilon: float) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, over each channel of each image."""
    gain, bias = from_axis_1(gain, x.rank), from_axis_1(bias, x.rank)
    return normalized(x, gain, bias, range(2, x.rank), epsilon)


def groups_divide_channels(x: TensorSpec, groups: int) -> None:
    """groups divides the channels of x."""
    if isinstance(x.shape[1], int) and x.shape[1] % groups:
        raise Mismatch("groups", f"a divisor of the channels of x of shape {x.shape}", groups)


@family.define(
    attributes=[Attribute("groups", "int", range="[1, inf)"), EPSILON],
    shapes=_patterns("batch channels *rest", ("channels", "groups")),
    constraints=[groups_divide_channels],
    **GAIN_AND_BIAS,
    samples=[
        Sample((2, 4, 3, 2), (4,), (4,), groups=2),
        Sample((2, 8), (2,), (2,), groups=2, epsilon=0.1),
    ],
)
def group_norm(x: Any, gain: Any, bias: Any, *, groups: int, epsilon: float) -> Any:
    """`instance_norm` with the moments taken over equal groups of neighbouring channels."""
    batch, channels, *spatial = x.shape
    grouped = ops.reshape(x, (batch, groups, channels // groups, math.prod(spatial)))
    gain, bias = (ops.reshape(each, (groups, len(each) // groups, 1)) for each in (gain, bias))
    return ops.reshape(normalized(grouped, gain, bias, (2, 3), epsilon), x.shape)


@family.define(
    attributes=[
        Attribute("size", "int", range="[1, inf)"),
        Attribute("alpha", "float", 1e-4),
        Attribute("beta", "float", 0.75),
        Attribute("bias", "float", 1.0),
    ],
    shapes=dict.fromkeys(["x", "y"], "batch channels *rest"),
    dtype_of={"y": "x"},
    infer=None,
    samples=[Sample((2, 5, 3, 2), size=3), Sample((2, 3), size=4, alpha=0.5, beta=1.5, bias=2)],
)
def local_response_norm(x: Any, *, size: int, alpha: float, beta: float, bias: float) -> Any:
    """x / (bias + alpha / size * the sum of squares over `size` channels) ** beta.

    The channels are those around each element's own, with one more after it if size is even.
    """
    batch, channels, *spatial = x.shape
    if not batch * channels * math.prod(spatial):
        return ops.identity(x)
    wide = x.astype(compute_dtype(x.dtype))
    before, after = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)
    window = before + 1 + after
    squares = ops.reshape(wide * wide, (batch, 1, channels, -1))
    means = ops.average_pool(
        squares, kernel_shape=(window, 1), pads=(before, 0, after, 0), count_include_pad=True
    )
    base = bias + alpha * window / size * ops.reshape(means, x.shape)
    if beta == 0.75:  # AlexNet's exponent, and two roots are much quicker than a power
        root = ops.sqrt(base)
        return (wide / (root * ops.sqrt(root))).astype(x.dtype)
    return (wide / base**beta).astype(x.dtype)
