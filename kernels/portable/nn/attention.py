"""Attention with its gradient, and rotary embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType
from opsreg.formula import Expr

from ..fused import fused
from ..support import allocator, portable, widened
from ..transfers import checked_on_host
from .attention_blocks import Attention, merge_heads, split_heads


def _by_head(
    call: Attention, make: Callable[..., Array], shape: Any, dtype: DType, like: Array
) -> Array:
    """A new array of rank 4, whose heads may lie side by side if they do in `like`."""
    if like.ndim == 4 or call.is_head_major:
        return make(shape, dtype)
    batch, heads, length, size = shape
    return make((batch, length, heads, size), dtype).swapaxes(1, 2)


def _shaped_like(x: Array, like: Array) -> Array:
    return x if like.ndim == 4 else merge_heads(x)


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


def _pairs(x: Array, count: int, heads: int | None, interleaved: bool) -> tuple[Array, Array]:
    """Views of the first and the second element of each pair."""
    view = split_heads(x, heads)
    if interleaved:
        return view[..., : 2 * count : 2], view[..., 1 : 2 * count : 2]
    return view[..., :count], view[..., count : 2 * count]


@fused
def _rotate(a: Expr, b: Expr, cos: Expr, sin: Expr) -> list[Expr]:
    return [a * cos - b * sin, b * cos + a * sin]


@portable()
def rotary_embedding(
    xp: Any,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None,
    *,
    heads: int | None,
    rotated: int | None,
    interleaved: bool,
) -> Array:
    if positions is not None:
        checked_on_host(xp, "positions", positions, len(cos) - 1)
        cos, sin = (
            table.take(positions.astype(np.int64, copy=False), axis=0) for table in (cos, sin)
        )
    y = xp.empty(x.shape, x.dtype) if rotated is None else x.copy()
    source, target = (_pairs(each, cos.shape[-1], heads, interleaved) for each in (x, y))
    _rotate(*source, cos[:, None], sin[:, None], out=target)
    return y
