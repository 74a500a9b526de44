"""Special functions, from SciPy or from CuPy's copy of its interface."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, Array, promote
from opsreg.core.errors import Mismatch

from ..positions import Box, assembled, boxes, times
from ..support import in_float64, portable, sum_to_shape
from . import shape_slopes

_STEP = 2.0**-10
_SCRATCH = 160
"""Bytes of temporary arrays for each element, at most."""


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


def _within(x: Array, box: Box) -> tuple[Any, ...]:
    """The subscript for the part of x that broadcasts to a box."""
    spans = box[len(box) - x.ndim :]
    return *(slice(None) if n == 1 else span for n, span in zip(x.shape, spans, strict=True)), ...


def _register(
    name: str,
    value: Callable[..., Array],
    slopes: Callable[..., Sequence[Any]],
    refined: Callable[..., Sequence[Any]] | None = None,
) -> None:
    """The functions take xp, the module of special functions, and the inputs in float64.

    `refined` takes the slopes before the inputs, and improves them for a result in float64.
    """

    @portable(name)
    def forward(xp: Any, *xs: Array) -> Array:
        def part(box: Box) -> Array:
            return value(xp, _special(xp), *(in_float64(x[_within(x, box)]) for x in xs))

        shape = np.broadcast_shapes(*(x.shape for x in xs))
        return assembled(xp, shape, promote(*(x.dtype for x in xs)), _SCRATCH, part)

    @portable(f"{name}_bp")
    def backward(xp: Any, *inputs: Array) -> list[Array]:
        *xs, g = inputs
        # Only a broadcast input's gradient is a sum, which needs more digits.
        is_plain = [x.shape == g.shape and x.dtype in FLOATS for x in xs]
        dxs = [
            xp.zeros(x.shape, x.dtype if plain else float)
            for x, plain in zip(xs, is_plain, strict=True)
        ]
        refine = refined if any(x.dtype == FLOAT64 for x in inputs) else None
        for box in boxes(g.shape, _SCRATCH * (2 if refine else 1)):
            *parts, upstream = (in_float64(x[_within(x, box)]) for x in inputs)
            found = slopes(xp, _special(xp), *parts)
            if refine:
                found = refine(xp, _special(xp), found, *parts)
            for dx, part, slope in zip(dxs, parts, found, strict=True):
                term = sum_to_shape(times(xp, upstream, slope), part.shape)
                dx[_within(dx, box)] += term.astype(dx.dtype)
        return dxs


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
_register(
    "igamma",
    lambda xp, special, a, x: special.gammainc(a, x),
    _igamma_slopes,
    shape_slopes.of_igamma,
)
_register(
    "igammac",
    lambda xp, special, a, x: special.gammaincc(a, x),
    lambda *arguments: [-slope for slope in _igamma_slopes(*arguments)],
    shape_slopes.of_igammac,
)
_register(
    "betainc",
    lambda xp, special, a, b, x: special.betainc(a, b, x),
    _betainc_slopes,
    shape_slopes.of_betainc,
)
