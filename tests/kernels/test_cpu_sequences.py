"""The compiled attention and recurrent kernels, against PyTorch's autograd in float64."""

from functools import partial

import numpy as np
import pytest
from opsreg.kernels.cpu.nn import recurrent as compiled
from opsreg.kernels.portable import pieces
from opsreg.kernels.portable.nn import recurrent

import opsreg
from opsreg.graph import Builder, gradients
from tests.autograd import assert_matches_autograd, seeds, torch
from tests.catalogue.nn import test_attention_gradients as attention
from tests.catalogue.nn import test_recurrent_gradients as layers
from tests.draws import Draw

TUNED = {"dtype": "float32", "kernel": "cpu"}


@pytest.mark.parametrize("seed", seeds(1, 70))
def test_attention_across_strips_and_blocks(seed, plan_for):
    draw = Draw(seed)
    plan_for(32 << seed % 2)
    queries, keys = draw.one_of(1, 3, 8, 33, 75), draw.one_of(1, 13, 96, 205)
    sizes = [draw.one_of(4, 19, 64, 77, 256) for _ in range(2)]
    inputs, options = attention.random_call(draw, queries, keys, *sizes)
    options |= {"softcap": 0, "scale": None}
    peer = partial(attention.spelt_out, options)
    assert_matches_autograd("attention", peer, *inputs, **TUNED, **options)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [2, 40])
def test_attention_with_a_soft_cap_and_strided_operands(queries):
    q, k, v = Draw(0).normal(3, 2, 2, 200, 24)
    arrays = q[:, :, :queries, ::2], k[::-1, :, ::-1, :12], np.asfortranarray(v)
    options = {"softcap": 0.5, "left_window": 2**63 - 1, "right_window": 150}
    exact = opsreg.execute("attention", *(x.astype(float) for x in arrays), **options)
    y = opsreg.execute("attention", *arrays, kernel="cpu", **options)
    np.testing.assert_allclose(y, exact, atol=1e-6)


@pytest.mark.parametrize("queries", [1, 9])
def test_attention_never_reads_the_unused_part_of_a_cache(queries):
    q, k, v = Draw(0).normal(3, 2, 2, 20, 8)
    run = partial(opsreg.execute, key_lengths=[11, 0], kernel="cpu")
    q = q[:, :, :queries]
    expected = [run("attention", q, k, v), *run("attention_bp", q, k, v, q)]
    k[0, :, 11:] = v[0, :, 11:] = k[1] = v[1] = np.nan
    actual = [run("attention", q, k, v), *run("attention_bp", q, k, v, q)]
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert not ours[1].any()


def test_a_window_reads_no_value_far_outside_it():
    """A NaN would spoil any query that it was multiplied for, even by a weight of 0."""
    q, k, v = Draw(0).normal(3, 1, 1, 600, 8)
    v[:, :, 300] = np.nan
    options = {"causal": True, "left_window": 10, "kernel": "cpu"}
    dq, *_ = opsreg.execute("attention_bp", q, k, v, q, **options)
    for result in (opsreg.execute("attention", q, k, v, **options), dq):
        assert 11 <= np.isnan(result).any(axis=3).sum() <= 64


@pytest.mark.parametrize("op", layers.GATES)
@pytest.mark.parametrize("seed", seeds(0, 16))
def test_layers_across_tiles_strips_and_segments(op, seed, plan_for, monkeypatch):
    draw = Draw(seed)
    plan_for(64 >> seed % 2)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(2000, 2**19))
    monkeypatch.setattr(recurrent, "TAPE_BYTES", draw.one_of(0, 2**25))
    sizes = (
        draw.one_of(4, 9),
        draw.one_of(1, 7, 13, 17),
        draw.one_of(3, 520),
        draw.one_of(5, 64, 139),
    )
    inputs, options = layers.random_call(draw, op, *sizes)
    if op == "rnn":
        options["activations"] = [draw.one_of("tanh", "relu")]
    assert_matches_autograd(op, partial(layers.spelt_out, op, options), *inputs, **TUNED, **options)


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_number_of_threads(restore_threads):
    draw = Draw(0)
    q, x, w = draw.normal(3, 4, 100, 32), draw.normal(20, 11, 64), draw.normal(1, 256, 64) / 8
    y, h, c = opsreg.execute("lstm", x, w, w)
    calls = [
        ("attention", q, q, q),
        ("attention_bp", q, q, q, draw.normal(100, 100), q),
        ("lstm", x, w, w),
        ("lstm_bp", x, w, w, y, h, c),
    ]

    def results(threads):
        opsreg.set_num_threads(threads)
        return [part for call in calls for part in opsreg.execute(*call, kernel="cpu")]

    for one, three in zip(results(1), results(3), strict=True):
        np.testing.assert_array_equal(one, three)


def test_a_session_packs_a_layers_weights_once(monkeypatch):
    x, w, r = Draw(0).normal(1, 1, 32), *Draw(1).normal(2, 1, 128, 32) / 4
    g = Builder()
    y, _, _ = g.op("lstm", g.input("x", x.shape), w, r)
    session = opsreg.Session(g.build(y=y))
    session.run({"x": x})
    launched, launch = [], compiled.launch
    monkeypatch.setattr(compiled, "launch", lambda *a, **k: launched.append(launch(*a, **k)))
    exact = opsreg.execute("lstm", *(each.astype(float) for each in (x, w, r)))[0]
    np.testing.assert_allclose(session.run({"x": x})["y"], exact, atol=1e-6)
    assert len(launched) == 2  # the product with x, and the loop


def count_forward_passes(monkeypatch):
    passes = []
    for kind, name in ((recurrent.Scan, "_steps"), (compiled._CompiledScan, "record")):
        run = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, run=run: passes.append(run(*a)))
    return passes


@pytest.mark.parametrize("op", layers.GATES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", seeds(2, 8))
def test_pytorchs_backward_pass_reads_the_tape_any_number_of_times(op, dtype, seed, monkeypatch):
    t, draw, passes = torch(), Draw(seed), count_forward_passes(monkeypatch)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(60, 2**19))
    monkeypatch.setattr(recurrent, "TAPE_BYTES", draw.one_of(0, 2**25))
    inputs, options = layers.random_call(draw, op, 6, 5, 3, 7)
    arrays = [draw.normal(*x) if isinstance(x, tuple) else x for x in inputs]
    given = [x if x is None else t.tensor(x) for x in arrays]
    floats = [at for at, x in enumerate(given) if x is not None and x.is_floating_point()]
    for at in floats:
        given[at] = given[at].to(getattr(t, dtype)).requires_grad_(at > 0 or seed % 2 == 0)
    trained = [given[at] for at in floats if given[at].requires_grad]

    def gradients_of(outputs):
        return t.autograd.grad(sum(y.sin().sum() for y in outputs), trained, retain_graph=True)

    expected = gradients_of(layers.spelt_out(op, options, *given))
    outputs = opsreg.torch.function(op)(*given, **options)
    passes.clear()
    for _ in range(2):
        t.testing.assert_close(gradients_of(outputs), expected)
    assert not passes


@pytest.mark.parametrize("fits", [True, False])
def test_a_gradient_graph_runs_a_layer_once_if_its_tape_fits(fits, monkeypatch):
    passes = count_forward_passes(monkeypatch)
    monkeypatch.setattr("opsreg.catalogue.nn.recurrent.LARGEST_TAPE", 2**26 * fits)
    x, w = Draw(0).normal(5 + fits, 3, 4), Draw(1).normal(1, 16, 4)
    g = Builder()
    weights = g.input("w", w.shape)
    y, _, _ = g.op("lstm", g.input("x", (None, None, 4)), weights, weights)
    graph = gradients(g.build(loss=(y * y).sum()), "loss", ["w"])
    actual = opsreg.Session(graph).run({"x": x, "w": w})["w.grad"]
    assert len(passes) == 2 - fits
    y, h, c = opsreg.execute("lstm", x, w, w)
    _, dweights, drecurrence = opsreg.execute("lstm_bp", x, w, w, 2 * y, 0 * h, 0 * c)
    np.testing.assert_allclose(actual, dweights + drecurrence, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("op", layers.GATES)
@pytest.mark.parametrize("seed", seeds(4, 12))
def test_either_kernel_reads_the_others_tape(op, seed):
    draw = Draw(seed)
    inputs, options = layers.random_call(draw, op, 6, 5, 3, 7)
    options |= {"linear_before_reset": seed < 2} if op == "gru" else {}
    inputs = [draw.normal(*x) if isinstance(x, tuple) else x for x in inputs]
    writer, reader = ("cpu", "portable")[:: 1 if seed % 2 else -1]
    *outputs, tape = opsreg.execute(f"_{op}", *inputs, kernel=writer, **options)
    actual = opsreg.execute(f"_{op}_bp", *inputs, tape, *outputs, kernel=reader, **options)
    expected = opsreg.execute(f"{op}_bp", *inputs, *outputs, kernel=reader, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("lengths", [[9, 1], [1, 1, 1]], ids=["too long", "too many"])
def test_an_error_in_a_taped_layer_names_the_layer(lengths):
    g, feeds = Builder(), {"x": np.ones((3, 2, 1), "f4"), "w": np.ones((1, 4, 1), "f4")}
    x, w = (g.input(name, array.shape) for name, array in feeds.items())
    y, _, _ = g.op("lstm", x, w, w, None, g.input("lengths", (None,), "int64"))
    session = opsreg.Session(gradients(g.build(loss=y.sum()), "loss", ["w"]))
    with pytest.raises(opsreg.OpError, match="': lstm: lengths: expected") as caught:
        session.run(feeds | {"lengths": np.array(lengths)})
    assert (caught.value.op, caught.value.argument) == ("lstm", "lengths")
