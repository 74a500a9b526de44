"""Special functions, from SciPy or from CuPy's copy of its interface."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch

from ..support import in_float64, portable, sum_to_shape

_STEP = 2.0**-10


def _special(xp: Any) -> Any:
    return importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")


def _difference(function: Callable[[Array], Array], x: Array, room: Array) -> Array:
    """A slope that has no closed form. `room` is the scale on which the function bends."""
    h = _STEP * room
    near, far = function(x + h) - function(x - h), function(x + 2 * h) - function(x - 2 * h)
    return (8 * near - far) / (12 * h)


def _room(xp: Any, shape: Array) -> Array:
    """A gamma or beta distribution is about as wide as the root of its shape parameter."""
    return xp.minimum(shape, xp.sqrt(shape))


def _register(name: str, value: Callable[..., Array], slopes: Callable[..., Sequence[Any]]) -> None:
    """Both functions take xp, the module of special functions, and the inputs in float64."""

    @portable(name)
    def forward(xp: Any, *inputs: Array) -> Array:
        return value(xp, _special(xp), *map(in_float64, inputs))

    @portable(f"{name}_bp")
    def backward(xp: Any, *inputs: Array) -> list[Array]:
        *xs, g = map(in_float64, inputs)
        terms = (xp.where(g == 0, 0, g * slope) for slope in slopes(xp, _special(xp), *xs))
        return [sum_to_shape(term, x.shape) for term, x in zip(terms, xs, strict=True)]


def _atan2_slopes(xp: Any, special: Any, y: Array, x: Array) -> tuple[Array, Array]:
    radius = xp.hypot(x, y)
    radius = xp.where(radius == 0, 1, radius)
    return x / radius / radius, -y / radius / radius


def _polygamma(xp: Any, special: Any, n: Array, x: Array) -> Array:
    if not (is_valid := (n >= 0) & (n == xp.floor(n))).all():
        raise Mismatch("n", "whole numbers of 0 or more", n[~is_valid][0])
    return special.polygamma(n, x)


def _zeta_slopes(xp: Any, special: Any, x: Array, q: Array) -> tuple[Array, Array]:
    dx = _difference(lambda near: special.zeta(near, q), x, xp.minimum(x - 1, 1))
    return dx, -x * special.zeta(x + 1, q)


def _gamma_density(xp: Any, special: Any, a: Array, x: Array) -> Array:
    return xp.exp(special.xlogy(a - 1, x) - x - special.gammaln(a))


def _igamma_slopes(xp: Any, special: Any, a: Array, x: Array) -> tuple[Array, Array]:
    def smaller_tail(near: Array) -> Array:
        return xp.where(x < a, special.gammainc(near, x), -special.gammaincc(near, x))

    return _difference(smaller_tail, a, _room(xp, a)), _gamma_density(xp, special, a, x)


def _betainc_slopes(xp: Any, special: Any, a: Array, b: Array, x: Array) -> tuple[Array, ...]:
    def smaller_tail(p: Array, q: Array) -> Array:
        return xp.where(x * (a + b) < a, special.betainc(p, q, x), -special.betainc(q, p, 1 - x))

    return (
        _difference(lambda near: smaller_tail(near, b), a, _room(xp, a)),
        _difference(lambda near: smaller_tail(a, near), b, _room(xp, b)),
        xp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b)),
    )


_register("atan2", lambda xp, special, y, x: xp.arctan2(y, x), _atan2_slopes)
_register(
    "lgamma",
    lambda xp, special, x: special.gammaln(x),
    lambda xp, special, x: [special.digamma(x)],
)
_register(
    "digamma",
    lambda xp, special, x: special.digamma(x),
    lambda xp, special, x: [special.zeta(xp.full((), 2.0), x)],
)
_register("polygamma", _polygamma, lambda xp, special, n, x: [0, _polygamma(xp, special, n + 1, x)])
_register("zeta", lambda xp, special, x, q: special.zeta(x, q), _zeta_slopes)
_register("igamma", lambda xp, special, a, x: special.gammainc(a, x), _igamma_slopes)
_register(
    "igammac",
    lambda xp, special, a, x: special.gammaincc(a, x),
    lambda *arguments: [-slope for slope in _igamma_slopes(*arguments)],
)
_register("betainc", lambda xp, special, a, b, x: special.betainc(a, b, x), _betainc_slopes)
