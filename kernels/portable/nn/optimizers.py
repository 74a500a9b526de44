"""Steps of optimizers, worked out in float64."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array

from ..support import in_float64, portable


def _prepared(xp: Any, inputs: tuple[Array, ...], norm_coefficient: float) -> list[Any]:
    """rate and step as NumPy scalars, which divide by 0 quietly; then x, the whole g, the state."""
    rate, step = (in_float64(setting).reshape(())[()] for setting in inputs[:2])
    x, g, *state = (xp.broadcast_to(in_float64(array), inputs[2].shape) for array in inputs[2:])
    return [rate, step, x, norm_coefficient * x + g, *state]


@portable()
def adagrad(
    xp: Any, *inputs: Array, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Array, Array]:
    rate, step, x, g, h = _prepared(xp, inputs, norm_coefficient)
    h = h + g * g
    return x - rate / (1 + step * decay_factor) * g / (xp.sqrt(h) + epsilon), h


@portable()
def adam(
    xp: Any,
    *inputs: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, Array, Array]:
    rate, step, x, g, v, h = _prepared(xp, inputs, norm_coefficient)
    v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
    if step > 0:
        rate *= np.sqrt(1 - beta**step) / (1 - alpha**step)
    return (1 - norm_coefficient_post) * (x - rate * v / (xp.sqrt(h) + epsilon)), v, h


@portable()
def momentum(
    xp: Any, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, Array]:
    rate, step, x, g, v = _prepared(xp, inputs, norm_coefficient)
    v = alpha * v + (beta if step > 0 else 1) * g
    return x - rate * (g + alpha * v if mode == "nesterov" else v), v
