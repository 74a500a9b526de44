"""Recurrent layers. The inputs' share of every step is one large product; the rest is a loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opsreg.core.dtypes import Array, DType, compute_dtype

from ..support import portable
from ..transfers import checked_on_host

Activation: TypeAlias = Callable[[Array], Array]
States: TypeAlias = tuple[Array, ...]

# Each function, with the defaults of its alpha and beta if it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "sigmoid": (lambda xp, x: 1 / (1 + xp.exp(-x)), ()),
    "tanh": (lambda xp, x: xp.tanh(x), ()),
    "relu": (lambda xp, x: xp.maximum(x, 0), ()),
    "softsign": (lambda xp, x: xp.where(xp.isinf(x), xp.sign(x), x / (1 + abs(x))), ()),
    "softplus": (lambda xp, x: xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x))), ()),
    "leakyrelu": (lambda xp, a, x: xp.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda xp, a, x: xp.where(x < a, 0, x), (1.0,)),
    "elu": (lambda xp, a, x: xp.where(x < 0, a * xp.expm1(x), x), (1.0,)),
    "affine": (lambda xp, a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda xp, a, b, x: a * xp.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda xp, a, b, x: xp.minimum(xp.maximum(a * x + b, 0), 1), (0.2, 0.5)),
}


def _activations(
    xp: Any, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    unused = iter(alphas), iter(betas)
    return [
        partial(function, xp, *map(next, unused, defaults))
        for function, defaults in map(_ACTIVATIONS.__getitem__, names)
    ]


def _clipped(xp: Any, function: Activation, clip: float | None) -> Activation:
    if clip is None:
        return function
    return lambda x: function(xp.minimum(xp.maximum(x, -clip), clip))


class Pass(NamedTuple):
    """What a cell needs in one direction."""

    xp: Any
    recurrence: Array
    bias: Array
    """The recurrence's."""
    gate: Activation
    candidate: Activation
    output: Activation
    direction: int

    def recalled(self, h: Array, rows: slice = slice(None)) -> Array:
        """R h plus its bias, for some of the gates' rows."""
        product = self.xp.matmul(h, self.recurrence[rows].T)
        product += self.bias[rows]
        return product


Cell: TypeAlias = Callable[[Pass, Array, States], States]
"""Takes W x plus its bias, which it may overwrite, and the states. Gives the next, with h first."""


def _scan(
    xp: Any,
    step: Callable[[Array, States], States],
    inputs: Array,
    states: States,
    active: Array | None,
    y: Array,
) -> States:
    for t in range(len(inputs)):
        following = step(inputs[t], states)
        if active is None:
            y[t], states = following[0], following
        else:
            y[t] = xp.where(active[t], following[0], 0)
            states = tuple(map(partial(xp.where, active[t]), following, states))
    return states if active is None else tuple(xp.where(active.any(0), s, 0) for s in states)


def _active_steps(xp: Any, lengths: Array | None, steps: int) -> Array | None:
    """Shape (steps, batch, 1), or None if every sequence has every step."""
    if lengths is None or (checked_on_host(xp, "lengths", lengths, steps) == steps).all():
        return None
    return xp.arange(steps)[:, None, None] < lengths[:, None]


def _or_zeros(xp: Any, given: Array | None, shape: tuple[int, ...], dtype: DType) -> Array:
    return xp.zeros(shape, dtype) if given is None else given.astype(dtype, copy=False)


def _layer(
    xp: Any,
    cell: Cell,
    arrays: Sequence[Array],
    functions_each: int,
    *,
    direction: str,
    batch_first: bool,
    activations: tuple[str, ...],
    alphas: tuple[float, ...],
    betas: tuple[float, ...],
    clip: float | None,
) -> States:
    """Run `cell` over x, weights, recurrence, bias, lengths and the initial states."""
    x, weights, recurrence, bias, lengths, *initial = arrays
    if batch_first:
        x, *initial = (None if each is None else each.swapaxes(0, 1) for each in (x, *initial))
    (steps, batch, features), (count, rows, hidden) = x.shape, recurrence.shape
    dtype = compute_dtype(x.dtype, weights.dtype, recurrence.dtype)
    x = x.astype(dtype, copy=False).reshape(steps * batch, features)
    bias = _or_zeros(xp, bias, (count, 2 * rows), dtype)
    initial = [_or_zeros(xp, each, (count, batch, hidden), dtype) for each in initial]
    functions = _activations(xp, activations, alphas, betas)
    active = _active_steps(xp, lengths, steps)
    y = xp.empty((steps, count, batch, hidden), dtype)
    finals = []
    for index in range(count):
        own = functions[-functions_each:] if index else functions[:functions_each]
        gate, candidate = (_clipped(xp, each, clip) for each in (own[0], own[1 % len(own)]))
        matrix = recurrence[index].astype(dtype, copy=False)
        step = partial(cell, Pass(xp, matrix, bias[index, rows:], gate, candidate, own[-1], index))
        inputs = xp.matmul(x, weights[index].astype(dtype, copy=False).T)
        inputs += bias[index, :rows]
        order = slice(None, None, -1 if index or direction == "reverse" else 1)
        inputs = inputs.reshape(steps, batch, rows)[order]
        states = tuple(each[index] for each in initial)
        live = None if active is None else active[order]
        finals.append(_scan(xp, step, inputs, states, live, y[order, index]))
    last = (xp.stack(each, axis=int(batch_first)) for each in zip(*finals, strict=True))
    return (y.transpose(2, 0, 1, 3) if batch_first else y, *last)


def _elman_cell(own: Pass, inputs: Array, states: States) -> States:
    return (own.gate(inputs + own.recalled(states[0])),)


@portable()
def rnn(xp: Any, *arrays: Array, **options: Any) -> States:
    return _layer(xp, _elman_cell, arrays, 1, **options)


def _gru_cell(linear_before_reset: bool, own: Pass, inputs: Array, states: States) -> States:
    (h,) = states
    size = h.shape[1]
    split = 2 * size
    product = own.recalled(h, slice(None if linear_before_reset else split))
    gates = own.gate(inputs[:, :split] + product[:, :split])
    update, reset = gates[:, :size], gates[:, size:]
    if linear_before_reset:
        recalled = reset * product[:, split:]
    else:
        recalled = own.recalled(reset * h, slice(split, None))
    return ((1 - update) * own.candidate(inputs[:, split:] + recalled) + update * h,)


@portable()
def gru(xp: Any, *arrays: Array, linear_before_reset: bool, **options: Any) -> States:
    return _layer(xp, partial(_gru_cell, linear_before_reset), arrays, 2, **options)


def _lstm_cell(
    peepholes: Array | None, input_forget: bool, own: Pass, inputs: Array, states: States
) -> States:
    h, c = states
    inputs += own.recalled(h)
    sums = inputs.reshape(len(c), 4, c.shape[1]).swapaxes(0, 1)
    if peepholes is None:
        admit, emit, keep = own.gate(sums[:3])
    else:
        peeks = peepholes[own.direction].astype(c.dtype, copy=False).reshape(3, 1, c.shape[1])
        admit, keep = own.gate(sums[::2] + peeks[::2] * c)
    c = (1 - admit if input_forget else keep) * c + admit * own.candidate(sums[3])
    if peepholes is not None:
        emit = own.gate(sums[1] + peeks[1] * c)
    return emit * own.output(c), c


@portable()
def lstm(xp: Any, *arrays: Array, input_forget: bool, **options: Any) -> States:
    *others, peepholes = arrays
    return _layer(xp, partial(_lstm_cell, peepholes, input_forget), others, 3, **options)
