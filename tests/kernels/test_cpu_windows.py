"""The tuned convolution and pooling and their gradients, against sums by the definition."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg.graph import Builder
from tests.helpers import assert_same, normal


@pytest.fixture
def tuned(either_width):
    return {"kernel": "cpu", "registry": either_width}


class Geometry(NamedTuple):
    image: tuple
    kernel: tuple
    strides: tuple
    dilations: tuple
    pads: tuple

    @classmethod
    def even(cls, image, kernel, stride=1, dilation=1):
        rank, pad = len(image), kernel // 2 * dilation
        return cls(image, (kernel,) * rank, (stride,) * rank, (dilation,) * rank, (pad,) * 2 * rank)

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        rank = rng.integers(1, 4)
        kernel, strides, dilations = (rng.integers(1, top, rank) for top in (5, 5, 3))
        image = (kernel - 1) * dilations + rng.integers(1, [200, 30, 6][rank - 1], rank)
        pads = rng.integers(0, np.tile(kernel, 2) + 1) * rng.integers(0, 2, 2 * rank)
        return cls(*(tuple(each.tolist()) for each in (image, kernel, strides, dilations, pads)))

    @property
    def sliding(self):
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}

    def places(self):
        """(taps, *counts): the index of each tap in the flat image, or -1 in the padding."""
        rank, numbers = len(self.image), np.arange(math.prod(self.image)).reshape(self.image)
        padded = np.pad(numbers, np.reshape(self.pads, (2, rank)).T, constant_values=-1)
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        views = np.lib.stride_tricks.sliding_window_view(padded, spans)
        views = views[*(slice(None, None, step) for step in (*self.strides, *self.dilations))]
        return np.moveaxis(views.reshape(*views.shape[:rank], -1), -1, 0)

    def gather(self, x, fill=0):
        flat = x.astype(float).reshape(*x.shape[:2], -1)
        return np.pad(flat, [(0, 0), (0, 0), (0, 1)], constant_values=fill)[:, :, self.places()]

    def scatter(self, terms):
        places, size = self.places().ravel() + 1, math.prod(self.image) + 1
        planes = [np.bincount(places, each, size)[1:] for each in terms.reshape(-1, places.size)]
        return np.reshape(planes, (*terms.shape[:2], *self.image))


def assert_near(actual, exact):
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    assert_allclose(actual, exact, rtol=0, atol=2e-6 * np.nanmax(abs(exact), initial=1))


def check_layer(geometry, batch, group, channels, filters, **options):
    """A convolution, its transpose and both their gradients are three sums."""
    x = normal((batch, group * channels, *geometry.image))
    weights = normal((group * filters, channels, *geometry.kernel), seed=1)
    g = normal((batch, group * filters, *geometry.places().shape[1:]), seed=2)
    taps = geometry.gather(x).reshape(batch, group, weights[0].size, -1)
    matrices = weights.astype(float).reshape(group, filters, -1)
    upstream = g.astype(float).reshape(batch, group, filters, -1)
    y = (matrices @ taps).reshape(g.shape)
    dx = geometry.scatter((matrices.mT @ upstream).reshape(*x.shape[:2], -1))
    dweights = (upstream @ taps.mT).sum(0).reshape(weights.shape)

    options |= {"group": group, **geometry.sliding}
    shape = opsreg.infer("conv_transpose", g, weights, group=group, strides=geometry.strides,
                         dilations=geometry.dilations).shape  # fmt: skip
    extra = np.add(x.shape[2:], np.reshape(geometry.pads, (2, -1)).sum(0)) - shape[2:]
    for op, given, made, slope, more in [
        ("conv", x, y, (g, dx), {}),
        ("conv_transpose", g, dx, (x, y), {"output_padding": extra}),
    ]:
        bias = normal(made.shape[1], seed=3)
        result = opsreg.execute(op, given, weights, bias, **options, **more)
        assert_near(result, (made.T + bias[:, None]).T)
        results = opsreg.execute(f"{op}_bp", given, weights, bias, slope[0], **options, **more)
        dbias = slope[0].astype(float).swapaxes(0, 1).reshape(len(bias), -1).sum(1)
        for result, exact in zip(results, (slope[1], dweights, dbias), strict=True):
            assert_near(result, exact)


@pytest.mark.parametrize("seed", range(24))
def test_convolution_with_any_windows(seed, tuned):
    rng = np.random.default_rng(seed)
    sizes = (int(rng.choice(each)) for each in ([1, 3], [1, 2, 13], [1, 2, 9]))
    check_layer(Geometry.random(seed), 2, *sizes, **tuned)


@pytest.mark.parametrize(
    ("geometry", "batch", "group", "channels", "filters"),
    [
        (Geometry.even((7, 7), 3), 2, 1, 130, 100),  # several blocks of channels
        (Geometry.even((17, 19), 1), 1, 1, 600, 150),  # and of filters
        (Geometry.even((30, 41), 3, stride=2), 1, 1, 70, 70),
        (Geometry.even((5, 700), 3), 3, 1, 5, 7),  # a row takes several bands, and shares add up
        (Geometry.even((400,), 16, stride=8), 1, 1, 40, 140),
        (Geometry.even((60, 70), 7), 1, 2, 1, 1),
        (Geometry.even((9, 9), 5, stride=2), 2, 90, 1, 1),  # groups share a unit
        (Geometry.even((3, 4), 3, stride=2), 19, 2, 16, 17),  # the batch fills the vectors
        (Geometry.even((1, 1), 1), 5, 1, 16, 17),
        (Geometry.even((40, 40), 3, dilation=30), 1, 1, 5, 5),
        (Geometry.even((2000,), 201), 1, 1, 2, 2),  # one channel has several blocks of terms
    ],
)
def test_convolution_across_bands_and_blocks(geometry, batch, group, channels, filters, tuned):
    check_layer(geometry, batch, group, channels, filters, **tuned)


@pytest.mark.slow
def test_convolution_with_three_or_four_filters(tuned):
    check_layer(Geometry.even((20, 21), 3, stride=2), 2, 2, 3, 4, **tuned)


@pytest.mark.parametrize(
    "geometry",
    [*map(Geometry.random, range(20)), Geometry.even((50, 60), 13), Geometry.even((4, 1700), 2)],
)
def test_pooling(geometry, tuned):
    x, places = normal((2, 3, *geometry.image)).round(), geometry.places()
    x.flat[x.size // 3], x[1, 1] = np.nan, -np.inf
    g = normal((2, 3, *places.shape[1:]), seed=1)
    options = {"kernel_shape": geometry.kernel, **geometry.sliding, **tuned}
    taps = geometry.gather(x, -np.inf)
    assert_array_equal(opsreg.execute("max_pool", x, **options), taps.max(2))
    wins = ((taps == taps.max(2, keepdims=True)) | np.isnan(taps)) & (places >= 0)
    terms = (wins & (wins.cumsum(2) == 1)) * g[:, :, None].astype(float)
    assert_near(opsreg.execute("max_pool_bp", x, g, **options), geometry.scatter(terms))

    x = normal(x.shape)
    for padding_counts in (False, True):
        options["count_include_pad"] = padding_counts
        counts = len(places) if padding_counts else (places >= 0).sum(0)
        with np.errstate(all="ignore"):
            means, shares = geometry.gather(x).sum(2) / counts, g.astype(float) / counts
        assert_near(opsreg.execute("average_pool", x, **options), means)
        dx = geometry.scatter(np.broadcast_to(shares[:, :, None], taps.shape))
        assert_near(opsreg.execute("average_pool_bp", x, g, **options), dx)


def test_the_bits_are_the_same_on_any_number_of_threads(monkeypatch):
    x, weights, results = normal((2, 70, 24, 24)), normal((130, 70, 3, 3), seed=1), []
    for count in (1, 7):
        monkeypatch.setattr("opsreg.core.threads.count", count)
        y = opsreg.execute("conv", x, weights, kernel="cpu")
        results.append([y, *opsreg.execute("conv_bp", x, weights, None, y, kernel="cpu")])
    for one, several in zip(*results, strict=True):
        assert_array_equal(one, several)


@pytest.mark.parametrize("group", [1, 6])
def test_an_infinity_reaches_only_the_sums_that_hold_it(group):
    x, weights = np.ones((1, 6, 9, 9), "f4"), np.ones((6, 6 // group, 3, 3), "f4")
    x[0, 0, 0, 8] = np.inf
    y = opsreg.execute("conv", x, weights, group=group, kernel="cpu")
    assert np.argwhere(~np.isfinite(y[0, 0])).tolist() == [[0, 6]]
    g = np.ones_like(y)
    _, dweights = opsreg.execute("conv_bp", x, weights, None, g, group=group, kernel="cpu")
    assert np.argwhere(~np.isfinite(dweights[0])).tolist() == [[0, 0, 2]]


def test_an_infinite_weight_of_a_transpose_meets_no_padding():
    x, weights, bias = (np.array(each, "f4") for each in ([[[1, 2]]], [[[np.inf, 1, 3]]], [10]))
    y = opsreg.execute("conv_transpose", x, weights, bias, strides=2, kernel="cpu")
    assert_array_equal(y, [[[np.inf, 11, np.inf, 12, 16]]])


def test_a_long_batch_of_equal_terms_keeps_its_digits():
    x, g = np.full((40, 1, 160, 160), 0.1, "f4"), np.ones((40, 5, 160, 160), "f4")
    for filters in (1, 5):
        weights = np.ones((filters, 1, 1, 1), "f4")
        _, dweights = opsreg.execute("conv_bp", x, weights, None, g[:, :filters], kernel="cpu")
        assert_allclose(dweights, x.sum(dtype=float), rtol=4e-6)


def test_a_transpose_takes_an_epilogue():
    x, weights, other = normal((2, 5, 9, 11)), normal((5, 6, 4, 4), seed=1), normal((2, 6, 18, 22))
    b, window = Builder(), {"strides": (2, 2), "pads": (1, 1, 1, 1)}
    y = b.conv_transpose(b.input("x", x.shape), b.constant(weights), **window)
    session = opsreg.Session(b.build(y=b.relu(y + b.input("other", other.shape))))
    exact = opsreg.execute("conv_transpose", x.astype(float), weights, **window) + other
    assert_near(session.run({"x": x, "other": other})["y"], exact.clip(0))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_sum_in_float32_and_round_once(dtype):
    """Small integers make the sums exact."""
    x, weights, g = (
        (3 * normal(shape)).round() for shape in [(2, 40, 9, 9), (6, 40, 3, 3), (2, 6, 7, 7)]
    )
    for op, inputs in [("conv", (x[..., ::-1], weights)), ("conv_bp", (x, weights, None, g))]:
        narrow, wide = ([a if a is None else a.astype(t) for a in inputs] for t in (dtype, float))
        results, exact = opsreg.execute(op, *narrow, kernel="cpu"), opsreg.execute(op, *wide)
        for result, expected in zip(results, exact, strict=True):
            assert_same(result, expected.astype(dtype))


def test_gradients_fill_outputs_with_any_strides():
    x, weights, g = normal((2, 6, 9, 9)), normal((6, 6, 3, 3)), normal((2, 6, 7, 7))
    outs = tuple(np.empty_like(each, order="F") for each in (x, weights))
    opsreg.execute("conv_bp", x.copy("F"), weights, None, g.copy("F"), out=outs, kernel="cpu")
    exact = opsreg.execute("conv_bp", x.astype(float), weights.astype(float), None, g)
    for out, expected in zip(outs, exact, strict=True):
        assert_near(out, expected)
