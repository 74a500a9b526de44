"""Gradients across quantization."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import opsreg
from opsreg import Session, ops
from opsreg.graph import Builder, gradients
from tests.helpers import assert_same, normal, refused
from tests.onnx.support import parse

X = np.float32([-9, -0.3, 0.7, 6.3, 6.4, 9])
SCALE, ZERO = np.float32(0.05), np.int8(0)
INSIDE = np.float32([0, 1, 1, 1, 0, 0])


def slopes(function, wrt=None, **arrays):
    g = Builder()
    graph = g.build(y=function(**{k: g.input(k, np.shape(x), x.dtype) for k, x in arrays.items()}))
    wrt = wrt or list(arrays)
    results = Session(gradients(graph, "y", wrt)).run(arrays)
    return [results[f"{name}.grad"] for name in wrt]


def pair(x, scale=SCALE, zero=ZERO, **options):
    codes = ops.quantize_linear(x, scale, zero, **options)
    return ops.dequantize_linear(codes, scale, zero, **options)


def test_the_gradient_is_one_inside_the_range():
    assert_same(slopes(pair, x=X)[0], INSIDE)


def test_a_definition_passes_it_too(registry):
    opsreg.define(lambda x: pair(x), name="rounded", registry=registry)
    assert_same(opsreg.execute("rounded_bp", X, X, registry=registry), X * INSIDE)


def test_an_exported_model_with_copies_of_the_scale():
    model = parse("""g (float[6] x) => (float[6] y) <float s = {0.05}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  r = Identity(q)  t = Identity(s)
        a = DequantizeLinear(r, t, z)  b = DequantizeLinear(q, s, z)  y = Add(a, b) }""")
    results = Session(gradients(opsreg.onnx.load(model), "y", ["x", "s"])).run({"x": X})
    assert_same(results["x.grad"], 2 * INSIDE)
    assert_allclose(results["s.grad"], 2 * (-128 + 127 + 127), rtol=1e-6)


@pytest.mark.parametrize("per_channel", [False, True])
def test_against_pytorch(per_channel):
    torch = pytest.importorskip("torch")
    x, g = normal((4, 3, 50)), normal((4, 3, 50), seed=1)
    scale, zero = np.float32([2**-6, 2**-5, 2**-7]), np.uint8([100, 3, 128])
    if not per_channel:
        scale, zero = scale[:1], zero[:1]
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, scale)]
    if per_channel:
        y = torch._fake_quantize_learnable_per_channel_affine(
            *leaves, torch.tensor(zero).float(), 1, 0, 255
        )
    else:
        y = torch._fake_quantize_learnable_per_tensor_affine(
            *leaves, torch.tensor(zero).float(), 0, 255
        )
    dx, dscale = torch.autograd.grad(y, leaves, torch.tensor(g))
    ours = slopes(lambda x, scale: pair(x, scale, zero) * g, x=x, scale=scale)
    assert_same(ours[0], dx.numpy())
    assert_allclose(ours[1], dscale, rtol=1e-5)
    forward = opsreg.execute("_fake_quantize", x, scale, zero, None, None)
    assert_same(forward, y.detach().numpy())


def test_blocks_and_a_scale_for_each_half():
    def function(x, a, b):
        codes = ops.quantize_linear(x, a, block_size=2, dtype="int4")
        return ops.dequantize_linear(codes, b, block_size=2)

    x, a, b = np.float32([[1.25, 30, -3]]), np.float32([[1, 2]]), np.float32([[3, 8]])
    assert [each.tolist() for each in slopes(function, x=x, a=a, b=b)] == [
        [[3, 0, 4]],
        [[-3 * 1.25, 8 * 3 / 4]],
        [[1 + 7, -2]],
    ]


def test_float8_saturates_too():
    zero, x = np.zeros((), ml_dtypes.float8_e4m3fn), np.float16([-500, 0.3, 448, np.inf])
    (dx,) = slopes(lambda x: pair(x, np.float16(1), zero), x=x)
    assert_same(dx, np.float16([0, 1, 1, 0]))


def codes_of(x):
    return ops.quantize_linear(ops.reshape(x, [2, 3]), SCALE, ZERO)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.dequantize_linear(ops.transpose(codes_of(x)), SCALE, ZERO),
        lambda x: ops.cast(codes_of(x), dtype="float32"),
        lambda x: ops.matmul_integer(codes_of(x), np.ones((3, 1), "i1")).astype("float32"),
        lambda x: ops.dynamic_quantize_linear(x)[0].astype("float32"),
        lambda x: ops.dequantize_linear(*ops.dynamic_quantize_linear(x)),
    ],
)
def test_any_other_way_through_codes_is_refused(function):
    with refused("has no gradient"):
        slopes(function, x=X)


def test_codes_that_do_not_vary_or_give_only_a_shape_block_nothing():
    def function(x, w, scale):
        weights = ops.dequantize_linear(ops.reshape(codes_of(w), [6]), scale, ZERO)
        return x * weights + ops.size(codes_of(x)).astype("float32")

    dx, dscale = slopes(function, ["x", "scale"], x=X, w=X, scale=np.array(2, "f4"))
    codes = np.float32([-128, -6, 14, 126, 127, 127])
    assert_same(dx, 2 * codes)
    assert_allclose(dscale, X @ codes, rtol=1e-6)
