"""Special functions. They compute in float64, with SciPy or CuPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, as_dtype_of
from opsreg.core.dtypes import FLOAT64, FLOATS, REALS
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.rules import broadcast_shapes
from opsreg.declaring import Family, Input, Sample, TensorSpec
from opsreg.declaring.definitions import from_slopes

family = Family("special")

_POSITIVE = np.array([0.5, 1.5, 3.0, 7.25])
_ABOVE_ONE = np.array([[1.5], [4.0]])
_DIFFERENCES = (
    " Its slope in {} is a difference quotient, good to about 9 digits, and has no derivative."
)


Slopes = Callable[..., Sequence[Tensor]]


def _declare(name: str, doc: str, slopes: Slopes, **sample: Any) -> None:
    family.declare(
        name,
        doc,
        inputs=[Input(each, REALS if each == "n" else FLOATS) for each in sample],
        shapes={"y": "*shape"} | dict.fromkeys(sample, "*#shape"),
        gradient_rule=from_slopes(slopes, range(len(sample))),
        along=(),
        samples=[Sample(*sample.values())],
    )


def _slope(name: str, inputs: str, slopes: Slopes | None = None) -> OpDef:
    """An op for a derivative that no other op gives. Its result is in float64."""

    def refusal(*inputs: Tensor) -> Tensor:
        raise OpError(f"{name[1:].replace('_', ' ')} is found numerically, and has no derivative")

    def infer(**specs: TensorSpec) -> TensorSpec:
        return TensorSpec(broadcast_shapes(*(x.shape for x in specs.values())), FLOAT64)

    rule = from_slopes(slopes, range(len(inputs.split()))) if slopes else refusal
    return family.declare(name, inputs=inputs.split(), infer=infer, gradient_rule=rule)


def _wide(x: Tensor) -> Tensor:
    return as_dtype_of(x, FLOAT64)


def _power_slope(power: Tensor, x: Tensor) -> Tensor:
    """That of log(x ** power), which is 0 at x = 0 too if the power is 0."""
    return power / ops.select((power == 0) & (x == 0), 1, x)


def _gamma_density_slopes(a: Tensor, x: Tensor) -> list[Tensor]:
    density, a, x = _gamma_density(a, x), _wide(a), _wide(x)
    return [density * (ops.log(x) - ops.digamma(a)), density * (_power_slope(a - 1, x) - 1)]


def _beta_density_slopes(a: Tensor, b: Tensor, x: Tensor) -> list[Tensor]:
    density, a, b, x = _beta_density(a, b, x), _wide(a), _wide(b), _wide(x)
    return [
        density * (ops.log(x) + ops.digamma(a + b) - ops.digamma(a)),
        density * (ops.log1p(-x) + ops.digamma(a + b) - ops.digamma(b)),
        density * (_power_slope(a - 1, x) - _power_slope(b - 1, 1 - x)),
    ]


_gamma_density = _slope("_gamma_density", "a x", _gamma_density_slopes)
_beta_density = _slope("_beta_density", "a b x", _beta_density_slopes)
_zeta_slope_in_x = _slope("_zeta_slope_in_x", "x q")
_igamma_slope_in_a = _slope("_igamma_slope_in_a", "a x")
_betainc_slope_in_a = _slope("_betainc_slope_in_a", "a b x")
_betainc_slope_in_b = _slope("_betainc_slope_in_b", "a b x")


def _atan2_slopes(y: Tensor, x: Tensor) -> list[Tensor]:
    """In units of the longer side, whose square may be out of range."""
    is_flat = ((x == 0) & (y == 0)) | ops.isinf(x) | ops.isinf(y)
    y, x = (ops.select(is_flat, 1, _wide(side)) for side in (y, x))
    unit = ops.stop_gradient(ops.maximum(abs(x), abs(y)))
    y, x = y / unit, x / unit
    return [ops.select(is_flat, 0, side / (x * x + y * y) / unit) for side in (x, -y)]


def _zeta_slopes(x: Tensor, q: Tensor) -> list[Tensor]:
    is_flat = (x > 1) & (q > 1) & (ops.isinf(x) | ops.isinf(q))
    slopes = _zeta_slope_in_x(x, q), -x * ops.zeta(_wide(x) + 1, q)
    return [ops.select(is_flat, 0, slope) for slope in slopes]


_declare("atan2", "The angle of the point (x, y), from -π to π.", _atan2_slopes, y=(3, 4), x=(4,))
_declare(
    "lgamma",
    "The logarithm of the magnitude of the gamma function.",
    lambda x: [ops.digamma(_wide(x))],
    x=_POSITIVE,
)
_declare("digamma", "The derivative of `lgamma`.", lambda x: [ops.zeta(2.0, _wide(x))], x=_POSITIVE)
_declare(
    "polygamma",
    "Derivative n of `digamma`. n is a whole number, 0 or more, and has a gradient of 0.",
    lambda n, x: [None, ops.polygamma(ops.stop_gradient(_wide(n)) + 1, x)],
    n=np.array([[1], [3]]),
    x=_POSITIVE,
)
_declare(
    "zeta",
    "Hurwitz's zeta function: the sum of (k + q) ** -x for k from 0." + _DIFFERENCES.format("x"),
    _zeta_slopes,
    x=_ABOVE_ONE,
    q=_POSITIVE,
)
_declare(
    "igamma",
    "The regularised lower incomplete gamma function." + _DIFFERENCES.format("a"),
    lambda a, x: [_igamma_slope_in_a(a, x), _gamma_density(a, x)],
    a=_ABOVE_ONE,
    x=_POSITIVE,
)
_declare(
    "igammac",
    "1 - `igamma`, accurate in the tail.",
    lambda a, x: [-_igamma_slope_in_a(a, x), -_gamma_density(a, x)],
    a=_ABOVE_ONE,
    x=_POSITIVE,
)
_declare(
    "betainc",
    "The regularised incomplete beta function." + _DIFFERENCES.format("a and b"),
    lambda *xs: [_betainc_slope_in_a(*xs), _betainc_slope_in_b(*xs), _beta_density(*xs)],
    a=_ABOVE_ONE,
    b=_POSITIVE,
    x=_POSITIVE / 8,
)
