"""References for attention, recurrent layers and the ops that stream."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opsreg.conformance.references.table import Refused, moving, reference, require_within
from opsreg.core.dtypes import Array

Activation: TypeAlias = Callable[[Array], Array]


def _by_head(x: Array, heads: Any) -> Array:
    """As (batch, heads, length, head size)."""
    if x.ndim == 4:
        return x
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _side_by_side(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _shared(x: Array, heads: int) -> Array:
    """With each head repeated for the adjacent ones that it serves."""
    return x.repeat(heads // max(x.shape[1], 1), axis=1)


def _bias(mask: Array, keys: int, pad_mask: bool) -> Array:
    bias = np.where(mask, 0.0, -np.inf) if mask.dtype.kind == "b" else mask + 0.0
    if pad_mask and bias.ndim:
        widths = [*[(0, 0)] * (bias.ndim - 1), (0, max(keys - bias.shape[-1], 0))]
        return np.pad(bias, widths, constant_values=-np.inf)
    return bias


@reference()
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    past_key: Array,
    past_value: Array,
    key_lengths: Array,
    *,
    causal: bool,
    scale: float | None,
    q_heads: int | None,
    kv_heads: int | None,
    softcap: float,
    left_window: int | None,
    right_window: int | None,
    pad_mask: bool,
    present: bool,
    scores: str | None,
) -> list[Array]:
    is_packed = q.ndim == 3
    q, k, v = _by_head(q, q_heads), _by_head(k, kv_heads), _by_head(v, kv_heads)
    own = np.arange(q.shape[2])[:, None]
    if past_key is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
        own = own + past_key.shape[2]
    keys, hidden = np.arange(k.shape[2]), np.array(False)
    if key_lengths is not None:
        require_within(key_lengths, 0, len(keys), Refused)
        ends = key_lengths.astype(int).reshape(-1, 1, 1, 1)
        own, hidden = own + ends - q.shape[2], keys >= ends
    for distance, limit in ((own - keys, left_window), (keys - own, 0 if causal else right_window)):
        hidden = hidden if limit is None else hidden | (distance > limit)
    if mask is not None and mask.dtype.kind == "b":
        hidden = hidden | (_bias(mask, len(keys), pad_mask) < 0)

    factor = 1 / np.sqrt(q.dtype.type(max(q.shape[3], 1))) if scale is None else scale
    product = factor * (q @ _shared(k, q.shape[1]).swapaxes(2, 3))
    capped = softcap * np.tanh(product / softcap) if softcap else product
    biased = capped if mask is None else capped + _bias(mask, len(keys), pad_mask)
    masked = np.where(hidden, -np.inf, biased)
    top = masked.max(axis=3, keepdims=True, initial=-np.inf)
    terms = np.exp(masked - np.where(top == -np.inf, 0, top))
    shares = terms / np.where(top == -np.inf, 1, terms.sum(axis=3, keepdims=True))
    y = shares @ _shared(v, q.shape[1])

    steps = {"product": product, "softcap": capped, "mask": masked, "softmax": shares}
    others = [k, v, steps[scores]] if scores else [k, v] if present else []
    return [_side_by_side(y) if is_packed else y, *others]


@reference()
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    heads: int | None,
    rotated: int | None,
    interleaved: bool,
) -> Array:
    if positions is not None:
        require_within(positions, 0, len(cos) - 1, IndexError)
        cos, sin = cos[positions], sin[positions]
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    y = _by_head(x, heads).copy()
    a, b, cos, sin = y[..., first], y[..., second], cos[:, None], sin[:, None]
    y[..., first], y[..., second] = a * cos - b * sin, a * sin + b * cos
    return _side_by_side(y) if x.ndim == 3 else y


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


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@reference()
def causal_conv(
    x: Array, weights: Array, bias: Array, past_state: Array, *, dilation: int, activation: str
) -> tuple[Array, Array]:
    taps, length = weights.shape[2], x.shape[2]
    past = np.zeros((*x.shape[:2], (taps - 1) * dilation)) if past_state is None else past_state
    samples = np.concatenate([past, x], axis=2)
    y = sum(weights[..., t] * samples[..., t * dilation :][..., :length] for t in range(taps))
    y = y if bias is None else y + bias[:, None]
    return {"none": y, "silu": y * _sigmoid(y)}[activation], samples[..., length:]


@reference()
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past_state: Array,
    decay: Array,
    beta: Array,
    *,
    q_heads: int,
    k_heads: int,
    v_heads: int | None,
    scale: float | None,
    trajectory: bool,
) -> list[Array]:
    heads = v_heads or k_heads
    readers = max(q_heads, heads)
    q, k = _shared(_by_head(q, q_heads), readers), _shared(_by_head(k, k_heads), heads)
    v = _by_head(v, heads)
    batch, _, length, size = k.shape
    state = (
        np.zeros((batch, heads, size, v.shape[3]), v.dtype) if past_state is None else past_state
    )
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
    y = _side_by_side(y) * (size**-0.5 if scale is None else scale)
    return [y, state, *[states] * trajectory]


# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "sigmoid": (_sigmoid,),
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


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    given = iter(alphas), iter(betas)
    for name in names:
        function, *defaults = _ACTIVATIONS[name]
        yield partial(function, *map(next, given, defaults))


class _Cell:
    """One direction of a layer. A method takes W x plus its bias, and the states."""

    def __init__(
        self, r: Array, bias: Array, functions: Sequence[Activation], options: Mapping[str, Any]
    ) -> None:
        self._r, self._bias, self._functions, self._options = r, bias, functions, options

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
        peepholes = self._options["peepholes"]
        pi, po, pf = (0, 0, 0) if peepholes is None else np.split(peepholes, 3)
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


def _layer(name: str, function_count: int) -> None:
    @reference(name)
    def layer(
        x: Array,
        w: Array,
        r: Array,
        bias: Array,
        lengths: Array,
        initial_h: Array,
        initial_c: Array = None,
        peepholes: Array = None,
        *,
        direction: str,
        batch_first: bool,
        activations: Sequence[str],
        alphas: Sequence[float],
        betas: Sequence[float],
        clip: float | None,
        linear_before_reset: bool = False,
        input_forget: bool = False,
    ) -> list[Array]:
        def time_first(array: Array) -> Array:
            return array.swapaxes(0, 1) if batch_first else array

        x = time_first(x)
        if lengths is not None:
            require_within(lengths, 0, len(x), Refused)
        lengths = np.full(x.shape[1], np.inf) if lengths is None else lengths
        bias = np.zeros((len(w), 2 * w.shape[1])) if bias is None else bias
        zeros = np.zeros((len(w), x.shape[1], r.shape[2]), x.dtype)
        given = (initial_h, initial_c) if name == "lstm" else (initial_h,)
        initial = [zeros if each is None else time_first(each) for each in given]
        functions = list(_activations(activations, alphas, betas)) * 2
        options = {"clip": clip, "input_forget": input_forget}
        options["linear_before_reset"] = linear_before_reset
        results = []
        for way in range(len(w)):
            w_bias, r_bias = np.split(bias[way], 2)
            options["peepholes"] = None if peepholes is None else peepholes[way]
            step = getattr(_Cell(r[way], r_bias, functions[way * function_count :], options), name)
            states, backwards = [each[way] for each in initial], way == 1 or direction == "reverse"
            results.append(_run(step, x @ w[way].T + w_bias, states, lengths, backwards))
        y, *last = map(np.stack, zip(*results, strict=True))
        return [y.transpose((2, 1, 0, 3) if batch_first else (1, 0, 2, 3)), *map(time_first, last)]


_layer("rnn", 1)
_layer("gru", 2)
_layer("lstm", 3)
