"""Layers between dequantize and quantize nodes, which a Session runs on integers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg.graph import Builder

RANDOM = np.random.default_rng(0)
X, WEIGHTS = (RANDOM.integers(256, size=s).astype("uint8") for s in [(2, 16, 5, 16), (16, 16)])
SCALES = 2 ** -(np.arange(16, dtype="float32") % 4 + 6)
"""Powers of two, so that every order of the arithmetic gives the same codes."""


def ops_left(graph, **options):
    return [line.op for line in opsreg.Session(graph, **options).profile({"x": X})]


def dequantized_input(g, scale=np.float32(0.25), zero_point=np.uint8(120)):  # noqa: B008
    return g.dequantize_linear(g.input("x", (None, 16, 5, 16), "uint8"), scale, zero_point)


def test_a_residual_block_is_one_integer_kernel():
    g, weights = Builder(), WEIGHTS.view("int8")
    x, bias = dequantized_input(g), np.arange(16, dtype="float32")
    y = g.conv(x, g.dequantize_linear(weights[..., None, None], SCALES, None, axis=0), bias)
    y = g.dequantize_linear(
        g.quantize_linear(y, np.float32(2), np.int8(3)), np.float32(2), np.int8(3)
    )
    graph = g.build(y=g.quantize_linear(y + x, np.float32(1), np.uint8(100)))
    (only,) = ops_left(graph)
    assert only.startswith("conv_integer+")
    assert not any("integer" in op for op in ops_left(graph, skip=["multiply_integers"]))

    real = (X - 120.0) / 4
    sums = np.einsum("nchw,fc->nfhw", real, weights * SCALES[:, None]) + bias[:, None, None]
    middle = ((np.rint(sums / 2) + 3).clip(-128, 127) - 3) * 2
    expected = (np.rint(middle + real) + 100).clip(0, 255).astype("uint8")
    for options in ({}, {"skip": ["multiply_integers"]}, {"optimize": False}):
        assert_array_equal(
            opsreg.Session(graph, **options).run({"x": X})["y"], expected, strict=True
        )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_only_scales_of_the_columns_leave_a_product(axis, transposed):
    g, zeros = Builder(), np.arange(16, dtype="uint8") * 9
    weights = g.dequantize_linear(WEIGHTS, SCALES, zeros, axis=axis)
    graph = g.build(y=g.matmul(dequantized_input(g), weights, transpose_y=transposed))
    assert any("matmul_integer" in op for op in ops_left(graph)) == (axis != transposed)
    along = (slice(None), None) if axis == 0 else ...
    real = (WEIGHTS - zeros[along].astype(float)) * SCALES[along]
    y = opsreg.Session(graph).run({"x": X})["y"]
    assert_allclose(y, (X - 120.0) / 4 @ (real.T if transposed else real), 1e-6, 1e-4)


def test_an_input_with_a_scale_for_each_channel_stays_in_floats():
    g = Builder()
    x = dequantized_input(g, SCALES, None)
    graph = g.build(y=x @ g.dequantize_linear(WEIGHTS, np.float32(0.5), None))
    assert not any("integer" in op for op in ops_left(graph))
    y = opsreg.Session(graph).run({"x": X})["y"]
    assert_allclose(y, X * SCALES[:, None, None].astype(float) @ (WEIGHTS / 2), 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_fused_quantizing_saturates_and_rounds_ties_to_even(dtype):
    x = np.tile(np.float32([np.nan, np.inf, -np.inf, 3e38, -1e9, 0.25, 0.75, 1.25, -0.75]), 9)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    g = Builder()
    y = g.quantize_linear(g.input("x", (None,)), np.float32(0.5), np.array(5, dtype))
    codes = opsreg.Session(g.build(y=y)).run({"x": x})["y"]
    assert codes.tolist() == [0, high, low, high, low, 5, 7, 7, 3] * 9
