"""Attention and rotary embeddings in plainer ops, for export and for gradients.

The heads of an input are an axis, or lie side by side in the last.
"""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_multiple, quotient
from opsreg.catalogue.composing import (
    Tensor,
    added_along,
    at_least,
    is_open,
    positions,
    summed_like,
    widened,
)
from opsreg.core.dtypes import BOOL, INT64, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.spec import Shape, TensorSpec


def by_head(name: str, spec: TensorSpec, heads: int | None, attribute: str) -> Shape:
    """The shape as (batch, heads, length, head size). `attribute` is where `heads` comes from."""
    if spec.rank == 4:
        return spec.shape
    if heads is None:
        raise Mismatch(attribute, f"a number of heads, since {name} has rank 3", heads)
    batch, length, width = spec.shape
    expect_multiple(name, width, heads, "the last axis")
    return batch, heads, length, quotient(width, heads)


def split_heads(x: Tensor, heads: Any) -> Tensor:
    if x.ndim == 4:
        return x
    batch, length, width = x.shape
    return ops.transpose(ops.reshape(x, (batch, length, heads, width // heads)), perm=(0, 2, 1, 3))


def heads_like(y: Tensor, like: Tensor) -> Tensor:
    if like.ndim == 4:
        return y
    shape = (*like.shape[:2], y.shape[1] * y.shape[3])
    return ops.reshape(ops.transpose(y, perm=(0, 2, 1, 3)), shape)


def _for_each_head(x: Any, heads: Any) -> Any:
    own = x.shape[1]
    if not (is_open(own) or is_open(heads)):
        return x if own == heads else ops.gather(x, np.arange(heads) // (heads // own), axis=1)
    return ops.gather(x, ops.divide(positions(x, heads), heads // own), axis=1)


def attend(
    q: Any, k: Any, v: Any, mask: Any, past_key: Any, past_value: Any, lengths: Any, **options: Any
) -> tuple[Any, ...]:
    present = [
        split_heads(new, options["kv_heads"])
        if past is None
        else ops.concat(past.astype(new.dtype), split_heads(new, options["kv_heads"]), axis=2)
        for past, new in ((past_key, k), (past_value, v))
    ]
    wide = compute_dtype(q.dtype, k.dtype, v.dtype)
    queries = split_heads(q, options["q_heads"]).astype(wide)
    _, heads, count, size = queries.shape
    keys, values = (_for_each_head(x.astype(wide), heads) for x in present)
    scale = at_least(size, 1) ** -0.5 if options["scale"] is None else options["scale"]
    cap = options["softcap"]
    stages = {"product": ops.matmul(ops.multiply(queries, scale), keys, transpose_y=True)}
    scores = stages["softcap"] = (
        ops.tanh(stages["product"] / cap) * cap if cap else stages["product"]
    )
    if mask is not None:
        scores = _masked(scores, mask, keys.shape[2], options["pad_mask"])
    past = 0 if past_key is None else past_key.shape[2]
    for is_seen in _limits(scores, count, keys.shape[2], past, lengths, options):
        scores = ops.select(is_seen, scores, -np.inf)
    stages["mask"] = scores
    if mask is None and lengths is None and options["left_window"] is None:
        weights = ops.softmax(scores)
    else:  # a query may see no key
        sees = ops.reduce_max(scores, axes=(-1,), keepdims=True) != -np.inf
        weights = ops.select(sees, ops.softmax(ops.select(sees, scores, 0.0)), 0.0)
    stages["softmax"] = weights
    y = heads_like(weights @ values, q).astype(q.dtype)
    if options["scores"]:
        return y, *present, stages[options["scores"]].astype(q.dtype)
    return (y, *present) if options["present"] else (y,)


def _masked(scores: Any, mask: Any, keys: Any, is_padded: bool) -> Any:
    is_bias = mask.dtype != BOOL
    bias = mask.astype(scores.dtype) if is_bias else None
    if is_padded and mask.ndim:
        hidden = np.array(-np.inf, scores.dtype)
        bias = bias if is_bias else ops.select(mask, np.zeros_like(hidden), hidden)
        bias = ops.pad(bias, [0] * (2 * mask.ndim - 1) + [keys - mask.shape[-1]], hidden)
    return ops.select(mask, scores, -np.inf) if bias is None else scores + bias


def _limits(
    scores: Any, queries: Any, keys: Any, past: Any, lengths: Any, options: Any
) -> list[Any]:
    """For each rule that hides keys, where it lets one be seen."""
    left, right = options["left_window"], 0 if options["causal"] else options["right_window"]
    if left is None and right is None and lengths is None:
        return []
    # Ranges are built by the graph, so that no table of queries by keys is stored.
    key, query = positions(scores, keys), positions(scores, queries)
    limits = []
    if lengths is None:
        position = ops.add(query[:, None], past)
    else:
        ends = ops.reshape(lengths.astype(INT64), (-1, 1, 1, 1))
        position = query[:, None] + ops.subtract(ends, queries)
        limits.append(key < ends)
    if left is not None:
        limits.append(position - key <= left)
    return limits if right is None else [*limits, key - position <= right]


def _angles(cos: Tensor, sin: Tensor, rows: Tensor) -> list[Tensor]:
    """For each token."""
    return [table if rows is None else ops.gather(table, rows) for table in (cos, sin)]


def _pairs(x: Tensor, cos: Tensor, options: Any) -> tuple[Tensor, Tensor]:
    """The first and the second element of each pair, by head."""
    heads = split_heads(x, options["heads"])
    count = options["rotated"] // 2 if options["rotated"] else int(cos.shape[-1])
    if options["interleaved"]:
        return heads[..., : 2 * count : 2], heads[..., 1 : 2 * count : 2]
    return heads[..., :count], heads[..., count : 2 * count]


def rotate(x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, **options: Any) -> Tensor:
    wide, cos, sin = widened(x, *_angles(cos, sin, rows))
    (a, b), cos, sin = _pairs(wide, cos, options), cos[:, None], sin[:, None]
    y = ops.concat(a * cos - b * sin, a * sin + b * cos, axis=-1)
    if options["interleaved"]:
        y = ops.gather(y, np.arange(int(y.shape[-1])).reshape(2, -1).T.ravel(), axis=-1)
    if options["rotated"] is not None:
        y = ops.concat(y, split_heads(wide, options["heads"])[..., options["rotated"] :], axis=-1)
    return heads_like(y, x).astype(x.dtype)


def rotate_back(
    x: Tensor, cos: Tensor, sin: Tensor, rows: Tensor, g: Tensor, **options: Any
) -> list[Tensor]:
    x, g, cosines, sines = widened(x, g, *_angles(cos, sin, rows))
    (a, b), (g_a, g_b) = _pairs(x, cos, options), _pairs(g, cos, options)
    tables = [
        summed_like(ops.reduce_sum(terms, axes=(1,)), cosines, last=2)
        for terms in (g_a * a + g_b * b, g_b * a - g_a * b)
    ]
    if rows is not None:
        tables = [added_along(by_token, rows, cos.shape, 0) for by_token in tables]
    return [ops.rotary_embedding(g, cosines, -sines, **options), *tables]
