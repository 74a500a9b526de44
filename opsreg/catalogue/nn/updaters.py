"""Optimizers' steps. Each gives what to subtract from a parameter, and then its new states.

The rate and the step's number are inputs, so that one plan serves a whole training run.
"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import common_dtype
from opsreg.catalogue.composing import Tensor, as_dtype_of, widened
from opsreg.core.dtypes import FLOAT64, INTEGERS
from opsreg.core.opdef import OpDef
from opsreg.declaring import Attribute, Family, Input, Sample

family = Family("updaters")

_SCALARS = {
    "rate": (Input("rate", ["float32", "float64"]), np.array(0.125, np.float32)),
    "step": (Input("step", INTEGERS, "Counted from 1."), np.array(3)),
}
_STATE = np.array([0.25, 1.5, 0.0625])
_NOT_NEGATIVE = "[0, inf)"
_EPSILON = Attribute("epsilon", "float", 1e-8, position="t2", range=_NOT_NEGATIVE)
_BETAS = (
    Attribute("beta1", "float", 0.9, position="t0", range="[0, 1)"),
    Attribute("beta2", "float", 0.999, position="t1", range="[0, 1)"),
)
_adam_settings = itemgetter("beta1", "beta2", "epsilon")


def _updater(
    states: str, scalars: str = "rate", *attributes: Attribute, **ranges: str
) -> Callable[[Callable[..., Any]], OpDef]:
    """The step gets g and the states in the dtype to compute in, and its results are rounded."""
    names, others = states.split(), scalars.split()
    outputs = ["update", *(f"new_{name}" for name in names)]
    given = [*[_STATE] * len(names), *(_SCALARS[name][1] for name in others)]

    def declare(step: Callable[..., Any]) -> OpDef:
        @family.define(
            inputs=[_SCALARS[name][0] for name in others],
            outputs=outputs,
            attributes=attributes,
            shapes=dict.fromkeys(["g", *names, *outputs], "*shape") | dict.fromkeys(others, ""),
            dtype_of=dict.fromkeys(outputs, f"g {states}"),
            ranges=ranges,
            samples=[Sample(_STATE - 1, *given)],
            gradient=False,
        )
        @functools.wraps(step)
        def rounded(*inputs: Tensor, **settings: float) -> Tensor:
            arrays, numbers = inputs[: len(outputs)], inputs[len(outputs) :]
            results = step(*widened(*arrays), *numbers, **settings)
            return tuple(as_dtype_of(y, common_dtype(*arrays)) for y in results)

        return rounded

    return declare


def _average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return decay * old + (1 - decay) * new


def _bias_correction(decay: float, step: Tensor) -> Tensor:
    """The weight that an average has after so many steps from 0, in float64."""
    step = ops.ensure(step, step >= 1, argument="step", expected="1 or more")
    return 1 - decay ** step.astype(FLOAT64)


@family.define(gradient=False)
def _sgd_step(rate: Tensor, *arrays: Tensor) -> Tensor:
    """Of g alone, rate * g. Of g and x, x less that."""
    g, *x = widened(*arrays)
    update = g * as_dtype_of(rate, g.dtype)
    return as_dtype_of(x[0] - update if x else update, common_dtype(*arrays))


@_updater("v", momentum=_NOT_NEGATIVE)
def nesterov_step(g: Tensor, v: Tensor, rate: Tensor, *, momentum: float = 0.9) -> Tensor:
    """Nesterov's momentum. v is the velocity, which has the rate in it."""
    pull = as_dtype_of(rate, g.dtype) * g
    v = momentum * v - pull
    return pull - momentum * v, v


@_updater("s", epsilon=_NOT_NEGATIVE)
def adagrad_step(g: Tensor, s: Tensor, rate: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    """rate * g / (√s + epsilon), where s is the sum of all g²."""
    s = s + g * g
    return as_dtype_of(rate, g.dtype) * g / (ops.sqrt(s) + epsilon), s


@_updater("s", decay="[0, 1]", epsilon=_NOT_NEGATIVE)
def rmsprop_step(
    g: Tensor, s: Tensor, rate: Tensor, *, decay: float = 0.95, epsilon: float = 1e-8
) -> Tensor:
    """rate * g / (√s + epsilon), where s is a moving average of g²."""
    s = _average(s, g * g, decay)
    return as_dtype_of(rate, g.dtype) * g / (ops.sqrt(s) + epsilon), s


@_updater("s d", "", decay="[0, 1]", epsilon=_NOT_NEGATIVE)
def adadelta_step(
    g: Tensor, s: Tensor, d: Tensor, *, decay: float = 0.95, epsilon: float = 1e-6
) -> Tensor:
    """g * √(d + epsilon) / √(s + epsilon), where s averages g², and d the squared updates."""
    s = _average(s, g * g, decay)
    update = g * ops.sqrt(d + epsilon) / ops.sqrt(s + epsilon)
    return update, s, _average(d, update * update, decay)


def _adam_rate(rate: Tensor, step: Tensor, beta1: float, beta2: float, like: Tensor) -> Tensor:
    corrected = rate * ops.sqrt(_bias_correction(beta2, step)) / _bias_correction(beta1, step)
    return as_dtype_of(corrected, like.dtype)


@_updater("v m", "rate step", *_BETAS, _EPSILON)
def adam_step(g: Tensor, v: Tensor, m: Tensor, rate: Tensor, step: Tensor, **adam: float) -> Any:
    """Adam, with both corrections folded into the rate. v averages g², and m averages g."""
    beta1, beta2, epsilon = _adam_settings(adam)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    return _adam_rate(rate, step, beta1, beta2, g) * m / (ops.sqrt(v) + epsilon), v, m


@_updater("v m h", "rate step", *_BETAS, _EPSILON)
def amsgrad_step(
    g: Tensor, v: Tensor, m: Tensor, h: Tensor, rate: Tensor, step: Tensor, **adam: float
) -> Any:
    """`adam_step`, dividing by h, the largest v so far."""
    beta1, beta2, epsilon = _adam_settings(adam)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    h = ops.maximum(h, v)
    return _adam_rate(rate, step, beta1, beta2, g) * m / (ops.sqrt(h) + epsilon), v, m, h


@_updater("u m", "rate step", *_BETAS, attrs.evolve(_EPSILON, default=1e-32))
def adamax_step(g: Tensor, u: Tensor, m: Tensor, rate: Tensor, step: Tensor, **adam: float) -> Any:
    """Adam, dividing by u, a decaying maximum of |g| to which epsilon is added."""
    beta1, beta2, epsilon = _adam_settings(adam)
    u, m = ops.maximum(beta2 * u, abs(g)) + epsilon, _average(m, g, beta1)
    return as_dtype_of(rate / _bias_correction(beta1, step), g.dtype) * m / u, u, m


@_updater("v m", "rate step", *_BETAS, _EPSILON)
def nadam_step(g: Tensor, v: Tensor, m: Tensor, rate: Tensor, step: Tensor, **adam: float) -> Any:
    """Adam with Nesterov's look ahead. v is not corrected for its start at 0."""
    beta1, beta2, epsilon = _adam_settings(adam)
    v, m = _average(v, g * g, beta2), _average(m, g, beta1)
    rate = as_dtype_of(rate / _bias_correction(beta1, step), g.dtype)
    return rate * _average(m, g, beta1) / (ops.sqrt(v) + epsilon), v, m
