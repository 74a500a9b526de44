"""Special functions, from SciPy or from CuPy's copy of its interface."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, Array, DType
from opsreg.core.errors import Mismatch

from ..pieces import Box, assembled, part_in
from ..support import in_float64, planned
from . import shape_slopes

_STEP = 2.0**-10
_ZETA_TERMS = 32
_TEMME = (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515)
"""The Taylor series of 1 / (x / a - 1) - 1 / eta, in eta."""
_LARGE = 1e3
"""From this shape parameter on, the logarithm of a density loses digits to cancellation."""
_SCRATCH = 160
"""Bytes of temporary arrays for each element, at most."""


def _special(xp: Any) -> Any:
    return importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")


def _finite_difference(xp: Any, function: Callable[[Array], Array], x: Array, room: Array) -> Array:
    """A slope that has no closed form. `room` is the scale on which the function bends."""
    h = _STEP * 2 ** xp.floor(xp.log2(room))  # a power of two, so that x + h is exact
    near, far = function(x + h) - function(x - h), function(x + 2 * h) - function(x - 2 * h)
    return (8 * near - far) / (12 * h)


def _length_scale(xp: Any, shape: Array) -> Array:
    """A gamma or beta distribution is about as wide as the root of its shape parameter."""
    return xp.minimum(shape, xp.sqrt(shape))


def _register(
    name: str, value: Callable[..., Array], refined: Callable[..., Array] | None = None
) -> None:
    """The functions take xp, the module of special functions, and the inputs in float64.

    `refined` takes the value before the inputs, and improves it for inputs in float64.
    """

    @planned(name, dtype=lambda outputs: outputs[0].dtype)
    def kernel(xp: Any, *xs: Array, dtype: DType) -> Array:
        refine = refined if any(x.dtype == FLOAT64 for x in xs) else None

        def part(box: Box) -> Array:
            parts = [in_float64(part_in(x, box)) for x in xs]
            y = value(xp, _special(xp), *parts)
            return refine(xp, _special(xp), y, *parts) if refine else y

        shape = np.broadcast_shapes(*(x.shape for x in xs))
        return assembled(xp, shape, dtype, _SCRATCH * (2 if refine else 1), part)


def _mended(xp: Any, y: Array, is_extreme: Array, careful: Callable[[], Array]) -> Array:
    """y, but for extreme arguments. A GPU computes both, rather than be waited for."""
    return y if xp is np and not is_extreme.any() else xp.where(is_extreme, careful(), y)


def _lgamma(xp: Any, special: Any, x: Array) -> Array:
    y = _mended(xp, special.gammaln(x), abs(x) < 1e-300, lambda: -xp.log(abs(x)))
    return xp.where(xp.isinf(x), np.inf, y)


def _zeta(xp: Any, special: Any, s: Array, q: Array) -> Array:
    """The library takes a step for each unit that q is below 0. Those terms are a difference."""
    is_far = (q < -64) & (q != xp.floor(q))

    def negative_terms() -> Array:
        nearest, beyond = (xp.where(is_far, each, 1) for each in (xp.ceil(q) - q, 1 - q))
        return (-1) ** s * (special.zeta(s, nearest) - special.zeta(s, beyond))

    y = special.zeta(s, xp.where(is_far, q - xp.floor(q), q))
    y = xp.where((s == np.inf) & (q > 1), 0, y)
    return _mended(xp, y, is_far, lambda: y + negative_terms())


def _log_zeta(xp: Any, s: Array, q: Array) -> Array:
    """For q above 0: some terms in units of the first, and the rest by Euler and Maclaurin."""
    end = q + _ZETA_TERMS
    first, second, third = ((s + k) * (s + k - 1) / end / end for k in (2, 4, 6))
    rest = (
        end / (s - 1) + 0.5 + s / end / 12 * (1 - first / 60 * (1 - second / 42 * (1 - third / 40)))
    )
    total = rest * xp.exp(-s * xp.log1p(_ZETA_TERMS / q))
    for k in reversed(range(_ZETA_TERMS)):
        total += xp.exp(-s * xp.log1p(k / q))
    return xp.log(total) - s * xp.log(q)


def _polygamma(xp: Any, special: Any, n: Array, x: Array) -> Array:
    if not (is_valid := (n >= 0) & (n == xp.floor(n))).all():
        raise Mismatch("n", "whole numbers of 0 or more", n[~is_valid][0])
    factorial, zeta = special.gamma(n + 1), _zeta(xp, special, n + 1, x)
    size = _mended(
        xp,
        xp.where(zeta == 0, 0, factorial * zeta),
        (xp.isinf(factorial) | (zeta < 1e-290)) & (x > 0) & (x < np.inf),
        lambda: xp.exp(special.gammaln(n + 1) + _log_zeta(xp, n + 1, x)),
    )
    return _mended(xp, xp.where(n % 2 == 0, -size, size), n == 0, lambda: special.digamma(x))


def _zeta_slope(xp: Any, special: Any, x: Array, q: Array) -> Array:
    """The first term is taken apart, since a difference would lose the others beside it."""
    room = xp.minimum(x - 1, 4 / xp.log(q + 16))
    others = _finite_difference(xp, lambda near: special.zeta(near, abs(q) + 1), x, room)
    return others - special.xlogy(q**-x, q)


def _deviance(xp: Any, a: Array, x: Array) -> Array:
    """x - a - a * log(x / a), without its cancellation."""
    d = (x - a) / a
    series = sum((-d) ** k / k for k in range(9, 1, -1))
    return a * xp.where(abs(d) < 0.01, series, d - xp.log1p(d))


def _gamma_tail(xp: Any, special: Any, a: Array, x: Array, *, upper: bool) -> Array:
    """The library's series gives up too early for a large a. There Temme's expansion serves."""

    def by_temme() -> Array:
        deviance, side = _deviance(xp, a, x), 1 if upper else -1
        z = xp.sign(x - a) * xp.sqrt(deviance)
        eta = z * xp.sqrt(2 / a)
        series = sum(c * eta**k for k, c in enumerate(_TEMME)) - (1 / 540 + eta / 288) / a
        rest = series * xp.exp(-deviance) / xp.sqrt(2 * np.pi * a)
        return special.erfc(side * z) / 2 + side * rest

    y = (special.gammaincc if upper else special.gammainc)(a, x)
    return _mended(xp, y, (a > 2e5) & (abs(x - a) < a / 8), by_temme)


def _gamma_density(xp: Any, special: Any, a: Array, x: Array) -> Array:
    def by_stirling() -> Array:
        deviance = _deviance(xp, a, x)
        return xp.exp(-deviance - (1 - 1 / (30 * a * a)) / (12 * a)) * xp.sqrt(a / (2 * np.pi)) / x

    y = xp.exp(special.xlogy(a - 1, x) - x - special.gammaln(a))
    return xp.where(x == np.inf, 0, _mended(xp, y, (a > _LARGE) & (x > 0), by_stirling))


def _igamma_slope(xp: Any, special: Any, a: Array, x: Array) -> Array:
    def smaller_tail(near: Array) -> Array:
        tail = partial(_gamma_tail, xp, special, near, x)
        return xp.where(x < a, tail(upper=False), -tail(upper=True))

    def nearly_normal() -> Array:
        """A larger a then moves the distribution along x, at a rate of t * log(t) / (t - 1)."""
        d, dx = (x - a) / a, _gamma_density(xp, special, a, x)
        return -dx * (xp.where((d == 0) | (dx == 0), 1, (1 + d) * xp.log1p(d) / d) + 1 / (6 * a))

    da = _finite_difference(xp, smaller_tail, a, _length_scale(xp, a))
    return _mended(xp, da, a > _LARGE**2, nearly_normal)


def _beta_density(xp: Any, special: Any, a: Array, b: Array, x: Array) -> Array:
    def by_gamma_densities() -> Array:
        n, density = a + b, partial(_gamma_density, xp, special)
        return density(a, n * x) / density(n, n) * n * density(b, n * (1 - x))

    y = xp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))
    return _mended(xp, y, xp.minimum(a, b) > _LARGE, by_gamma_densities)


def _betainc_slope(xp: Any, special: Any, a: Array, b: Array, x: Array, *, in_a: bool) -> Array:
    def smaller_tail(near: Array) -> Array:
        p, q = (near, b) if in_a else (a, near)
        return xp.where(x * (a + b) < a, special.betainc(p, q, x), -special.betainc(q, p, 1 - x))

    shape = a if in_a else b
    return _finite_difference(xp, smaller_tail, shape, _length_scale(xp, shape))


_register("atan2", lambda xp, special, y, x: xp.arctan2(y, x))
_register("lgamma", _lgamma)
_register("digamma", lambda xp, special, x: special.digamma(x))
_register("polygamma", _polygamma)
_register("zeta", _zeta)
_register("igamma", partial(_gamma_tail, upper=False))
_register("igammac", partial(_gamma_tail, upper=True))
_register("betainc", lambda xp, special, a, b, x: special.betainc(a, b, x))
_register("_gamma_density", _gamma_density)
_register("_beta_density", _beta_density)
_register("_zeta_slope_in_x", _zeta_slope)
_register("_igamma_slope_in_a", _igamma_slope, shape_slopes.of_igamma)
for _shape in "ab":
    _functions = _betainc_slope, shape_slopes.of_betainc
    _register(f"_betainc_slope_in_{_shape}", *(partial(f, in_a=_shape == "a") for f in _functions))
