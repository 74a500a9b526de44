"""Ops that carry a state from one chunk of a sequence to the next."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype

from ..pieces import fitting, pieces
from ..support import checked_on_host, portable, widened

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


def _present(*arrays: Array | None) -> list[Array]:
    return [x for x in arrays if x is not None]


class _Tokens(NamedTuple):
    """Linear attention's operands, each as (length, batch, k_heads, heads to one, rows, columns).

    q and k have a row for each reader of a state, v has one row, and the decay is a column.
    """

    q: Array
    k: Array
    v: Array
    decay: Array | None
    beta: Array | None

    def part(self, index: Any) -> "_Tokens":
        return _Tokens(*(each if each is None else each[index] for each in self))


class _Heads(NamedTuple):
    k_heads: int
    values: int
    """Heads of v to one of k."""
    readers: int
    """Heads of q to one of k."""

    def view(self, x: Array, values: int, rows: int) -> Array:
        heads = (self.k_heads, values, rows)
        return x.reshape(*x.shape[:2], *heads, x.shape[2] // math.prod(heads)).swapaxes(0, 1)

    def tokens(self, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> _Tokens:
        if decay is not None:
            decay = self.view(decay, self.values, 1).swapaxes(4, 5)
        if beta is not None:
            heads = _Heads(1, 1, 1) if beta.shape[2] == 1 else self
            beta = heads.view(beta, heads.values, 1)
        views = self.view(q, 1, self.readers), self.view(k, 1, 1), self.view(v, self.values, 1)
        return _Tokens(*views, decay, beta)

    def states(self, x: Array) -> Array:
        """With the heads, which are the last axis but two, split like the tokens'."""
        return x.reshape(*x.shape[:-3], self.k_heads, self.values, *x.shape[-2:])


def _next_state(xp: Any, state: Array, token: _Tokens) -> Array:
    value = token.v
    if token.decay is not None:
        state = state * xp.exp(token.decay)
    if token.beta is not None:
        value = token.beta * (value - xp.matmul(token.k, state))
    following = token.k.swapaxes(-1, -2) * value
    following += state
    return following


def _in_reverse(
    xp: Any, tokens: _Tokens, state: Array, start: int, stop: int
) -> Iterator[tuple[int, Array]]:
    """Each step from the last, with the state before it.

    If the states are too many to keep, the later half goes first, from a state computed for it.
    """
    if stop - start > max(2, KEPT_STATES * fitting(xp, 1) // max(1, state.size)):
        middle, later = (start + stop) // 2, state
        for t in range(start, middle):
            later = _next_state(xp, later, tokens.part(t))
        yield from _in_reverse(xp, tokens, later, middle, stop)
        yield from _in_reverse(xp, tokens, state, start, middle)
        return
    states = [state]
    for t in range(start, stop - 1):
        states.append(_next_state(xp, states[-1], tokens.part(t)))
    for t in reversed(range(start, stop)):
        yield t, states.pop()


def _add_to(total: Array, x: Array) -> None:
    """Add x, summed over the axes along which `total` broadcasts."""
    axes = tuple(axis for axis, size in enumerate(total.shape) if size != x.shape[axis])
    total += x.sum(axis=axes, keepdims=True) if axes else x


def _step_backward(
    xp: Any, state: Array, token: _Tokens, g: Array, dstate: Array, d: _Tokens
) -> None:
    """Add to the token's gradients `d`, and take `dstate` from after the token to before it."""
    factor = None if token.decay is None else xp.exp(token.decay)
    state = state if factor is None else state * factor
    key = token.k.swapaxes(-1, -2)
    error = token.v if token.beta is None else token.v - xp.matmul(token.k, state)
    update = error if token.beta is None else token.beta * error
    _add_to(d.q, xp.matmul(g, (state + key * update).swapaxes(-1, -2)))
    dstate += xp.matmul(token.q.swapaxes(-1, -2), g)
    _add_to(d.k, xp.matmul(update, dstate.swapaxes(-1, -2)))
    dvalue = xp.matmul(token.k, dstate)
    if token.beta is not None:
        _add_to(d.beta, dvalue * error)
        dvalue *= token.beta
        _add_to(d.k, -xp.matmul(dvalue, state.swapaxes(-1, -2)))
        dstate -= key * dvalue
    _add_to(d.v, dvalue)
    if factor is not None:
        _add_to(d.decay, dstate * state)
        dstate *= factor


@portable()
def linear_attention_bp(
    xp: Any,
    q: Array,
    k: Array,
    v: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    g: Array,
    g_state: Array,
    g_states: Array | None,
    *,
    scale: float | None,
    trajectory: bool,
    q_heads: int,
    k_heads: int,
    v_heads: int | None,
) -> list[Array]:
    dtype = compute_dtype(*(x.dtype for x in _present(q, k, v, past_state)))
    heads = _Heads(k_heads, (v_heads or k_heads) // k_heads, q_heads // k_heads)
    operands = [x if x is None else x.astype(dtype, copy=False) for x in (q, k, v, decay, beta)]
    gradients = [None if x is None else xp.zeros(x.shape, dtype) for x in operands]
    tokens, d = heads.tokens(*operands), heads.tokens(*gradients)
    scale = tokens.k.shape[5] ** -0.5 if scale is None else scale
    g = heads.view(g.astype(dtype, copy=False), heads.values, heads.readers)
    dpast = g_state.astype(dtype, order="C")
    for some in pieces(len(q), fitting(xp, 4 * math.prod(dpast.shape[1:]))):
        own, dstate = tokens.part(np.s_[:, some]), heads.states(dpast)[some]
        first = xp.zeros_like(dstate)
        if past_state is not None:
            first[...] = heads.states(past_state[some])
        for t, state in _in_reverse(xp, own, first, 0, len(g)):
            if g_states is not None:
                dstate += heads.states(widened(g_states[some, t]))
            _step_backward(xp, state, own.part(t), g[t, some] * scale, dstate, d.part((t, some)))
    return _present(*gradients[:3], None if past_state is None else dpast, *gradients[3:])
