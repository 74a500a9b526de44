"""Attention and recurrent layers as language models use them."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.opdef import Sample


def _attend(
    heads: tuple[int, int],
    queries: int,
    keys: int,
    size: int,
    mask: Any = None,
    *,
    past: int = 0,
    lengths: Any = None,
    **attributes: Any,
) -> Sample:
    batch = 2 if queries * keys < 20000 else 1
    q, k = (batch, heads[0], queries, size), (batch, heads[1], keys, size)
    cache = (batch, heads[1], past, size) if past else None
    return Sample(q, k, k, mask, cache, cache, lengths, **attributes)


def _attentions() -> Iterator[Sample]:
    shapes = ((16, 64), (64, 32), (65, 80), (128, 64), (130, 128), (300, 16))
    for (length, size), causal in itertools.product(shapes, (False, True)):
        yield _attend((2, 2), length, length, size, causal=causal)
    for heads, causal in itertools.product(((8, 2), (4, 1)), (False, True)):
        yield _attend(heads, 70, 70, 32, causal=causal)
        yield _attend(heads, 1, 1, 64, past=300, causal=causal, present=True)  # decoding
        yield _attend(heads, 37, 37, 16, past=100, causal=causal)
    yield _attend((2, 2), 100, 77, 40)  # cross-attention to a prompt
    yield _attend((2, 2), 33, 150, 16, causal=True)
    yield _attend((4, 2), 1, 2100, 64)
    yield _attend((1, 1), 5, 20, 256, scale=0.03)
    keys = np.arange(140)
    for seen in (keys < [[140], [50]], keys >= [[0], [135]]):  # padded on the right, and the left
        mask = seen.reshape(2, 1, 1, 140)
        yield _attend((2, 2), 70, 140, 16, mask)
        yield _attend((2, 1), 140, 140, 16, mask, causal=True)
        yield _attend((2, 2), 70, 140, 16, np.where(mask, 0, -np.inf))
    yield _attend((3, 3), 70, 140, 16, (3, 70, 140))  # a bias for each head
    yield _attend((3, 3), 70, 140, 16, np.random.default_rng(0).random((2, 3, 70, 140)) < 0.5)
    yield _attend((2, 1), 3, 300, 32, lengths=np.array([300, 70]), causal=True)
    yield _attend((2, 1), 200, 200, 16, causal=True, left_window=70)  # Mistral
    yield _attend((2, 2), 200, 200, 16, left_window=33, right_window=33)
    yield _attend((2, 1), 130, 130, 32, causal=True, softcap=5.0)  # Gemma
    packed = (2, 70, 128), (2, 70, 64), (2, 70, 64)
    yield Sample(*packed, *[None] * 4, q_heads=4, kv_heads=2, causal=True)
    yield _attend((1, 1), 1030, 1030, 8, causal=True)
    yield _attend((2, 2), 2, 8200, 64)


def _rotations() -> Iterator[Sample]:
    positions = np.random.default_rng(0).integers(0, 4100, (2, 70))
    for interleaved, rotated in itertools.product((False, True), (64, 32)):
        tables = [(4100, rotated // 2)] * 2
        yield Sample((2, 4, 70, 64), *tables, positions, interleaved=interleaved, rotated=rotated)


def _layers(gates: int, absent: int) -> Iterator[Sample]:
    """With weights as small as training leaves them, so that rounding errors die away."""
    rng = np.random.default_rng(0)
    sizes = ((20, 1, 40, 64, 1), (9, 5, 33, 17, 2), (7, 17, 64, 128, 1), (130, 2, 8, 16, 2))
    for steps, batch, features, hidden, ways in sizes:
        w, r = (rng.uniform(-1, 1, (ways, gates * hidden, n)) / n**0.5 for n in (features, hidden))
        bias = rng.uniform(-0.5, 0.5, (ways, 2 * gates * hidden))
        lengths = rng.integers(1, steps + 1, batch, np.int32) if ways == 2 else None
        inputs = (steps, batch, features), w, r, bias, lengths, (ways, batch, hidden)
        direction = "bidirectional" if ways == 2 else "forward"
        yield Sample(*inputs, *[None] * absent, direction=direction)
        if gates == 3:
            yield Sample(*inputs, direction=direction, linear_before_reset=True)


CALLS: dict[str, Callable[[], Iterator[Sample]]] = {
    "attention": _attentions,
    "rotary_embedding": _rotations,
    "rnn": partial(_layers, 1, 0),
    "gru": partial(_layers, 3, 0),
    "lstm": partial(_layers, 4, 2),
    "causal_conv": lambda: iter([Sample((2, 70, 300), (70, 1, 4), (70,), None, activation="silu")]),
}
