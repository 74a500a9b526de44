"""The formulas that reduce, from which the reductions, softmaxes and norms are defined.

Each keeps its axes, counts them from the right, and has a gradient of its own: the derived one
would be slower, and would lose range or digits. Its `gradient_rule` says the same plainly, in ops,
for higher orders.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import Tensor, count_along
from opsreg.core.dtypes import FLOAT64, NUMBERS, REALS, compute_dtype
from opsreg.core.opdef import OpDef
from opsreg.core.rules import normal_axes
from opsreg.declaring import Family
from opsreg.formula import exp, log1p, sqrt, where
from opsreg.formula.derivative import times_upstream
from opsreg.formula.expr import Expr
from opsreg.formula.reducing import Axes, count, mean, narrowed, reduced, total, widened

family = Family("formulas")


def negative_axes(axes: Iterable[int], x: Any) -> tuple[int, ...]:
    return tuple(sorted(axis - x.rank for axis in normal_axes(axes, x.rank)))


def is_double(x: Any) -> bool:
    """Narrower floats have float64 to work in. These need more care."""
    return bool(x.dtype == FLOAT64)


def _spread(x: Tensor, g: Tensor, *, axes: Axes) -> Tensor:
    return ops.broadcast_to(g, list(x.shape))


@family.reducing(dtypes=REALS, gradient=lambda x, g, axes: g, gradient_rule=_spread, name="_sum")
def kept_sum(x: Expr, *, axes: Axes) -> Expr:
    return total(widened(x), axes)


@family.reducing(
    gradient=lambda x, g, axes: g * narrowed(1 / count(x, axes), g),
    gradient_rule=lambda x, g, axes: _spread(x, g / count_along(x, axes), axes=axes),
    name="_mean",
)
def kept_mean(x: Expr, *, axes: Axes) -> Expr:
    return mean(widened(x), axes)


@family.reducing(dtypes=REALS, gradient=None, name="_integer_mean")
def integer_mean(x: Expr, *, axes: Axes) -> Expr:
    """Quotients and remainders are summed apart, since the whole sum may not fit 64 bits."""
    x = widened(x)
    terms = narrowed(count(x, axes), x)
    remainder = total(x % terms, axes)
    floor = total(x // terms, axes) + remainder // terms
    return floor + ((floor < 0) & (remainder % terms != 0))


@family.reducing(dtypes=REALS, gradient=None, name="_product")
def kept_product(x: Expr, *, axes: Axes) -> Expr:
    return reduced("prod", x, axes)


def _extreme_gradient(extreme: str, x: Expr, g: Expr, *, axes: Axes) -> Expr:
    is_extreme = (x == reduced(extreme, x, axes)) | (x != x)
    ties = total(narrowed(is_extreme, g), axes)
    return where(is_extreme, narrowed(g / ties, g), 0)


def _extreme(kind: str) -> OpDef:
    def rule(x: Tensor, g: Tensor, *, axes: Axes) -> Tensor:
        is_extreme = (x == extreme(x, axes=axes)) | (x != x)
        ties = kept_sum(is_extreme.astype(compute_dtype(g.dtype)), axes=axes)
        return ops.select(is_extreme, g / ties, 0)

    @family.reducing(
        dtypes=NUMBERS,
        gradient=partial(_extreme_gradient, kind),
        gradient_rule=rule,
        name=f"_{kind}",
    )
    def extreme(x: Expr, *, axes: Axes) -> Expr:
        return reduced(kind, x, axes)

    return extreme


kept_max, kept_min = _extreme("max"), _extreme("min")


def _scaled_norm(x: Expr, axes: Axes, double: bool) -> tuple[Expr, Expr]:
    """The Euclidean norm of x * scale, and that power of two, which keeps squares in range."""
    if not double:
        return sqrt(total(widened(x * x), axes)), widened(1)
    largest = reduced("fmax", abs(x), axes)
    scale = widened(where(largest > 1e100, 2.0**-600, where(largest < 1e-100, 2.0**600, 1)))
    return sqrt(total((x * scale) ** 2, axes)), scale


def _norm_gradient(x: Expr, g: Expr, *, axes: Axes, double: bool) -> Expr:
    length, scale = _scaled_norm(x, axes, double)
    slope = x * scale * where(length == 0, 1, 1 / length)
    return times_upstream(narrowed(slope, g), g)


def _norm_rule(x: Tensor, g: Tensor, **settings: Any) -> Tensor:
    length = kept_norm(x, **settings)
    return ops.select(length == 0, 0, x / length) * g


@family.reducing(gradient=_norm_gradient, gradient_rule=_norm_rule, name="_norm")
def kept_norm(x: Expr, *, axes: Axes, double: bool) -> Expr:
    length, scale = _scaled_norm(x, axes, double)
    return length / scale


def shifted_exp(x: Expr, axes: Axes) -> tuple[Expr, Expr]:
    """x less its maximum, and exp of that, which is quicker where it plainly is not above 0."""
    shifted = x - reduced("fmax", x, axes)
    return shifted, exp(-abs(shifted))


def _softmax(x: Expr, axes: Axes) -> Expr:
    _, e = shifted_exp(x, axes)
    return e * narrowed(1 / total(e, axes), x)


def _log_of_total(x: Expr, axes: Axes) -> Expr:
    """The largest terms are exactly 1. Apart from them, a tiny remainder keeps its digits."""
    is_top, (_, e) = x == reduced("fmax", x, axes), shifted_exp(x, axes)
    others = total(where(is_top, 0, e), axes) + (total(narrowed(is_top, x), axes) - 1)
    return log1p(narrowed(others, x))


def _logsumexp_rule(x: Tensor, g: Tensor, *, axes: Axes) -> Tensor:
    return softmax(x, axes=axes) * g


@family.reducing(
    gradient=lambda x, g, axes: times_upstream(_softmax(x, axes), g),
    gradient_rule=_logsumexp_rule,
    name="_logsumexp",
)
def kept_logsumexp(x: Expr, *, axes: Axes) -> Expr:
    return reduced("fmax", x, axes) + _log_of_total(x, axes)


def _softmax_gradient(x: Expr, g: Expr, *, axes: Axes) -> Expr:
    _, e = shifted_exp(x, axes)
    return _softmax(x, axes) * (g - narrowed(total(e * g, axes) / total(e, axes), g))


def _softmax_rule(x: Tensor, g: Tensor, *, axes: Axes) -> Tensor:
    y = softmax(x, axes=axes)
    return y * (g - kept_sum(y * g, axes=axes))


@family.reducing(gradient=_softmax_gradient, gradient_rule=_softmax_rule, name="_softmax")
def softmax(x: Expr, *, axes: Axes) -> Expr:
    return _softmax(x, axes)


def _log_softmax_gradient(x: Expr, g: Expr, *, axes: Axes) -> Expr:
    _, e = shifted_exp(x, axes)
    return g - e * narrowed(total(g, axes) / total(e, axes), g)


@family.reducing(
    gradient=_log_softmax_gradient,
    gradient_rule=lambda x, g, axes: g - softmax(x, axes=axes) * kept_sum(g, axes=axes),
    name="_log_softmax",
)
def log_softmax(x: Expr, *, axes: Axes) -> Expr:
    shifted, _ = shifted_exp(x, axes)
    # An infinite maximum leaves no probabilities, though it leaves a logsumexp.
    top = reduced("fmax", x, axes)
    return shifted - where(abs(top) < math.inf, _log_of_total(x, axes), math.nan)


def _moments(x: Expr, axes: Axes, double: bool) -> tuple[Expr, Expr, Expr]:
    """A point near the mean, the mean's distance from it, and the variance, all in float64.

    Moments about such a point do not cancel. For narrower data any element is near enough.
    """
    centre = mean(x, axes) if double else widened(reduced("some", x, axes))
    distance = widened(x) - centre
    offset = mean(distance, axes)
    variance = mean(distance * distance, axes) - offset * offset
    return centre, offset, where(variance < 0, 0, variance)


def _inverse_root(square: Expr, like: Expr) -> Expr:
    """1 / sqrt(square), or 0 for 1 / 0."""
    return narrowed(where(square == 0, 0, 1 / sqrt(square)), like)


def _scaled_deviation(x: Expr, centre: Expr, offset: Expr, scale: Expr) -> Expr:
    """The mean is taken off in two parts, since one rounding of it would shift every deviation."""
    rounded = narrowed(centre + offset, x)
    return narrowed((rounded - centre - offset) * scale, x) + (x - rounded) * scale


def _variance_gradient(x: Expr, g: Expr, *, axes: Axes, double: bool) -> Expr:
    centre, offset, _ = _moments(x, axes, double)
    return times_upstream(_scaled_deviation(x, centre, offset, narrowed(2 / count(x, axes), x)), g)


def _variance_rule(x: Tensor, g: Tensor, *, axes: Axes, double: bool) -> Tensor:
    return (x - kept_mean(x, axes=axes)) * (2 * g / count_along(x, axes))


@family.reducing(gradient=_variance_gradient, gradient_rule=_variance_rule, name="_variance")
def kept_variance(x: Expr, *, axes: Axes, double: bool) -> Expr:
    """That of the population."""
    return _moments(x, axes, double)[2]


def _shrinking(largest: Expr) -> Expr:
    """A power of two that keeps the squares of float64 numbers up to this size from overflowing."""
    return widened(where(largest > 1e100, 2.0**-600, 1))


def _standardizing(
    x: Expr, axes: Axes, epsilon: Expr, double: bool, after_root: bool
) -> tuple[Expr, Expr]:
    """The result, and what it scales the deviations by."""
    if not double:
        return _standardizing_in_range(x, axes, epsilon, double, after_root)
    unit = _shrinking(reduced("fmax", x, axes) + reduced("fmax", -x, axes))
    epsilon = epsilon * unit if after_root else epsilon * unit * unit
    y, scale = _standardizing_in_range(x * unit, axes, epsilon, double, after_root)
    return y, scale * unit


def _standardizing_in_range(
    x: Expr, axes: Axes, epsilon: Expr, double: bool, after_root: bool
) -> tuple[Expr, Expr]:
    centre, offset, variance = _moments(x, axes, double)
    if after_root:
        divisor = sqrt(variance) + epsilon
        scale = narrowed(where(divisor == 0, 0, 1 / divisor), x)
    else:
        scale = _inverse_root(variance + epsilon, x)
    return _scaled_deviation(x, centre, offset, scale), scale


def _standardized_gradient(x: Expr, g: Expr, *, axes: Axes, epsilon: Expr, **form: bool) -> Expr:
    y, scale = _standardizing(x, axes, epsilon, **form)
    z = _standardizing(x, axes, widened(0), **form)[0] if form["after_root"] else y
    return scale * (g - narrowed(mean(g, axes), g) - z * narrowed(mean(g * y, axes), g))


def _standardized_rule(x: Tensor, g: Tensor, *, axes: Axes, epsilon: float, **form: bool) -> Tensor:
    y = z = standardized(x, axes=axes, epsilon=epsilon, **form)
    variance = kept_variance(x, axes=axes, double=form["double"])
    if form["after_root"]:
        z, divisor = standardized(x, axes=axes, epsilon=0.0, **form), ops.sqrt(variance) + epsilon
    else:
        divisor = ops.sqrt(variance + epsilon)
    across = g - kept_mean(g, axes=axes) - z * kept_mean(g * y, axes=axes)
    return ops.select(divisor == 0, 0, across / divisor)


@family.reducing(
    gradient=_standardized_gradient, gradient_rule=_standardized_rule, name="_standardized"
)
def standardized(
    x: Expr, *, axes: Axes, epsilon: Expr, double: bool, after_root: bool = False
) -> Expr:
    """(x - mean) / sqrt(variance + epsilon), or with epsilon added after the root. 0 / 0 is 0."""
    return _standardizing(x, axes, epsilon, double, after_root)[0]


def _inverse_rms(x: Expr, axes: Axes, epsilon: Expr, double: bool) -> Expr:
    if not double:
        return _inverse_root(mean(widened(x * x), axes) + epsilon, x)
    unit = _shrinking(reduced("fmax", abs(x), axes))
    return unit * _inverse_root(mean((x * unit) ** 2, axes) + epsilon * unit * unit, x)


def _over_rms_gradient(x: Expr, g: Expr, *, axes: Axes, epsilon: Expr, double: bool) -> Expr:
    scale = _inverse_rms(x, axes, epsilon, double)
    return scale * (g - x * scale * narrowed(mean(g * (x * scale), axes), g))


def _over_rms_rule(x: Tensor, g: Tensor, *, axes: Axes, epsilon: float, double: bool) -> Tensor:
    z = over_rms(x, axes=axes, epsilon=epsilon, double=double)
    square = kept_mean(x * x, axes=axes) + epsilon
    return ops.select(square == 0, 0, (g - z * kept_mean(g * z, axes=axes)) / ops.sqrt(square))


@family.reducing(gradient=_over_rms_gradient, gradient_rule=_over_rms_rule, name="_over_rms")
def over_rms(x: Expr, *, axes: Axes, epsilon: Expr, double: bool) -> Expr:
    """x / sqrt(mean(x ** 2) + epsilon), or 0 where that would divide by 0."""
    return x * _inverse_rms(x, axes, epsilon, double)


def _scaled_p_norm(x: Expr, axes: Axes, p: Expr) -> tuple[Expr, Expr]:
    """In units of the largest element, no power overflows or vanishes."""
    largest = widened(reduced("fmax", abs(x), axes))
    unit = where((largest > 0) & (largest < math.inf), largest, 1)
    return total((widened(abs(x)) / unit) ** p, axes) ** (1 / widened(p)), unit


def _p_norm_gradient(x: Expr, g: Expr, *, axes: Axes, p: Expr) -> Expr:
    norm, unit = _scaled_p_norm(x, axes, p)
    slope = (widened(abs(x)) / unit / norm) ** (widened(p) - 1)
    return times_upstream(where(x == 0, 0, where(x < 0, -slope, slope)), g)


def _p_norm_rule(x: Tensor, g: Tensor, *, axes: Axes, p: float) -> Tensor:
    slope = ops.sign(x) * ops.pow(abs(x) / kept_p_norm(x, axes=axes, p=p), p - 1)
    return ops.select(x == 0, 0, slope) * g


@family.reducing(gradient=_p_norm_gradient, gradient_rule=_p_norm_rule, name="_p_norm")
def kept_p_norm(x: Expr, *, axes: Axes, p: Expr) -> Expr:
    norm, unit = _scaled_p_norm(x, axes, p)
    return norm * unit
