"""Normalisation of images laid out (batch, channels, *spatial)."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.nn.normalization import (
    EPSILON,
    epsilon_nonnegative,
    from_axis_1,
    in_common_dtype,
    normalized,
    promoted,
)
from opsreg.catalogue.reduce import blocks
from opsreg.catalogue.reduce.blocks import from_the_right, is_double
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Constraint, Sample
from opsreg.core.rules import constraint, differ, like, rank_at_least, shapes_differ
from opsreg.core.spec import Shape, TensorSpec
from opsreg.declaring.family import Family
from opsreg.formula.expr import Expr
from opsreg.formula.functions import sqrt

family = Family("channel_norms")


def _one_per_channel(*names: str, most_axes: int | None = None) -> Constraint:
    def check(x: TensorSpec, *parameters: TensorSpec) -> None:
        axes = most_axes or max(1, parameters[0].rank)
        expected = x.shape[1 : 1 + axes] or (1,)
        for name, spec in zip(names, parameters, strict=True):
            if shapes_differ(spec.shape, expected):
                reason = f"for x of shape {x.shape}"
                raise Mismatch(name, f"shape {expected}, {reason}", f"shape {spec.shape}")

    doc = f"{', '.join(names)} have a value for each channel."
    return constraint("one_per_channel", doc, ["x", *names], check)


_STATISTICS = ("gain", "bias", "mean", "variance")


def _from_axis_1(x: TensorSpec, **arguments: TensorSpec) -> dict[str, Shape]:
    trailing = (1,) * (x.rank - 1 - arguments["gain"].rank)
    return {name: arguments[name].shape + trailing for name in _STATISTICS}


_VARIANCE = np.array([0.5, 2.0, 1.25])


@family.elementwise(
    attributes=[EPSILON],
    constraints=[rank_at_least("x", 1), _one_per_channel(*_STATISTICS), epsilon_nonnegative],
    align=_from_axis_1,
    samples=[
        Sample((2, 3, 4, 5), (3,), (3,), (3,), _VARIANCE),
        Sample((2, 3, 1), (3, 1), (3, 1), (3, 1), _VARIANCE[:, None], epsilon=0.1),
        Sample((5,), (1,), (1,), (1,), _VARIANCE[:1]),
        Sample((), (1,), (1,), (1,), (1,), violates="x_rank"),
        Sample((2, 3), (3,), (3,), (2,), (3,), violates="one_per_channel"),
        Sample((2, 3), (3,), (3,), (3,), (3,), epsilon=-1, violates="epsilon_nonnegative"),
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


def _with_statistics(x: TensorSpec, gain: TensorSpec, bias: TensorSpec) -> list[TensorSpec]:
    y = promoted(x, gain, bias)
    return [y, *[TensorSpec(gain.shape, compute_dtype(y.dtype))] * 2]


@family.define(
    outputs=["y", "mean", "variance"],
    attributes=[EPSILON],
    constraints=[rank_at_least("x", 1), _one_per_channel("gain", "bias"), epsilon_nonnegative],
    infer=_with_statistics,
    samples=[
        Sample((2, 3, 4, 2), (3,), (3,)),
        Sample((5, 3, 2), (3, 2), (3, 2), epsilon=0.1),
        Sample((5,), (1,), (1,)),
        Sample((), (1,), (1,), violates="x_rank"),
        Sample((2, 3), (3,), (2,), violates="one_per_channel"),
        Sample((2, 3), (3,), (3,), epsilon=-1, violates="epsilon_nonnegative"),
    ],
)
def batch_norm_training(x: Any, gain: Any, bias: Any, *, epsilon: float) -> Any:
    """`batch_norm` with the batch's own mean and population variance, which it also returns.

    They are in float32 or wider, since a variance easily overflows 16 bits.
    """
    x = in_common_dtype(x, gain, bias)
    wide = x.astype(compute_dtype(x.dtype))
    axes = from_the_right([0, *range(1 + gain.rank, x.rank)], x)
    y = normalized(wide, from_axis_1(gain, x.rank), from_axis_1(bias, x.rank), axes, epsilon)
    mean = blocks.kept_mean(wide, axes=axes)
    variance = blocks.kept_variance(wide, axes=axes, double=is_double(x))
    if x.rank > 1:
        mean, variance = ops.squeeze(mean, axes), ops.squeeze(variance, axes)
    return y.astype(x.dtype), mean, variance


@family.define(
    attributes=[EPSILON],
    constraints=[
        rank_at_least("x", 3),
        _one_per_channel("gain", "bias", most_axes=1),
        epsilon_nonnegative,
    ],
    infer=promoted,
    samples=[
        Sample((2, 3, 4, 2), (3,), (3,)),
        Sample((1, 2, 7), (2,), (2,), epsilon=0.1),
        Sample((2, 3), (3,), (3,), violates="x_rank"),
        Sample((2, 3, 4), (4,), (4,), violates="one_per_channel"),
        Sample((2, 3, 4), (3,), (3,), epsilon=-1, violates="epsilon_nonnegative"),
    ],
)
def instance_norm(x: Any, gain: Any, bias: Any, *, epsilon: float) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * gain + bias, over each channel of each image."""
    gain, bias = from_axis_1(gain, x.rank), from_axis_1(bias, x.rank)
    return normalized(x, gain, bias, range(2, x.rank), epsilon)


def groups_divide_channels(x: TensorSpec, groups: int) -> None:
    """groups is 1 or more, and divides the channels of x."""
    channels = x.shape[1]
    if groups < 1 or (isinstance(channels, int) and channels % groups):
        raise Mismatch("groups", f"a divisor of the channels of x of shape {x.shape}", groups)


def one_per_channel_or_group(
    x: TensorSpec, gain: TensorSpec, bias: TensorSpec, groups: int
) -> None:
    """gain and bias have a value for each channel, or for each group."""
    for name, spec in (("gain", gain), ("bias", bias)):
        if spec.rank != 1 or (differ(spec.size, x.shape[1]) and differ(spec.size, groups)):
            raise Mismatch(name, f"shape {x.shape[1:2]} or {(groups,)}", f"shape {spec.shape}")


@family.define(
    attributes=[Attribute("groups", "int"), EPSILON],
    constraints=[
        rank_at_least("x", 2),
        groups_divide_channels,
        one_per_channel_or_group,
        epsilon_nonnegative,
    ],
    infer=promoted,
    samples=[
        Sample((2, 4, 3, 2), (4,), (4,), groups=2),
        Sample((2, 8), (2,), (2,), groups=2, epsilon=0.1),
        Sample((4,), (4,), (4,), groups=1, violates="x_rank"),
        Sample((2, 4), (4,), (4,), groups=3, violates="groups_divide_channels"),
        Sample((2, 4), (4,), (3,), groups=2, violates="one_per_channel_or_group"),
        Sample((2, 4), (4,), (4,), groups=2, epsilon=-1, violates="epsilon_nonnegative"),
    ],
)
def group_norm(x: Any, gain: Any, bias: Any, *, groups: int, epsilon: float) -> Any:
    """`instance_norm` with the moments taken over equal groups of neighbouring channels."""
    batch, channels, *spatial = x.shape
    grouped = ops.reshape(x, (batch, groups, channels // groups, math.prod(spatial)))
    gain, bias = (ops.reshape(each, (groups, len(each) // groups, 1)) for each in (gain, bias))
    return ops.reshape(normalized(grouped, gain, bias, (2, 3), epsilon), x.shape)


def size_positive(size: int) -> None:
    """size is 1 or more."""
    if size < 1:
        raise Mismatch("size", "1 or more", size)


@family.define(
    attributes=[
        Attribute("size", "int"),
        Attribute("alpha", "float", 1e-4),
        Attribute("beta", "float", 0.75),
        Attribute("bias", "float", 1.0),
    ],
    constraints=[rank_at_least("x", 2), size_positive],
    samples=[
        Sample((2, 5, 3, 2), size=3),
        Sample((2, 3), size=4, alpha=0.5, beta=1.5, bias=2),
        Sample((3,), size=3, violates="x_rank"),
        Sample((2, 3), size=0, violates="size_positive"),
    ],
    infer=like("x"),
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
