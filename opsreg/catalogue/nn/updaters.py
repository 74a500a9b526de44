"""Optimizers' steps. Each gives what to subtract from a parameter, and then its new states.

The rate and the step's number are inputs, so that one plan serves a whole training run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, as_dtype_of, widened
from opsreg.core.dtypes import FLOAT64, INTEGERS, promote
from opsreg.core.opdef import OpDef
from opsreg.declaring import Family, Input, Sample

family = Family("updaters")

_SCALARS = {
    "rate": (Input("rate", ["float32", "float64"]), np.array(0.125, np.float32)),
    "step": (Input("step", INTEGERS, "Counted from 1."), np.array(3)),
}
_STATE = np.array([0.25, 1.5, 0.0625])
_NOT_NEGATIVE = "[0, inf)"
_ADAM = {"beta1": "[0, 1)", "beta2": "[0, 1)", "epsilon": _NOT_NEGATIVE}


def _updater(
    states: str, scalars: str = "rate", **ranges: str
) -> Callable[[Callable[..., Any]], OpDef]:
    names, others = states.split(), scalars.split()
    outputs = ["update", *(f"new_{name}" for name in names)]
    given = [*[_STATE] * len(names), *(_SCALARS[name][1] for name in others)]
    return family.define(
        inputs=[_SCALARS[name][0] for name in others],
        outputs=outputs,
        shapes=dict.fromkeys(["g", *names, *outputs], "*shape") | dict.fromkeys(others, ""),
        dtype_of=dict.fromkeys(outputs, f"g {states}"),
        ranges=ranges,
        samples=[Sample(_STATE - 1, *given)],
        gradient=False,
    )


def _arithmetic(*xs: Tensor) -> tuple[Any, ...]:
    """The arrays in the dtype to compute in, and last the function that rounds results."""
    dtype = promote(*(x.dtype for x in xs))
    return *widened(*xs), lambda *ys: tuple(as_dtype_of(y, dtype) for y in ys)


def _average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return decay * old + (1 - decay) * new


def _bias_correction(decay: float, step: Tensor) -> Tensor:
    """The weight that an average has after so many steps from 0, in float64."""
    step = ops.ensure(step, step >= 1, argument="step", expected="1 or more")
    return 1 - decay ** step.astype(FLOAT64)


@family.define(gradient=False)
def _sgd_step(rate: Tensor, *arrays: Tensor) -> Tensor:
    """Of g alone, rate * g. Of g and x, x less that."""
    g, *x, rounded = _arithmetic(*arrays)
    update = g * as_dtype_of(rate, g.dtype)
    return rounded(x[0] - update if x else update)


@_updater("v", momentum=_NOT_NEGATIVE)
def nesterov_step(g: Tensor, v: Tensor, rate: Tensor, *, momentum: float = 0.9) -> Tensor:
    """Nesterov's momentum. v is the velocity, which has the rate in it."""
    g, v, rounded = _arithmetic(g, v)
    pull = as_dtype_of(rate, g.dtype) * g
    v = momentum * v - pull
    return rounded(pull - momentum * v, v)


@_updater("s", epsilon=_NOT_NEGATIVE)
def adagrad_step(g: Tensor, s: Tensor, rate: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """rate * g / (√s + epsilon), where s is the sum of all g²."""
    g, s, rounded = _arithmetic(g, s)
    s = s + g * g
    return rounded(as_dtype_of(rate, g.dtype) * g / (ops.sqrt(s) + epsilon), s)


@_updater("s", decay="[0, 1]", epsilon=_NOT_NEGATIVE)
def rmsprop_step(
    g: Tensor, s: Tensor, rate: Tensor, *, decay: float = 0.95, epsilon: float = 1e-8
) -> Tensor:
    """rate * g / (√s + epsilon), where s is a moving average of g²."""
    g, s, rounded = _arithmetic(g, s)
    s = _average(s, g * g, decay)
    return rounded(as_dtype_of(rate, g.dtype) * g / (ops.sqrt(s) + epsilon), s)


@_updater("s d", "", decay="[0, 1]", epsilon=_NOT_NEGATIVE)
def adadelta_step(
    g: Tensor, s: Tensor, d: Tensor, *, decay: float = 0.95, epsilon: float = 1e-6
) -> Tensor:
    """g * √(d + epsilon) / √(s + epsilon), where s averages g², and d the squared updates."""
    g, s, d, rounded = _arithmetic(g, s, d)
    s = _average(s, g * g, decay)
    update = g * ops.sqrt(d + epsilon) / ops.sqrt(s + epsilon)
    return rounded(update, s, _average(d, update * update, decay))


def _adam_rate(rate: Tensor, step: Tensor, beta1: float, beta2: float, like: Tensor) -> Tensor:
    return as_dtype_of(
        rate * ops.sqrt(_bias_correction(beta2, step)) / _bias_correction(beta1, step), like.dtype
    )


@_updater("v m", "rate step", **_ADAM)
def adam_step(
    g: Tensor,
    v: Tensor,
    m: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Tensor:
    """Adam, with both corrections folded into the rate. v averages g², and m averages g."""
    g, v, m, rounded = _arithmetic(g, v, m)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    return rounded(_adam_rate(rate, step, beta1, beta2, g) * m / (ops.sqrt(v) + epsilon), v, m)


@_updater("v m h", "rate step", **_ADAM)
def amsgrad_step(
    g: Tensor,
    v: Tensor,
    m: Tensor,
    h: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Tensor:
    """`adam_step`, dividing by h, the largest v so far."""
    g, v, m, h, rounded = _arithmetic(g, v, m, h)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    h = ops.maximum(h, v)
    return rounded(_adam_rate(rate, step, beta1, beta2, g) * m / (ops.sqrt(h) + epsilon), v, m, h)


@_updater("u m", "rate step", **_ADAM)
def adamax_step(
    g: Tensor,
    u: Tensor,
    m: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-32,
) -> Tensor:
    """Adam, dividing by u, a decaying maximum of |g| to which epsilon is added."""
    g, u, m, rounded = _arithmetic(g, u, m)
    u, m = ops.maximum(beta2 * u, abs(g)) + epsilon, _average(m, g, beta1)
    return rounded(as_dtype_of(rate / _bias_correction(beta1, step), g.dtype) * m / u, u, m)


@_updater("v m", "rate step", **_ADAM)
def nadam_step(
    g: Tensor,
    v: Tensor,
    m: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Tensor:
    """Adam with Nesterov's look ahead. v is not corrected for its start at 0."""
    g, v, m, rounded = _arithmetic(g, v, m)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    rate = as_dtype_of(rate / _bias_correction(beta1, step), g.dtype)
    return rounded(rate * _average(m, g, beta1) / (ops.sqrt(v) + epsilon), v, m)
