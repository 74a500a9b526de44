"""Convolutions, attention and recurrent layers on the GPU, against PyTorch or plain loops."""

from functools import partial

import numpy as np
import pytest

from opsreg import execute
from opsreg.core.dtypes import as_dtype
from tests.autograd import torch
from tests.catalogue.nn import test_attention_gradients as attention
from tests.catalogue.nn import test_recurrent_gradients as recurrent
from tests.draws import Draw

from .emulation import STATE  # noqa: F401  (the conditions for skipping read it)
from .support import activity, as_tuple, assert_close, normal, upload
from .test_products import codes, factors_of

pytestmark = pytest.mark.usefixtures("many_kernels")


def assert_matches(op, peer, inputs, dtype, slack=4, **options):
    """The op and its gradient, against a function of PyTorch's tensors in float64."""
    t = torch()
    inputs = [
        normal(x, "float64", at) / 2 if isinstance(x, tuple) else x for at, x in enumerate(inputs)
    ]
    is_float = [x is not None and x.dtype.kind == "f" for x in inputs]
    inputs = [
        normal((), dtype).dtype.type(x) if f else x for x, f in zip(inputs, is_float, strict=True)
    ]
    tensors = [
        x if x is None else t.tensor(np.asarray(x, float if f else None), requires_grad=f)
        for x, f in zip(inputs, is_float, strict=True)
    ]
    ys, arrays = as_tuple(peer(*tensors)), list(map(upload, inputs))
    narrow = inputs[0].dtype
    assert_close(
        execute(op, *arrays, **options), tuple(y.detach().numpy().astype(narrow) for y in ys), slack
    )
    gs = [normal(tuple(y.shape), dtype, 9) for y in ys]
    leaves = [x for x, f in zip(tensors, is_float, strict=True) if f]
    upstream = [t.tensor(g.astype(float)) for g in gs]
    expected = t.autograd.grad(ys, leaves, upstream, materialize_grads=True)
    padding = [None] * (4 - len(gs)) * (op == "attention")
    actual = as_tuple(execute(f"{op}_bp", *arrays, *map(upload, gs), *padding, **options))
    if op == "attention" and inputs[3] is not None and not is_float[3]:
        actual = actual[:3] + actual[4:]  # a mask of booleans gets zeros
    assert_close(actual, tuple(d.numpy().astype(narrow) for d in expected), slack)


CONVOLUTIONS = {
    "3x3": ((3, 5, 7, 6), (2, 5, 3, 3), {"padding": 1}),
    "many filters": ((2, 5, 4, 3), (9, 5, 2, 3), {"padding": 1, "stride": 2}),
    "groups": ((4, 20, 9), (20, 5, 3), {"groups": 4, "stride": 2, "dilation": 3, "padding": 2}),
    "1x1": ((2, 5, 4, 5), (2, 5, 1, 1), {}),
    "depthwise": ((3, 4, 7, 6), (8, 1, 3, 3), {"groups": 4, "stride": 2, "padding": 1}),
    "narrow groups": ((2, 4, 9), (6, 2, 3), {"groups": 2, "stride": 2, "dilation": 2}),
}


def attributes_of(options, rank):
    names = {
        "padding": ("pads", 2 * rank),
        "stride": ("strides", rank),
        "dilation": ("dilations", rank),
    }
    own = {name: (options[key],) * n for key, (name, n) in names.items() if key in options}
    return {**own, "group": options.get("groups", 1)}


@pytest.fixture(params=["whole", "in pieces"])
def room(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr("opsreg.kernels.portable.nn.convolution._GPU_ROOM", range(1, 700))


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(("op", "dtype"), [("conv", "float16"), ("conv_transpose", "float32")])
def test_convolutions(op, dtype, name, room):
    x, weights, options = CONVOLUTIONS[name]
    rank, filters = len(x) - 2, weights[0]
    if op == "conv_transpose":
        x, filters = (x[0], filters, *x[2:]), x[1]
    peer = partial(getattr(torch().nn.functional, f"{op}{rank}d"), **options)
    assert_matches(op, peer, [x, weights, (filters,)], dtype, **attributes_of(options, rank))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_integer_convolutions(name, room):
    (x, weights, options), t = CONVOLUTIONS[name], torch()
    inputs = codes(x, "u1"), codes(weights, "i1", 1), codes((), "u1", 2), codes(weights[0], "i1", 3)
    image, filters, x_zero, zeros = (t.tensor(np.asarray(each, float)) for each in inputs)
    centred = image - x_zero, (filters.transpose(0, -1) - zeros).transpose(0, -1)
    expected = getattr(t.nn.functional, f"conv{len(x) - 2}d")(*centred, **options)
    actual = execute("conv_integer", *map(upload, inputs), **attributes_of(options, len(x) - 2))
    assert_close(actual, expected.numpy().astype(np.int32))


@pytest.mark.skipif("not STATE.installed", reason="it counts the emulation's launches")
@pytest.mark.parametrize(("name", "launches"), [("3x3", 2), ("1x1", 1), ("depthwise", 1)])
def test_what_a_convolution_launches(name, launches):
    *shapes, options = CONVOLUTIONS[name]
    x, weights = (upload(normal(shape, "bfloat16")) for shape in shapes)
    run = partial(execute, "conv", x, weights, **attributes_of(options, 2))
    assert activity(run) == (launches, False)
    assert factors_of(run) == (set() if name == "depthwise" else {"bfloat16"})


@pytest.mark.parametrize("seed", range(12))
def test_attention_with_every_option(seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setattr("opsreg.kernels.portable.nn.attention_blocks.FEWEST_QUERIES", 2)
    monkeypatch.setattr("opsreg.kernels.portable.nn.attention_blocks.GPU_TILE", 2)
    monkeypatch.setattr(
        "opsreg.kernels.portable.nn.attention_blocks.FULL_GPU", 1 << 20 * (seed % 2)
    )
    inputs, options = attention.random_call(draw, *draw.integers(2, 6, 4))
    options["scores"] = draw.maybe(draw.one_of("product", "softcap", "softmax"))
    dtype = ["float16", "bfloat16", "float32"][seed % 3]
    assert_matches("attention", partial(attention.spelt_out, options), inputs, dtype, **options)


def test_the_weights_of_a_long_row_keep_their_digits_in_float16():
    q, k = np.ones((1, 1, 1, 1), "float16"), np.full((1, 1, 64, 1), -14, "float16")
    v = np.full_like(k, 2**15)
    k[..., 0, :] = v[..., 0, :] = 0
    share = 63 * np.exp(-14.0)
    expected = np.full_like(q, 2**15 * share / (1 + share))
    assert_close(execute("attention", *map(upload, (q, k, v))), expected)


@pytest.mark.parametrize("op", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize("seed", range(4))
def test_recurrent_layers(op, seed):
    draw = Draw(seed)
    inputs, options = recurrent.random_call(draw, op, 3, 2, 4, 3)
    if op == "gru":
        options["linear_before_reset"] = seed < 2
    if op == "lstm" and seed > 1:
        inputs[-1], options["clip"] = (len(inputs[2]), 9), 0.7
    peer = partial(recurrent.spelt_out, op, options)
    assert_matches(op, peer, inputs, ["float32", "float16"][seed % 2], **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_layer_does_not_round_its_state(dtype):
    """The second step takes 1 from a state of 1 + 2**-12, and shows what is left."""
    x, weights = np.array([[[1, 2**-12]], [[-1, 0]]]), np.ones((1, 1, 2))
    arrays = (upload(each.astype(as_dtype(dtype))) for each in (x, weights, np.ones((1, 1, 1))))
    _, h = execute("rnn", *arrays, activations=["relu"])
    assert h.get().astype(float).item() == pytest.approx(2**-12, rel=2**-4)


@pytest.mark.skipif("not STATE.installed", reason="it counts the emulation's launches")
@pytest.mark.parametrize(("op", "gates"), [("rnn", 1), ("gru", 3), ("lstm", 4)])
def test_a_step_is_one_product_and_one_launch(op, gates):
    def run(steps):
        shapes = (steps, 2, 4), (1, 3 * gates, 4), (1, 3 * gates, 3)
        options = {"linear_before_reset": True} if op == "gru" else {}
        return partial(execute, op, *(upload(normal(x, "float16")) for x in shapes), **options)

    assert activity(run(7)).launches - activity(run(2)).launches == 10
    assert factors_of(run(2)) == {"float16"}


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_attention_gradients_in_float16_are_rounded_once_at_any_size(size):
    q, k, v, g = (normal((1, 1, 200, 16), "float16", seed) for seed in range(4))
    inputs = [q, k, v, None, None, None, None, g * size]
    exact = execute("attention_bp", *(x if x is None else x.astype(float) for x in inputs))
    for actual, d in zip(execute("attention_bp", *map(upload, inputs)), exact, strict=True):
        ulp = np.spacing(np.maximum(abs(d), abs(d).mean() / 8).astype(np.float16))
        assert (abs(actual.get() - d) <= ulp).all()
