"""Attention with its gradient, and rotary embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed
from ..support import allocator, portable, widened
from .attention_blocks import Attention, split_heads


def _by_head(
    call: Attention, make: Callable[..., Array], shape: Any, dtype: DType, like: Array
) -> Array:
    """A new array of rank 4, whose heads may lie side by side if they do in `like`."""
    if like.ndim == 4 or call.is_head_major:
        return make(shape, dtype)
    batch, heads, length, size = shape
    return make((batch, length, heads, size), dtype).swapaxes(1, 2)


def _shaped_like(x: Array, like: Array) -> Array:
    """It is a view if the heads lie side by side in memory."""
    batch, heads, length, size = x.shape
    return x if like.ndim == 4 else x.swapaxes(1, 2).reshape(batch, length, heads * size)


def attend(kind: type[Attention], xp: Any, *inputs: Array, **options: Any) -> tuple[Array, ...]:
    call, q = kind(xp, *inputs, **options), inputs[0]
    rows, (keys, size) = call.q.shape[:3], call.v.shape[2:]
    y = _by_head(call, allocator(xp), (*rows, size), call.factor, q)
    scores = xp.empty((*rows, keys), q.dtype) if call.stage else None
    call.forward(y, scores)
    results = (_shaped_like(y, q), *call.present, scores)
    return results[: 4 if call.stage else 3 if options["present"] else 1]


def attention_backward(
    kind: type[Attention], xp: Any, *arrays: Array, **options: Any
) -> list[Array]:
    *inputs, g, g_key, g_value, g_scores = arrays
    call, (q, k, v, mask, past_key, *_) = kind(xp, *inputs, **options), inputs
    dq, dk, dv = (
        _by_head(call, xp.zeros, x.shape, dtype, given)
        for x, dtype, given in (
            (call.q, call.factor, q),
            (call.k, call.dtype, k),
            (call.v, call.dtype, v),
        )
    )
    is_bias = mask is not None and mask.dtype.kind != "b"
    dmask: Array = xp.zeros(mask.shape, call.dtype) if is_bias else None
    g = split_heads(g, call.q.shape[1]).astype(call.factor, copy=False)
    call.backward(g, g_scores, dq, dk, dv, dmask[(None,) * (4 - mask.ndim)] if is_bias else None)
    for gradient, upstream in ((dk, g_key), (dv, g_value)):
        if upstream is not None:
            gradient += widened(upstream)
    new, past = np.s_[:, :, call.past :], np.s_[:, :, : call.past]
    results = [_shaped_like(dq, q), _shaped_like(dk[new], k), _shaped_like(dv[new], v)]
    if mask is not None:
        results.append(dmask if is_bias else xp.zeros(mask.shape, q.dtype))
    return results if past_key is None else [*results, dk[past].copy(), dv[past].copy()]


portable("attention")(partial(attend, Attention))
portable("attention_bp")(partial(attention_backward, Attention))


@indexed()
def rotary_embedding(
    program: Program,
    x: Table,
    cos: Table,
    sin: Table,
    positions: Table | None,
    heads: int,
    interleaved: bool,
) -> Table:
    source = x if x.rank == 4 else x.reshaped(*x.shape[:2], heads, x.shape[2] // heads)
    (*leading, size), pairs = source.shape, cos.shape[-1]
    y, half = program.empty(source.shape, x.dtype), program.number(pairs)
    *head, pair = program.axes(*leading, pairs)
    token = [head[0], head[2 if x.rank == 4 else 1]]
    if positions is not None:
        token = [program.within(positions.broadcast(token), 0, cos.shape[0] - 1, "positions")]
    places = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
    a, b = (source[*head, at] for at in places)
    # A table of one row is not broadcast, since that would drop the check of the position.
    read = Table.broadcast if positions is None else Table.get
    c, s = read(cos, [*token, pair]), read(sin, [*token, pair])
    program.step(y.put([*head, places[0]], a * c - b * s), y.put([*head, places[1]], b * c + a * s))
    *head, rest = program.axes(*leading, size - 2 * pairs)
    program.step(y.put([*head, rest + 2 * half], source[*head, rest + 2 * half]))
    return y.reshaped(*x.shape)
