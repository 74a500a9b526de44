"""The convolutions and pools of a graph, whose channels lie last, against plain sums."""

import itertools
from contextvars import copy_context

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from opsreg.kernels.cpu.conv import depthwise

import opsreg
from opsreg.graph import Builder
from opsreg.graph.runtime.executor import profiler
from tests.helpers import normal
from tests.kernels.test_cpu_windows import Geometry, assert_near
from tests.kernels.test_integer_products import PAIRS, codes

LAYERS = [
    (Geometry.even((9, 11), 1), 2, 1, 20, 24),
    (Geometry.even((9, 11), 1, stride=2), 1, 1, 300, 16),
    (Geometry.even((14, 13), 3), 2, 1, 100, 70),
    (Geometry.even((23, 20), 7, stride=2), 1, 1, 3, 33),
    (Geometry.even((150,), 5, dilation=3), 3, 1, 17, 130),
    (Geometry.even((4, 5, 6), 3), 1, 1, 9, 16),
    (Geometry.even((12, 9), 3), 2, 44, 1, 1),
    (Geometry.even((12, 13), 7, stride=2), 1, 8, 1, 1),
    (Geometry.even((5,), 3, dilation=2), 1, 1061, 1, 1),
    (Geometry.even((9, 11), 1), 2, 3, 34, 34),
    (Geometry.even((9, 11), 3, stride=2), 2, 5, 16, 16),
    (Geometry.even((7, 6), 3), 1, 2, 40, 80),
    (Geometry.even((20, 19), 1), 1, 1, 16, 2),
    (Geometry.even((40,), 31), 1, 17, 1, 1),
    *((Geometry.random(seed), 2, 3, 9, 10) for seed in range(12, 16)),
    *((Geometry.random(seed), 2, 1, 11, 19) for seed in range(6)),
    *((Geometry.random(seed), 2, 19, 1, 1) for seed in range(6, 12)),
]


def convolved(geometry, x, weights, group):
    taps = geometry.gather(x)
    taps = taps.reshape(len(x), group, -1, *taps.shape[3:])
    filters = weights.reshape(group, -1, taps.shape[2]).astype(float)
    y = np.einsum("ngk...,gfk->ngf...", taps, filters)
    return y.reshape(len(x), -1, *y.shape[3:])


def per_channel(vector, like):
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def run(build, x, registry=None):
    g = Builder(registry=registry)
    y = build(g, g.input("x", (None, *x.shape[1:]), x.dtype))
    return opsreg.Session(g.build(y=y)).run({"x": x})["y"]


def test_float_layers_with_an_epilogue(either_width):
    for geometry, batch, group, channels, filters in LAYERS:
        x = normal((batch, group * channels, *geometry.image))
        weights = normal((group * filters, channels, *geometry.kernel), seed=1)
        sums, bias = convolved(geometry, x, weights, group), normal((group * filters,), seed=2)
        other = normal(sums.shape, seed=3)

        def layer(g, x, w=weights, b=bias, other=other, group=group, geometry=geometry):
            return g.relu(g.conv(x, w, b, group=group, **geometry.sliding) + other)

        y = run(layer, x, either_width)
        assert y.flags.c_contiguous
        assert_near(y, np.maximum(sums + per_channel(bias, x) + other, 0))


def test_a_wide_dilated_window_is_not_unrolled(monkeypatch):
    monkeypatch.delattr(depthwise, "_emit")
    geometry = Geometry.even((90,), 81, dilation=8)
    x, weights = normal((1, 8, 90)), normal((8, 1, 81), seed=1)
    y = run(lambda g, x: g.conv(x, weights, None, group=8, **geometry.sliding), x)
    assert_near(y, convolved(geometry, x, weights, 8))


def test_a_last_block_of_fewer_channels_than_a_vector(monkeypatch):
    monkeypatch.setattr(depthwise, "even_share", lambda channels, most: channels - 1)
    x = np.moveaxis(-abs(normal((1, 20, 65))), -1, 1)
    y = opsreg.execute("max_pool", x, kernel_shape=(2,), pads=(1, 1), kernel="cpu")
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], "edge")
    assert_array_equal(y, np.maximum(padded[..., 1:], padded[..., :-1]))


@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (1, 1, 6, 5), (2, 1, 6, 5), (16, 6, 5), (5,), ()])
def test_an_epilogue_operand_of_any_broadcast(shape):
    geometry, x = Geometry.even((6, 5), 3), normal((2, 8, 6, 5))
    weights, other = normal((16, 8, 3, 3), seed=1), normal(shape, seed=2)
    y = run(lambda g, x: g.conv(x, weights, None, **geometry.sliding) * other, x)
    assert_near(y, convolved(geometry, x, weights, 1) * other)


def test_a_large_model_convolves_along_one_axis_with_its_raw_weights(monkeypatch):
    monkeypatch.setattr("opsreg.graph.runtime.plan.COPIED_BYTES", 0)
    for length in (7, 900):
        geometry, x, weights = (
            Geometry.even((length,), 3),
            normal((1, 90, length)),
            normal((70, 90, 3)),
        )
        y = run(lambda g, x, w=weights: g.conv(x, w, None, pads=(1, 1)), x)
        assert_near(y, convolved(geometry, x, weights, 1))


def test_the_layout_passes_through_a_network():
    g, wide, spread = Builder(), normal((32, 8, 3, 3), seed=1), normal((32, 1, 3, 3), seed=2)
    y = g.conv(g.input("x", (1, 8, 20, 20)), wide, None)
    y = g.max_pool(g.tanh(y) + y, kernel_shape=(2, 2), strides=(2, 2))
    y = g.conv_transpose(g.conv(y, spread, None, group=32), wide, None)
    session, seen = opsreg.Session(g.build(y=y)), []

    def observe(node, launch, inputs):
        seen.extend(results := launch(inputs, None))
        return results

    feeds = {"x": normal((1, 8, 20, 20))}
    context = copy_context()
    context.run(profiler.set, observe)
    y = context.run(session.run, feeds)["y"]
    assert [each.strides[1] for each in seen] == [4] * 4
    first = opsreg.execute("conv", feeds["x"].astype(float), wide.astype(float), None)
    pooled = (np.tanh(first) + first).reshape(1, 32, 9, 2, 9, 2).max((3, 5))
    third = opsreg.execute("conv", pooled, spread.astype(float), None, group=32)
    assert_near(y, opsreg.execute("conv_transpose", third, wide.astype(float), None))


@pytest.mark.parametrize("seed", range(8))
def test_pools_of_an_image_whose_channels_lie_last(seed):
    geometry = Geometry.random(seed)
    geometry = geometry._replace(
        pads=tuple(np.minimum(geometry.pads, np.tile(geometry.kernel, 2) - 1).tolist())
    )
    x = np.moveaxis(normal((2, *geometry.image, 43)), -1, 1)
    x[0, 5, ..., 0] = np.nan
    options = {"kernel": "cpu", "kernel_shape": geometry.kernel, **geometry.sliding}
    largest = opsreg.execute("max_pool", x, **options)
    assert_array_equal(largest, geometry.gather(x, -np.inf).max(2))
    mean = opsreg.execute("average_pool", x, count_include_pad=True, **options)
    assert_near(mean, geometry.gather(x).mean(2))
    for op in ("max_pool_bp", "average_pool_bp"):
        dx, of_dense = (opsreg.execute(op, each, largest, **options) for each in (x, x.copy()))
        assert_array_equal(dx, of_dense)


@pytest.mark.parametrize("axis", [1, 3])
def test_joined_images_keep_their_channels_last(axis):
    parts = np.moveaxis(normal((2, 70, 50, 16)), -1, 1), normal((2, 16, 70, 50), seed=1)
    y = opsreg.execute("concat", *parts, axis=axis)
    assert y.strides[1] == y.itemsize
    assert_array_equal(y, np.concatenate(parts, axis))


def test_integer_layers_are_exact(dots):
    for (geometry, batch, group, channels, filters), (a, b) in zip(LAYERS, itertools.cycle(PAIRS)):
        x, x_zero = codes(a, batch, group * channels, *geometry.image), codes(a, seed=2)
        weights = codes(b, group * filters, channels, *geometry.kernel, seed=1)
        for zeros in (None, codes(b, len(weights), seed=3)):
            centred = weights.astype(int)
            centred -= 0 if zeros is None else zeros.reshape(-1, *[1] * (x.ndim - 1))
            exact = convolved(geometry, x.astype(int) - x_zero, centred, group)

            def layer(g, x, operands=(weights, x_zero, zeros), group=group, geometry=geometry):
                return g.conv_integer(x, *operands, group=group, **geometry.sliding)

            assert_array_equal(run(layer, x, dots), exact.astype(np.int32), strict=True)


@pytest.mark.parametrize(("group", "channels", "filters"), [(1, 5, 21), (21, 1, 1)])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_requantized_layers(dtype, group, channels, filters):
    """The scales are powers of two, so that the expected values are exact, and some are ties."""
    geometry, x = Geometry.even((7, 6), 3), codes(dtype, 2, group * channels, 7, 6)
    weights, bias = codes("int8", 21, channels, 3, 3, seed=1), np.arange(21, dtype="i4") * 99
    x_zero, z_zero, scales = (
        codes(dtype, seed=2),
        np.array(7, dtype),
        2 ** -(np.arange(21, dtype="f4") % 9),
    )
    operands = x, np.float32(0.5), x_zero, weights, scales, np.int8(0), np.float32(4), z_zero, bias
    z = opsreg.execute("quantized_conv", *operands, group=group, kernel="cpu", **geometry.sliding)
    sums = convolved(geometry, x.astype(int) - x_zero, weights, group) + per_channel(bias, x)
    steps = np.rint(sums * per_channel(scales, x) / 8) + 7
    assert z.flags.c_contiguous
    assert_array_equal(z, steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))
