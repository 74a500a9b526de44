from functools import partial

import numpy as np
import pytest
from opsreg.kernels.portable import pieces

import opsreg
from opsreg.graph import Builder, gradients
from tests.autograd import assert_keeps_the_memory_bound, assert_matches_autograd, seeds, torch
from tests.draws import Draw


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(("starts", "circular"), [(None, False), ([2, 0], False), ([3, 9], True)])
def test_update_cache(axis, starts, circular):
    def peer(cache, update, _):
        slots = [(start + torch().arange(2)) % 4 for start in starts or [0, 0]]
        rows = zip(cache, slots, update, strict=True)
        return torch().stack([c.index_copy(min(axis, 0), at, u) for c, at, u in rows])

    inputs = (2, 4, 4), (2, 2, 4) if axis == 1 else (2, 4, 2), starts and np.array(starts)
    assert_matches_autograd("update_cache", peer, *inputs, axis=axis, circular=circular)


@pytest.mark.parametrize("seed", range(8))
def test_causal_conv(seed):
    draw, functional = Draw(seed), torch().nn.functional
    (length, taps, dilation), activation = draw.integers(1, 4, 3), draw.one_of("none", "silu")
    history = (taps - 1) * dilation

    def peer(x, weights, bias, past):
        samples = functional.pad(x, (history, 0)) if past is None else torch().cat([past, x], 2)
        y = functional.conv1d(samples, weights, bias, dilation=dilation, groups=3)
        return functional.silu(y) if activation == "silu" else y, samples[..., length:]

    inputs = (2, 3, length), (3, 1, taps), draw.maybe((3,)), draw.maybe((2, 3, history))
    assert_matches_autograd("causal_conv", peer, *inputs, dilation=dilation, activation=activation)


def token_by_token(options, q, k, v, state, decay, beta):
    t, heads = torch(), options["v_heads"] or options["k_heads"]
    readers = max(heads, options["q_heads"])

    def by_head(x, count, wanted):
        return x.unflatten(2, (count, -1)).repeat_interleave(wanted // count, 2)

    q, k = by_head(q, options["q_heads"], readers), by_head(k, options["k_heads"], heads)
    v, ys, states = by_head(v, heads, heads), [], []
    state = t.zeros(2, heads, k.shape[3], v.shape[3], dtype=v.dtype) if state is None else state
    for i in range(q.shape[1]):
        if decay is not None:
            state = state * by_head(decay, heads, heads)[:, i, :, :, None].exp()
        u = v[:, i]
        if beta is not None:
            u = beta[:, i, :, None] * (u - t.einsum("bhkv,bhk->bhv", state, k[:, i]))
        state = state + t.einsum("bhk,bhv->bhkv", k[:, i], u)
        read = state.repeat_interleave(readers // heads, 1)
        ys.append(t.einsum("bhkv,bhk->bhv", read, q[:, i]).flatten(1))
        states.append(state)
    y = t.stack(ys, 1) * (options["scale"] or k.shape[3] ** -0.5)
    return (y, state, t.stack(states, 1))[: 2 + options["trajectory"]]


@pytest.mark.parametrize("scratch", [1, 2**19], ids=["in pieces", "whole"])
@pytest.mark.parametrize("seed", seeds(3, 16))
def test_linear_attention(seed, scratch, monkeypatch):
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", scratch)
    draw = Draw(seed)
    q_heads, v_heads = draw.one_of((2, None), (4, None), (2, 6))
    heads, length = v_heads or 2, draw.integers(1, 7)
    options = {"q_heads": q_heads, "k_heads": 2, "v_heads": v_heads, "scale": draw.maybe(0.3)}
    options["trajectory"] = bool(draw.flag())
    inputs = [(2, length, width) for width in (q_heads * 3, 6, heads * 2)]
    inputs.append(draw.maybe((2, heads, 3, 2)))
    inputs += [draw.one_of(None, (2, length, heads), (2, length, n)) for n in (heads * 3, 1)]
    peer = partial(token_by_token, options)
    kernel = "cpu" if seed % 4 == 3 else "portable"
    assert_matches_autograd("linear_attention", peer, *inputs, kernel=kernel, **options)


@pytest.mark.slow
def test_a_recorded_session_gives_linear_attention_each_runs_own_gradient():
    g, draw, heads = Builder(), Draw(0), {"q_heads": 2, "k_heads": 2}
    x = g.input("x", (2, 20, 32))
    y, _ = g.op("linear_attention", x, x, x, **heads)
    session = opsreg.Session(gradients(g.build(loss=y.sum()), "loss", ["x"]))
    for _ in range(7):
        x = draw.normal(2, 20, 32)
        tensor = torch().tensor(x.astype(float), requires_grad=True)
        options = heads | {"v_heads": None, "scale": None, "trajectory": False}
        token_by_token(options, tensor, tensor, tensor, None, None, None)[0].sum().backward()
        np.testing.assert_allclose(session.run({"x": x})["x.grad"], tensor.grad, atol=1e-4)


@pytest.mark.slow
def test_linear_attention_does_not_keep_every_state():
    x = np.zeros((1, 400, 256))
    assert_keeps_the_memory_bound("linear_attention", x, x, x, q_heads=1, k_heads=1)
