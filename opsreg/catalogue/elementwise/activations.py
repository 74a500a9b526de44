"""Smooth activations.

The forms here neither cancel near 0 nor overflow in the tails, so some are not the textbook's.
"""

import math

from opsreg import formula as f
from opsreg.catalogue.composing import Tensor, filled
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.dtypes import EVERY_DTYPE
from opsreg.declaring import Attribute, Family, Sample
from opsreg.formula import clip, exp, log1p, maximum, minimum, normal_cdf, where
from opsreg.formula.expr import Expr

family = Family("activations")

FAR = 1e4
"""Beyond this a gate is exactly 0 or 1 in every dtype. Stopping x here avoids infinity times 0."""


@family.elementwise(synonyms=["linear"], gradient_synonyms=["LinearGrad"])
def identity(x: Expr) -> Expr:
    """A copy of x."""
    return x


@family.define(
    dtypes=EVERY_DTYPE,
    synonyms=["StopGradient"],
    gradient=lambda x, g: filled(g, x.shape, 0),
    surrogate_gradient=True,
    along=(),
    samples=[Sample((2, 3))],
    **LIKE_X,
)
def stop_gradient(x: Tensor) -> Tensor:
    """A copy of x, through which no gradient passes."""
    return x


@family.elementwise(derivative=lambda x: 3 * x * x)
def cube(x: Expr) -> Expr:
    """x * x * x."""
    return x * x * x


family.elementwise(f.sigmoid, doc="The logistic function, 1 / (1 + exp(-x)).")
family.elementwise(f.tanh, doc="The hyperbolic tangent.", gradient_synonyms=["TanhGrad"])


@family.elementwise(derivative=f.sigmoid, gradient_synonyms=["SoftplusGrad"])
def softplus(x: Expr) -> Expr:
    """log(1 + exp(x))."""
    return maximum(x, 0) + log1p(exp(-abs(x)))


@family.elementwise(
    derivative=lambda x: (1 / (1 + abs(x))) ** 2, gradient_synonyms=["SoftsignGrad"]
)
def softsign(x: Expr) -> Expr:
    """x / (1 + |x|)."""
    finite = clip(x, -1e30, 1e30)
    return finite / (1 + abs(finite))


def _gated_slope(x: Expr, gate: Expr, gate_slope: Expr | float) -> Expr:
    """The slope of x * sigmoid(gate)."""
    return f.sigmoid(gate) * (1 + x * gate_slope * f.sigmoid(-gate))


@family.elementwise(derivative=lambda x: _gated_slope(clip(x, -FAR, FAR), x, 1))
def swish(x: Expr) -> Expr:
    """x * sigmoid(x), also known as SiLU."""
    return maximum(x, -FAR) * f.sigmoid(x)


def _mish_odds(x: Expr) -> Expr:
    """The n for which tanh(softplus(x)) is n / (n + 2). That is 1 long before n overflows."""
    e = exp(minimum(x, 30))
    return 2 * e + e * e


def _mish_slope(x: Expr) -> Expr:
    n, e = _mish_odds(x), exp(minimum(x, 30))
    return (n + clip(x, -FAR, 30) * (4 * e * (e + 1) / (n + 2))) / (n + 2)


@family.elementwise(derivative=_mish_slope)
def mish(x: Expr) -> Expr:
    """x * tanh(softplus(x))."""
    n = _mish_odds(x)
    return maximum(x, -FAR) * (n / (n + 2))


# (1 + tanh(u)) / 2 is sigmoid(2 * u), so gelu's tanh form is a gate with these coefficients.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715
GELU_SIGMOID = 1.702


def _tanh_gate(x: Expr) -> Expr:
    return GELU_CUBIC * x * (x * x) + GELU_LINEAR * x


def _gelu_slope(x: Expr, approximate: str) -> Expr:
    x = clip(x, -FAR, FAR)
    if approximate == "tanh":
        return _gated_slope(x, _tanh_gate(x), GELU_LINEAR + 3 * GELU_CUBIC * (x * x))
    if approximate == "sigmoid":
        return _gated_slope(x, GELU_SIGMOID * x, GELU_SIGMOID)
    return normal_cdf(x) + x * exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


@family.elementwise(
    derivative=_gelu_slope,
    attributes=[Attribute("approximate", "str", "none", choices=["none", "tanh", "sigmoid"])],
)
def gelu(x: Expr, *, approximate: str) -> Expr:
    """x times the normal distribution's CDF at x.

    The "tanh" form is x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))). The "sigmoid" form is
    x * sigmoid(1.702 * x), which is what libnd4j calls gelu.
    """
    x = maximum(x, -FAR)
    if approximate == "none":
        return x * normal_cdf(x)
    return x * f.sigmoid(_tanh_gate(x) if approximate == "tanh" else GELU_SIGMOID * x)


RATIONAL_SCALE = 1.7159
RATIONAL_QUARTIC = 1.41645


def _rationaltanh_slope(x: Expr) -> Expr:
    # Both polynomials are in u = near / far. Neither part exceeds 1, so no power overflows.
    u = abs(x) * (2 / 3)
    near, far = minimum(u, 1), 1 / maximum(u, 1)
    numerator = far**2 * (far + 2 * near) + 4 * RATIONAL_QUARTIC * near**3
    denominator = far**2 * (far * (far + near) + near**2) + RATIONAL_QUARTIC * near**4
    return RATIONAL_SCALE * 2 / 3 * numerator / denominator**2 * far**5


@family.elementwise(derivative=_rationaltanh_slope, synonyms=["rational_tanh"])
def rationaltanh(x: Expr) -> Expr:
    """1.7159 * sign(x) * (1 - 1 / (1 + u + u**2 + 1.41645 * u**4)), where u = |2x / 3|."""
    a = minimum(abs(x), 1e5)
    rise = a + a * a * (2 / 3 + RATIONAL_QUARTIC * 8 / 27 * (a * a))  # 1.5 (u + u**2 + ...)
    return where(x < 0, -RATIONAL_SCALE, RATIONAL_SCALE) * (rise / (1.5 + rise))
