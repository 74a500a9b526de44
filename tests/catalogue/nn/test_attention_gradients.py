"""Attention and rotary embeddings against PyTorch's autograd, and the work that they take."""

from functools import partial

import numpy as np
import pytest
from opsreg.kernels.portable import pieces
from opsreg.kernels.portable.nn import attention_blocks

from opsreg import execute
from tests.autograd import assert_keeps_the_memory_bound, assert_matches_autograd, seeds, torch
from tests.draws import Draw


def split(x, heads):
    return x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def spelt_out(options, q, k, v, mask, past_key, past_value, lengths):
    t, get, is_packed = torch(), options.get, q.ndim == 3
    q, k, v = split(q, get("q_heads")), split(k, get("kv_heads")), split(v, get("kv_heads"))
    offset = 0 if past_key is None else past_key.shape[2]
    if past_key is not None:
        k, v = t.cat([past_key, k], 2), t.cat([past_value, v], 2)
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    stages = {"product": q @ keys.mT * (get("scale") or q.shape[3] ** -0.5)}
    cap = get("softcap")
    scores = stages["softcap"] = (
        cap * (stages["product"] / cap).tanh() if cap else stages["product"]
    )
    key, seen = t.arange(k.shape[2]), t.ones(scores.shape, dtype=bool)
    if lengths is not None:
        ends = lengths.reshape(-1, 1, 1, 1)
        seen, offset = seen & (key < ends), ends - q.shape[2]
    if mask is not None:
        if get("pad_mask"):
            seen &= key < mask.shape[-1]
            mask = t.nn.functional.pad(mask, (0, len(key) - mask.shape[-1]))
        seen, scores = (seen & mask, scores) if mask.dtype == t.bool else (seen, scores + mask)
    ahead = key - (t.arange(q.shape[2])[:, None] + offset)
    for sign, reach in ((-1, get("left_window")), (1, 0 if get("causal") else get("right_window"))):
        seen = seen if reach is None else seen & (sign * ahead <= reach)
    stages["mask"] = scores.masked_fill(~seen, -np.inf)
    stages["softmax"] = stages["mask"].masked_fill(~seen.any(-1, True), 0).softmax(-1) * seen
    y = stages["softmax"] @ values
    results = (y.transpose(1, 2).flatten(2) if is_packed else y, k, v, stages.get(get("scores")))
    return results[: 4 if get("scores") else 3 if get("present") else 1]


def random_call(draw, queries, keys, size, value_size):
    kv_heads, group = draw.integers(1, 3, 2)
    heads, past = kv_heads * group, draw.one_of(0, 0, 3)
    shapes = [(2, heads, queries, size), (2, kv_heads, keys, size), (2, kv_heads, keys, value_size)]
    options = {
        "causal": bool(draw.flag()),
        "scale": draw.maybe(0.3),
        "softcap": draw.one_of(0, 1.5),
        "left_window": draw.maybe(draw.integers(0, keys)),
        "right_window": draw.maybe(draw.integers(0, keys)),
        "pad_mask": bool(draw.flag()),
        "present": bool(draw.flag()),
    }
    if draw.flag():
        shapes = [(2, length, count * width) for _, count, length, width in shapes]
        options |= {"q_heads": heads, "kv_heads": kv_heads}
    covered = (
        draw.integers(1, past + keys) if options["pad_mask"] else draw.one_of(1, *[past + keys] * 3)
    )
    leading = draw.one_of((), (queries,), (2, 1, 1), (heads, queries), (2, heads, queries))
    bias = draw.normal(*leading, covered)
    cache = [(2, kv_heads, past, width) if past else None for width in (size, value_size)]
    lengths = None if past else draw.maybe(np.array(draw.integers(0, keys, 2)))
    return [*shapes, draw.one_of(None, bias, bias > -1), *cache, lengths], options


@pytest.mark.parametrize("seed", seeds(25, 80))
def test_every_option_in_blocks_of_any_size(seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(1, 60, 2**19))
    monkeypatch.setattr(attention_blocks, "FEWEST_QUERIES", 2)
    inputs, options = random_call(draw, *draw.integers(1, 6, 4))
    options["scores"] = draw.maybe(draw.one_of("product", "softcap", "mask", "softmax"))
    assert_matches_autograd("attention", partial(spelt_out, options), *inputs, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_it_is_pytorchs_own_attention(causal):
    peer = partial(torch().nn.functional.scaled_dot_product_attention, enable_gqa=True)
    shapes = (2, 4, 70, 8), (2, 2, 70, 8), (2, 2, 70, 8)
    assert_matches_autograd("attention", partial(peer, is_causal=causal), *shapes, causal=causal)
    assert_matches_autograd("attention", peer, *shapes, (4, 70, 70))


def test_the_unused_part_of_a_cache_never_reaches_a_gradient():
    q, k, v, g = Draw(0).normal(4, 2, 1, 3, 2)
    expected = execute("attention_bp", q, k, v, g, key_lengths=[2, 3], softcap=2)
    k[0, :, 2] = v[0, :, 2] = np.nan
    actual = execute("attention_bp", q, k, v, g, key_lengths=[2, 3], softcap=2)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("op", ["attention", "attention_bp"])
@pytest.mark.parametrize("options", [{"causal": True}, {"right_window": 5}])
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_window_takes_linear_work(op, options, is_padded, monkeypatch):
    products = []
    matmul = np.matmul
    monkeypatch.setattr(
        np, "matmul", lambda a, b, **k: products.append(a.size * b.shape[-1]) or matmul(a, b, **k)
    )

    def work(length):
        products.clear()
        arrays = [np.ones((2, 1, length, 2), np.float32)] * (3 if op == "attention" else 4)
        lengths = [length, length // 2] if is_padded else None
        execute(op, *arrays, key_lengths=lengths, left_window=16, kernel="portable", **options)
        return sum(products)

    assert 0 < work(10_000) < 11 * work(1000)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [[(1, 1, 6000, 2)] * 2, [(8, 64, 64, 1), (8, 1, 1000, 1)]])
def test_attention_keeps_the_memory_bound(shapes):
    q, k = (np.ones(shape) for shape in shapes)
    assert_keeps_the_memory_bound("attention", q, k, k, softcap=2)
    assert_keeps_the_memory_bound("attention", q, k, k, np.ones((q.shape[2], 1)), pad_mask=True)


def turned(options, x, cos, sin, positions):
    """Each pair is a complex number, which is multiplied by cos + i sin."""
    t, heads, rotated = torch(), split(x, options["heads"]), options["rotated"] or 8
    turns = t.complex(cos, sin) if positions is None else t.complex(cos, sin)[positions]
    axis = -1 if options["interleaved"] else -2
    pairs = heads[..., :rotated].unflatten(-1, (-1, 2) if axis == -1 else (2, -1))
    z = t.complex(*pairs.unbind(axis)) * turns[:, None]
    y = t.cat([t.stack([z.real, z.imag], axis).flatten(-2), heads[..., rotated:]], -1)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("seed", range(16))
def test_rotary_embedding(seed):
    draw = Draw(seed)
    options = {"heads": 3, "rotated": draw.maybe(4), "interleaved": bool(draw.flag())}
    tokens = (draw.one_of(1, 2), 4)
    positions = draw.maybe(np.array(draw.integers(0, 4, tokens)))
    angles = (*(tokens if positions is None else (6,)), (options["rotated"] or 8) // 2)
    inputs = draw.one_of((2, 3, 4, 8), (2, 4, 24)), angles, angles, positions
    assert_matches_autograd("rotary_embedding", partial(turned, options), *inputs, **options)
