"""Ops that carry a state from one chunk of a sequence to the next."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype

from ..support import portable
from ..transfers import checked_on_host
from .attention import merge_heads, split_heads


@portable()
def update_cache(
    xp: Any, cache: Array, update: Array, starts: Array | None, *, axis: int, circular: bool
) -> Array:
    updated = cache.copy()
    target, update = updated.swapaxes(1, axis), update.swapaxes(1, axis)
    room, length = target.shape[1], update.shape[1]
    if starts is None or not length:
        target[:, :length] = update
        return updated
    if not circular:
        checked_on_host(xp, "starts", starts, room - length)
    slots = (starts.astype(np.int64)[:, None] % room + xp.arange(length)) % room
    target[xp.arange(len(cache))[:, None], slots] = update
    return updated


@portable()
def causal_conv(
    xp: Any,
    x: Array,
    weights: Array,
    bias: Array | None,
    past_state: Array | None,
    *,
    dilation: int,
    activation: str,
) -> tuple[Array, Array]:
    length, taps = x.shape[2], weights.shape[2]
    history, dtype = (taps - 1) * dilation, compute_dtype(x.dtype, weights.dtype)
    samples = xp.empty((*x.shape[:2], history + length), dtype)
    samples[..., :history] = 0 if past_state is None else past_state
    samples[..., history:] = x
    weights = weights.astype(dtype, copy=False)
    y = weights[..., 0] * samples[..., :length]
    for tap in range(1, taps):
        y += weights[..., tap] * samples[..., tap * dilation :][..., :length]
    if bias is not None:
        y += bias.astype(dtype, copy=False)[:, None]
    if activation == "silu":
        y = xp.where(y == -np.inf, 0, y / (1 + xp.exp(-y)))
    return y, samples[..., length:].copy()


@portable()
def linear_attention(
    xp: Any,
    q: Array,
    k: Array,
    v: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    *,
    q_heads: int,
    k_heads: int,
    v_heads: int | None,
    scale: float | None,
    trajectory: bool,
) -> tuple[Array, ...]:
    dtype = compute_dtype(*(x.dtype for x in (q, k, v, past_state) if x is not None))
    heads = v_heads or k_heads
    q, k, v = (
        split_heads(x.astype(dtype, copy=False), count)
        for x, count in ((q, q_heads), (k, k_heads), (v, heads))
    )
    if heads != k_heads:
        q, k = (xp.repeat(x, heads // k_heads, axis=1) for x in (q, k))
    (batch, readers, length, rows), columns = q.shape, v.shape[3]
    q = q.reshape(batch, heads, readers // heads, length, rows)
    state = xp.zeros((batch, heads, rows, columns), dtype)
    if past_state is not None:
        state[...] = past_state
    if decay is not None:
        decay = xp.exp(split_heads(decay.astype(dtype, copy=False), heads))
    if beta is not None:
        beta = beta.astype(dtype, copy=False).swapaxes(1, 2)
    y = xp.empty((*q.shape[:4], columns), dtype)
    states = xp.empty((batch, length * trajectory, *state.shape[1:]), dtype)
    for t in range(length):
        key, value = k[:, :, t, None], v[:, :, t, None]
        if decay is not None:
            state *= decay[:, :, t, :, None]
        if beta is not None:
            value = beta[:, :, t, None, None] * (value - xp.matmul(key, state))
        state += key.swapaxes(2, 3) * value
        y[:, :, :, t] = xp.matmul(q[:, :, :, t], state)
        if trajectory:
            states[:, t] = state
    y *= rows**-0.5 if scale is None else scale
    return (merge_heads(y.reshape(batch, readers, length, columns)), state, states)[
        : 2 + trajectory
    ]
