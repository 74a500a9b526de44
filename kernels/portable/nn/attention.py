"""Attention, a block of queries at a time, so that its memory does not grow as length squared."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype

from ..support import portable, widened
from ..transfers import checked_on_host

SCORES_AT_ONCE = {"numpy": 2**19, "cupy": 2**26}
"""Few enough to stay in a CPU's cache, and enough to fill a GPU."""
FEWEST_QUERIES = 64
"""A smaller block would make the products slow."""


def split_heads(x: Array, heads: int | None) -> Array:
    """A view of shape (batch, heads, length, head size)."""
    if x.ndim == 4 or heads is None:
        return x
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def _grouped_product(xp: Any, x: Array, y: Array) -> Array:
    """x @ y, where adjacent heads of x share a head of y."""
    batch, heads, rows, inner = x.shape
    stacked = x.reshape(batch, y.shape[1], heads // y.shape[1] * rows, inner)
    return xp.matmul(stacked, y).reshape(batch, heads, rows, y.shape[3])


def _after_past(xp: Any, past: Array | None, new: Array) -> Array:
    return (
        new if past is None else xp.concatenate([past.astype(new.dtype, copy=False), new], axis=2)
    )


def _full_mask(xp: Any, mask: Array, queries: int, keys: int, pad: bool) -> Array:
    """The mask with a row for each query, and padded to hide the keys that it does not reach."""
    if pad and mask.ndim and mask.shape[-1] < keys:
        hidden = False if mask.dtype.kind == "b" else -np.inf
        padding = xp.full((*mask.shape[:-1], keys - mask.shape[-1]), hidden, mask.dtype)
        mask = xp.concatenate([mask, padding], axis=-1)
    return xp.broadcast_to(mask, (*mask.shape[:-2], queries, keys))


def _hide(xp: Any, scores: Array, hidden: Array) -> None:
    xp.copyto(scores, scores.dtype.type(-np.inf), where=hidden)


def _apply_mask(xp: Any, scores: Array, mask: Array) -> None:
    if mask.dtype.kind == "b":
        _hide(xp, scores, ~mask)
    else:
        scores += mask


def _apply_window(xp: Any, scores: Array, own: Array, left: int | None, right: int | None) -> None:
    """Hide the keys that are too far from each query's own."""
    for reach, sign in ((left, -1), (right, 1)):
        if reach is not None:
            _hide(xp, scores, sign * (xp.arange(scores.shape[-1]) - own) > reach)


def _exponentiate(xp: Any, scores: Array) -> Array:
    """Softmax's numerators, in place. Gives the denominators: 1 for a row with every key hidden."""
    if scores.shape[-1]:
        largest = scores.max(axis=-1, keepdims=True)
        scores -= xp.where(largest == -np.inf, 0, largest)
    xp.exp(scores, out=scores)
    return xp.maximum(scores.sum(axis=-1, keepdims=True), 1)


def _attend(
    xp: Any,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    padding: Array | None,
    own: Array,
    window: tuple[int | None, int | None],
    softcap: float,
    wanted: str | None,
) -> tuple[Array, Array | None]:
    """The result for a block of scaled queries, and their scores if any are wanted."""
    scores = _grouped_product(xp, q, k.swapaxes(2, 3))
    kept = scores.copy() if wanted == "product" else None
    if softcap:
        scores = softcap * xp.tanh(scores / softcap)
    kept = scores.copy() if wanted == "softcap" else kept
    if mask is not None:
        _apply_mask(xp, scores, mask)
    if padding is not None:
        _hide(xp, scores, padding[..., : scores.shape[-1]])
    _apply_window(xp, scores, own, *window)
    kept = scores.copy() if wanted == "mask" else kept
    total = _exponentiate(xp, scores)
    y = _grouped_product(xp, scores, v)
    y /= total
    return y, scores / total if wanted == "softmax" else kept


def _joined(xp: Any, blocks: tuple[Array, ...]) -> Array:
    return blocks[0] if len(blocks) == 1 else xp.concatenate(blocks, axis=2)


@portable()
def attention(
    xp: Any,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    key_lengths: Array | None,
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
) -> tuple[Array, ...]:
    packed, dtype = q.ndim == 3, compute_dtype(q.dtype, k.dtype, v.dtype)
    if mask is not None:  # a bias in a wider dtype would round the products away
        dtype = np.promote_types(dtype, compute_dtype(mask.dtype))
    all_keys = _after_past(xp, past_key, split_heads(k, kv_heads))
    all_values = _after_past(xp, past_value, split_heads(v, kv_heads))
    q, k, v = (x.astype(dtype, copy=False) for x in (split_heads(q, q_heads), all_keys, all_values))
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    q = q * (max(size, 1) ** -0.5 if scale is None else scale)
    offset = 0 if past_key is None else past_key.shape[2]
    own, padding = xp.arange(offset, offset + queries)[:, None], None
    if key_lengths is not None:
        offset = checked_on_host(xp, "key_lengths", key_lengths, keys).max(initial=0) - queries
        ends = key_lengths.astype(np.int64).reshape(batch, 1, 1, 1)
        own, padding = own + ends - queries, xp.arange(keys) >= ends
        v = xp.where(padding.swapaxes(2, 3), 0, v)  # the unused part of a cache may hold anything
    if mask is not None:
        mask = mask if mask.dtype.kind == "b" else mask.astype(dtype, copy=False)
        mask = _full_mask(xp, mask, queries, keys, pad_mask)
    window = left_window, 0 if causal else right_window
    step = max(FEWEST_QUERIES, SCORES_AT_ONCE[xp.__name__] // max(1, batch * heads * keys))
    blocks = []
    for start in range(0, max(queries, 1), step):
        rows = np.s_[..., start : start + step, :]
        # No query of the block sees past the last one's own key, so later keys need no work.
        end = max(0, offset + start + step) if causal and not scores else keys
        seen = k[:, :, :end], v[:, :, :end]
        masks = None if mask is None else mask[rows][..., :end], padding
        blocks.append(_attend(xp, q[rows], *seen, *masks, own[rows], window, softcap, scores))
    results, kept = zip(*blocks, strict=True)
    y = merge_heads(_joined(xp, results)) if packed else _joined(xp, results)
    if scores:
        return y, all_keys, all_values, _joined(xp, kept)
    return (y, all_keys, all_values) if present else (y,)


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
        cos, sin = (table.take(positions.astype(np.int64), axis=0) for table in (cos, sin))
    cos, sin = widened(cos)[:, None], widened(sin)[:, None]
    y = x.astype(compute_dtype(x.dtype, cos.dtype, sin.dtype), order="C")
    view, pairs = split_heads(y, heads), cos.shape[-1]
    if interleaved:
        a, b = view[..., : 2 * pairs : 2], view[..., 1 : 2 * pairs : 2]
    else:
        a, b = view[..., :pairs], view[..., pairs : 2 * pairs]
    a[...], b[...] = cos * a - sin * b, sin * a + cos * b
    return y
