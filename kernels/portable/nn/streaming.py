"""Ops that carry a state from one chunk of a sequence to the next."""

import math
from functools import partial
from typing import Any

import numpy as np

from opsreg.catalogue.nn.streaming import derived_gradient, linear_attention
from opsreg.core.dtypes import Array, compute_dtype
from opsreg.core.kernel import PORTABLE

from ..pieces import fitting, pieces
from ..support import checked_on_host, portable

KEPT_STATES = 8
"""How many scratch arrays' worth of states linear attention's gradient keeps at a time."""


def _window(xp: Any, cache: Array, length: int, starts: Array | None, circular: bool) -> Any:
    """The index of what an update covers, in a cache whose second axis is the sequence."""
    if starts is None or not length:
        return np.s_[:, :length]
    room = cache.shape[1]
    if not circular:
        checked_on_host(xp, "starts", starts, room - length)
    slots = (starts.astype(np.int64)[:, None] % room + xp.arange(length)) % room
    return xp.arange(len(cache))[:, None], slots


@portable()
def update_cache(
    xp: Any, cache: Array, update: Array, starts: Array | None, *, axis: int, circular: bool
) -> Array:
    updated = cache.copy()
    target = updated.swapaxes(1, axis)
    target[_window(xp, target, update.shape[axis], starts, circular)] = update.swapaxes(1, axis)
    return updated


def _parts(index: Any, *arrays: Array) -> list[Array]:
    return [x if x is None else x[index] for x in arrays]


def linear_attention_bp(kernel: str | None, xp: Any, *arrays: Array, **options: Any) -> list[Array]:
    """The derived gradient, on a few sequences and tokens at a time. `kernel` runs each part."""
    q, k, v, past, decay, beta, g, g_state, g_states = arrays
    dtype = compute_dtype(*(x.dtype for x in (q, k, v, past) if x is not None))
    first = xp.zeros(g_state.shape, dtype) if past is None else past.astype(dtype, copy=False)
    dpast = xp.empty(first.shape, dtype)
    gradients = [xp.empty(x.shape, x.dtype) for x in (q, k, v, decay, beta) if x is not None]

    def advanced(part: tuple[slice, slice], state: Array) -> Array:
        inputs = *_parts(part, q, k, v), state, *_parts(part, decay, beta)
        return linear_attention(*inputs, kernel=kernel, **options | {"trajectory": False})[1]

    def pulled_back(batch: slice, start: int, stop: int, state: Array, dstate: Array) -> Array:
        """The gradient of the state before some tokens, from that of the state after them."""
        if stop - start > max(2, KEPT_STATES * fitting(xp, 1) // max(1, state.size)):
            middle = (start + stop) // 2
            later = advanced((batch, slice(start, middle)), state)
            dstate = pulled_back(batch, middle, stop, later, dstate)
            return pulled_back(batch, start, middle, state, dstate)
        part = batch, slice(start, stop)
        inputs = *_parts(part, q, k, v), state, *_parts(part, decay, beta)
        upstream = g[part], dstate, *_parts(part, g_states)
        dq, dk, dv, dstate, *rest = derived_gradient(*inputs, *upstream, kernel=kernel, **options)
        for whole, own in zip(gradients, (dq, dk, dv, *rest), strict=True):
            whole[part] = own
        return dstate

    for batch in pieces(len(q), fitting(xp, 4 * math.prod(first.shape[1:]))):
        dpast[batch] = pulled_back(batch, 0, q.shape[1], first[batch], g_state[batch])
    return gradients if past is None else [*gradients[:3], dpast, *gradients[3:]]


portable("linear_attention_bp")(partial(linear_attention_bp, PORTABLE))
