"""Attention, a block of queries at a time, against only the keys that the block can see.

So memory does not grow as the length squared, and with a window neither does time. Weights and
their gradients have an axis for the parts of `split` before the queries, so each takes one product.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.dtypes import Array, DType, compute_dtype

from ..linalg.products import factor_dtype, part_count, product
from ..pieces import fitting, part_in, pieces
from ..support import checked_on_host, sum_to_shape
from .attention_weights import add_halves, before_end, gradient_unit, lift, weigh, weigh_back

FEWEST_QUERIES = 64
"""A smaller block would make the products slow."""
MOST_SCORES = 2**19
"""Even so a block is no larger than this, or than the keys."""
FULL_GPU, GPU_TILE = 2**23, 128
"""So many scores keep a GPU busy, and its products take so many queries at once."""


def split_heads(x: Array, heads: int | None) -> Array:
    """A view of shape (batch, heads, length, head size)."""
    if x.ndim == 4 or heads is None:
        return x
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def scores_dtype(q: Any, k: Any, v: Any, mask: Any) -> DType:
    dtype = compute_dtype(q.dtype, k.dtype, v.dtype)
    # A bias in a wider dtype would round the products away.
    return dtype if mask is None else np.promote_types(dtype, compute_dtype(mask.dtype))


def _appended_to_cache(xp: Any, past: Array | None, new: Array) -> Array:
    if past is None:
        return new
    return xp.concatenate([past.astype(new.dtype, copy=False), new], axis=2)


def _stacked(x: Array, heads: int) -> Array:
    """With the rows of adjacent heads in one matrix, so that only `heads` are left."""
    return x.reshape(len(x), heads, math.prod(x.shape[1:-1]) // heads, x.shape[-1])


def _each(parts: Array) -> list[Array]:
    return [parts[:, :, at] for at in range(parts.shape[2])]


class Block(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice
    queries: slice
    keys: slice

    @property
    def of_queries(self) -> tuple[slice, ...]:
        return self.batch, self.heads, self.queries

    @property
    def of_keys(self) -> tuple[slice, ...]:
        return self.batch, self.kv_heads, self.keys

    def of_mask(self, mask: Array) -> Array:
        return part_in(mask, (*self.of_queries, self.keys))


class Attention:
    """One call, with each operand of rank 4. A tuned kernel overrides `forward` and `backward`."""

    def __init__(
        self,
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
    ) -> None:
        self.xp, self.dtype = xp, scores_dtype(q, k, v, mask)
        self.present = tuple(
            _appended_to_cache(xp, past, split_heads(new, kv_heads))
            for past, new in ((past_key, k), (past_value, v))
        )
        narrow = factor_dtype(xp, q.dtype, k.dtype, v.dtype)
        self.factor = narrow if compute_dtype(narrow) == self.dtype else self.dtype
        # To cuBLAS, heads that lie side by side are one stack only within a sequence.
        self.is_head_major = xp is not np and len(q) > 1
        pairs = zip((split_heads(q, q_heads), *self.present), (q, k, v), strict=True)
        self.q, self.k, self.v = (self._as_factor(x, given) for x, given in pairs)
        (batch, _, queries, size), keys = self.q.shape, self.k.shape[2]
        self.scale = max(size, 1) ** -0.5 if scale is None else scale
        self.softcap, self.stage = softcap, scores
        self.mask: Array = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        is_bias = mask is not None and mask.dtype.kind != "b"
        self._options = {"stage": scores, "is_bias": is_bias, "factor": self.factor}
        self.covered = keys
        if pad_mask and mask is not None and mask.ndim:
            self.covered = min(keys, mask.shape[-1])
        self.unlimited = queries + keys
        self.left, self.right = (
            self.unlimited if reach is None else min(reach, self.unlimited)
            for reach in (left_window, 0 if causal else right_window)
        )
        # For each sequence: where its keys end, and at which key its first query stands.
        self.lengths = key_lengths
        self.past = 0 if past_key is None else past_key.shape[2]
        if key_lengths is None:
            self.ends = np.full(batch, keys, np.int64)
            self.offsets = np.full(batch, self.past, np.int64)
        else:
            self.ends = checked_on_host(xp, "key_lengths", key_lengths, keys)
            self.offsets = self.ends - queries

    def _as_factor(self, x: Array, given: Array) -> Array:
        x = x.astype(self.factor, copy=False)
        return x.copy() if self.is_head_major and given.ndim == 3 else x

    def forward(self, y: Array, scores: Array | None) -> None:
        """Fill y, and the scores if any are wanted."""
        for block in self._blocks():
            products = self._scores(self.q[block.of_queries], self.k[block.of_keys])
            weights = self._parts(products)
            staged = [] if scores is None else [scores[block.of_queries]]
            weigh(products, *self._rules(block), out=[*_each(weights), *staged], **self._options)
            v = self._without_padding(block, self.v)
            self._mixed(weights, v, y[block.of_queries], 1 / lift(self.factor))
            del products, weights  # before the next block's are made

    def backward(
        self, g: Array, g_scores: Array | None, dq: Array, dk: Array, dv: Array, dmask: Array | None
    ) -> None:
        """Add to gradients that start as zeros. Each block's scores are computed again."""
        unit = None
        if self.factor == np.float16 and g_scores is None and g.size:
            gradient_unit(g, out=[unit := self.xp.empty((1, 1, 1, 1), self.dtype)])
        for block in self._blocks():
            q, g_y = self.q[block.of_queries], g[block.of_queries]
            shows_padding = self.stage in ("product", "softcap") and g_scores is not None
            k = self.k[block.of_keys] if shows_padding else self._without_padding(block, self.k)
            products = self._scores(q, k)
            weights, d = self._parts(products), self._parts(products)
            dbias = [] if dmask is None else [self.xp.empty_like(products)]
            weigh_back(
                products,
                self._scores(g_y, self._without_padding(block, self.v)),
                None if g_scores is None else g_scores[block.of_queries],
                unit,
                *self._rules(block),
                out=[*_each(weights), *_each(d), *dbias],
                **self._options,
            )
            self._add_over_queries(weights, g_y, dv[block.of_keys], 1 / lift(self.factor))
            self._add_over_queries(d, q, dk[block.of_keys], self.scale)
            self._mixed(d, k, dq[block.of_queries], self.scale, unit)
            if dmask is not None:
                part = block.of_mask(dmask)
                part += sum_to_shape(dbias[0][..., : self.covered - block.keys.start], part.shape)
            del products, weights, d, dbias
        if unit is not None:
            dk *= unit

    def _blocks(self) -> Iterator[Block]:
        (batch, heads, queries, _), (_, kv_heads, keys, _) = self.q.shape, self.k.shape
        if not heads:
            return
        group, widest = heads // kv_heads, keys
        room = min(fitting(self.xp, 1), max(FULL_GPU, (self.q.size + self.k.size) // 2))
        rows = room // max(1, group * keys)
        is_windowed = self.left < self.unlimited and not self.stage
        if is_windowed or (self.right < self.unlimited and not self.stage):
            # The shorter a block, the fewer of its scores are hidden ones.
            rows = max(FEWEST_QUERIES, math.isqrt(room) // 8)
            if self.xp is not np:  # but a GPU must be kept busy, by all heads at once if they fit
                span = min(keys, rows + self.left + self.right)
                rows = GPU_TILE * max(1, room // max(1, batch * heads * span * GPU_TILE))
            widest = min(keys, rows + self.left + self.right)
        each = max(1, group * widest)
        most = max(MOST_SCORES, room, self.k.size) // each
        rows = max(1, min(max(rows, FEWEST_QUERIES), queries, most))
        together = max(1, room // (rows * each))
        # Sequences of different lengths have their windows in different places.
        is_apart = is_windowed and self.lengths is not None
        for sequences in pieces(batch, 1 if is_apart else together // kv_heads):
            runs = self._runs(sequences, rows, 0 if self.xp is np else rows * widest)
            for shared, run in itertools.product(pieces(kv_heads, together), runs):
                own = slice(shared.start * group, shared.stop * group)
                yield Block(sequences, own, shared, run, self._keys_seen(sequences, run))

    def _runs(self, batch: slice, rows: int, room: int) -> list[slice]:
        """Runs of queries. Those that see few keys are joined, up to `room` scores for a head."""
        runs: list[slice] = []
        for run in pieces(self.q.shape[2], rows):
            if runs and room:
                joined = slice(runs[-1].start, run.stop)
                keys = self._keys_seen(batch, joined)
                if (joined.stop - joined.start) * (keys.stop - keys.start) <= room:
                    runs[-1] = joined
                    continue
            runs.append(run)
        return runs

    def _keys_seen(self, batch: slice, queries: slice) -> slice:
        if self.stage:
            return slice(0, self.k.shape[2])
        offsets = self.offsets[batch]
        last = min(offsets.max() + queries.stop + self.right, self.ends[batch].max(), self.covered)
        stop = max(0, int(last))
        return slice(min(max(0, int(offsets.min()) + queries.start - self.left), stop), stop)

    def _scores(self, x: Array, y: Array) -> Array:
        """x @ y', not rounded, where adjacent heads of x share a head of y."""
        scores = self.xp.empty((*x.shape[:3], y.shape[2]), self.dtype)
        product(self.xp, _stacked(x, y.shape[1]), y.swapaxes(2, 3), _stacked(scores, y.shape[1]))
        return scores

    def _parts(self, like: Array) -> Array:
        return self.xp.empty(
            (*like.shape[:2], part_count(self.factor), *like.shape[2:]), self.factor
        )

    def _mixed(self, parts: Array, x: Array, out: Array, alpha: float, unit: Array = None) -> None:
        heads, is_whole = x.shape[1], parts.shape[2] == 1
        is_direct = is_whole and (heads == out.shape[1] or out.flags.c_contiguous)
        sums = out if is_direct else self.xp.empty((*parts.shape[:-1], x.shape[3]), self.dtype)
        product(self.xp, _stacked(parts, heads), x, _stacked(sums, heads), alpha=alpha)
        if not is_whole:
            add_halves(*_each(sums), unit, out=[out])
        elif not is_direct:
            out[...] = sums[:, :, 0]

    def _add_over_queries(self, parts: Array, y: Array, out: Array, alpha: float) -> None:
        y = self.xp.broadcast_to(y[:, :, None], (*parts.shape[:-1], y.shape[3]))
        x, y = _stacked(parts, out.shape[1]), _stacked(y, out.shape[1])
        product(self.xp, x.swapaxes(2, 3), y, out, alpha=alpha, add=True)

    @cached_property
    def _positions(self) -> Array:
        return self.xp.arange(self.unlimited, dtype="i4" if self.unlimited < 2**31 else "i8")

    def _rules(self, block: Block) -> tuple[Any, ...]:
        """What `attention_weights` needs to know of a block."""
        mask = None if self.mask is None else block.of_mask(self.mask)
        covered = self.covered if self.covered < block.keys.stop else None
        if covered is not None:  # only where the scores are returned
            mask = self.xp.zeros((*self.mask.shape[:3], block.keys.stop), self.mask.dtype)
            mask[..., :covered] = self.mask
            mask = block.of_mask(mask)
        # A window that hides nothing in the block, as from a decoder's one query, is left out.
        offsets, (queries, keys) = self.offsets[block.batch], block[-2:]
        left = self.left if offsets.max() + queries.stop - 1 - self.left > keys.start else None
        right = self.right if offsets.min() + queries.start + self.right < keys.stop - 1 else None
        ends = None if self.lengths is None else self._ends(block)
        limits = None
        if any(each is not None for each in (left, right, covered, ends)):
            places = self._positions[block.keys], self._positions[block.queries, None]
            offset = self.past if ends is None else -self.q.shape[2]
            limits = *places, offset, left, right, covered, ends
        return float(self.scale), float(self.softcap) or None, mask, limits

    def _ends(self, block: Block) -> Array:
        lengths: Array = self.lengths
        return lengths[block.batch, None, None, None]

    def _without_padding(self, block: Block, x: Array) -> Array:
        """The block's keys or values. The unused part of a cache may hold anything, even NaN."""
        part = x[block.of_keys]
        if self.lengths is None or self.ends[block.batch].min() >= block.keys.stop:
            return part
        cleared = self.xp.empty(part.shape, part.dtype)
        before_end(part, self._positions[block.keys, None], self._ends(block), out=[cleared])
        return cleared
