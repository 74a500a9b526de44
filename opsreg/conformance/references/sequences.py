"""References for the ops that go through a sequence step by step, or keep a cache of one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.conformance.references.table import Options, Refused, moving, reference, require_within
from opsreg.core.dtypes import Array

Activation: TypeAlias = Callable[[Array], Array]
_ACTIVATION_COUNTS = {"rnn": 1, "gru": 2, "lstm": 3}


def _by_head(x: Array, heads: Any) -> Array:
    """As (batch, heads, length, head size)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _shared(x: Array, heads: int) -> Array:
    """With each head repeated for the adjacent ones that it serves."""
    return x.repeat(heads // max(x.shape[1], 1), axis=1)


@reference()
def attention(q: Array, k: Array, v: Array, *others: Array) -> Array:
    """The definition gives the values, but does not look at the lengths as the kernels must."""
    _, past_key, _, lengths = others
    if lengths is not None:
        past = 0 if past_key is None else past_key.shape[2]
        require_within(lengths, 0, past + k.shape[-2], Refused)
    raise NotImplementedError


@moving()
def update_cache(cache: Array, update: Array, starts: Array, *, axis: int, circular: bool) -> Array:
    starts = np.zeros(len(cache), int) if starts is None else starts
    room, length = cache.shape[axis], update.shape[axis]
    if not circular:
        require_within(starts, 0, room - length, Refused)
    y = cache.copy()
    for sequence, start in enumerate(starts.tolist()):
        places = (start + np.arange(length)) % max(room, 1)
        np.moveaxis(y, axis, 1)[sequence, places] = np.moveaxis(update, axis, 1)[sequence]
    return y


@reference()
def linear_attention(
    q: Array, k: Array, v: Array, past: Array, decay: Array, beta: Array, *, options: Options
) -> list[Array]:
    q_heads, k_heads, scale = options["q_heads"], options["k_heads"], options["scale"]
    heads, trajectory = options["v_heads"] or k_heads, options["trajectory"]
    readers = max(q_heads, heads)
    q, k = _shared(_by_head(q, q_heads), readers), _shared(_by_head(k, k_heads), heads)
    v = _by_head(v, heads)
    batch, _, length, size = k.shape
    state = np.zeros((batch, heads, size, v.shape[3]), v.dtype) if past is None else past
    y = np.zeros((batch, readers, length, v.shape[3]), v.dtype)
    states = np.zeros((batch, length * trajectory, *state.shape[1:]), v.dtype)
    for t in range(length):
        if decay is not None:
            state = state * np.exp(_by_head(decay, heads)[:, :, t, :, None])
        update = v[:, :, t, None]
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - k[:, :, t, None] @ state)
        state = state + k[:, :, t, :, None] * update
        y[:, :, t, None] = q[:, :, t, None] @ _shared(state, readers)
        states[:, t : t + 1] = state[:, None]
    y = y.swapaxes(1, 2).reshape(options["shape"])
    return [y * (size**-0.5 if scale is None else scale), state, *[states] * trajectory]


# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)),),
    "tanh": (np.tanh,),
    "relu": (lambda x: np.maximum(x, 0),),
    "softsign": (lambda x: x / (1 + abs(x)),),
    "softplus": (lambda x: np.logaddexp(x, 0),),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), 0.01),
    "thresholdedrelu": (lambda a, x: np.where(x < a, 0, x), 1.0),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), 1.0),
    "affine": (lambda a, b, x: a * x + b, 1.0, 0.0),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), 1.0, 1.0),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), 0.2, 0.5),
}


def _activations(options: Options) -> Iterator[Activation]:
    given = iter(options["alphas"]), iter(options["betas"])
    for name in options["activations"]:
        function, *defaults = _ACTIVATIONS[name]
        yield partial(function, *map(next, given, defaults))


@attrs.frozen
class _Cell:
    """One direction of a layer. A method takes W x plus its bias, and the states."""

    _r: Array
    _bias: Array
    _peepholes: Array
    _functions: Sequence[Activation]
    _options: Options

    def _gate(self, function: int, x: Array) -> Array:
        limit = self._options["clip"]
        return self._functions[function](x if limit is None else np.clip(x, -limit, limit))

    def rnn(self, wx: Array, h: Array) -> list[Array]:
        return [self._gate(0, wx + h @ self._r.T + self._bias)]

    def gru(self, wx: Array, h: Array) -> list[Array]:
        (xz, xr, xn), (hz, hr, hn) = (np.hsplit(x, 3) for x in (wx, h @ self._r.T + self._bias))
        update, reset = self._gate(0, xz + hz), self._gate(0, xr + hr)
        if self._options["linear_before_reset"]:
            recalled = reset * hn
        else:
            recalled = np.hsplit((reset * h) @ self._r.T + self._bias, 3)[2]
        return [(1 - update) * self._gate(1, xn + recalled) + update * h]

    def lstm(self, wx: Array, h: Array, c: Array) -> list[Array]:
        i, o, f, new = np.hsplit(wx + h @ self._r.T + self._bias, 4)
        pi, po, pf = (0, 0, 0) if self._peepholes is None else np.split(self._peepholes, 3)
        i = self._gate(0, i + pi * c)
        f = 1 - i if self._options["input_forget"] else self._gate(0, f + pf * c)
        c = f * c + i * self._gate(1, new)
        return [self._gate(0, o + po * c) * self._functions[2](c), c]


def _run(step: Any, wx: Array, states: list[Array], lengths: Array, backwards: bool) -> list[Array]:
    """Every h, and then the last states."""
    y = np.zeros((len(wx), *states[0].shape), wx.dtype)
    for t in range(len(wx))[:: -1 if backwards else 1]:
        is_live = (t < lengths)[:, None]
        pairs = zip(step(wx[t], *states), states, strict=True)
        states = [np.where(is_live, new, old) for new, old in pairs]
        y[t] = np.where(is_live, states[0], 0)
    return [y, *(np.where((lengths > 0)[:, None], each, 0) for each in states)]


def _layer(name: str, *inputs: Array, options: Options) -> list[Array]:
    def time_first(array: Array) -> Array:
        return array.swapaxes(0, 1) if options["batch_first"] else array

    x, w, r, bias, lengths, *given = inputs
    x, peepholes = time_first(x), given.pop() if name == "lstm" else None
    if lengths is not None:
        require_within(lengths, 0, len(x), Refused)
    lengths = np.full(x.shape[1], np.inf) if lengths is None else lengths
    bias = np.zeros((len(w), 2 * w.shape[1])) if bias is None else bias
    zeros = np.zeros((len(w), x.shape[1], r.shape[2]), x.dtype)
    initial = [zeros if each is None else time_first(each) for each in given]
    functions, results = list(_activations(options)) * 2, []
    for way in range(len(w)):
        w_bias, r_bias = np.split(bias[way], 2)
        own = functions[way * _ACTIVATION_COUNTS[name] :]
        cell = _Cell(r[way], r_bias, None if peepholes is None else peepholes[way], own, options)
        states = [each[way] for each in initial]
        backwards = way == 1 or options["direction"] == "reverse"
        results.append(_run(getattr(cell, name), x @ w[way].T + w_bias, states, lengths, backwards))
    y, *last = map(np.stack, zip(*results, strict=True))
    order = (2, 1, 0, 3) if options["batch_first"] else (1, 0, 2, 3)
    return [y.transpose(order), *map(time_first, last)]


for _name in _ACTIVATION_COUNTS:
    reference(_name)(partial(_layer, _name))
