"""The ops that are definitions or thin primitives, against NumPy, SciPy and PyTorch."""

import colorsys
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opsreg
from tests.helpers import normal
from tests.pytorch import assert_matches_pytorch, functional

X, Y = normal((2, 3, 4), "float64"), normal((2, 3, 4), "float64", 1)
M, IDS = X[0], np.array([2, 0, 2])
RGB = np.random.default_rng(0).random((6, 3))
HSV = np.array([colorsys.rgb_to_hsv(*each) for each in RGB])
PADS = [(1, 3), (4, 0)]


def case(name, expected, *inputs, **attributes):
    return pytest.param(name, inputs, attributes, expected, id=name)


CASES = [
    case("stack", np.stack([X, Y], -2), X, Y, axis=-2),
    case("unstack", tuple(M.T), M, axis=1),
    case("flip", X[::-1, :, ::-1], X, axes=(0, -1)),
    case("roll_axes", np.roll(X, (4, -1), (1, 2)), X, shifts=(4, -1), axes=(1, 2)),
    case("repeat_elements", X.repeat(3, 1), X, counts=3, axis=-2),
    case("pad_symmetric", np.pad(M, PADS, "symmetric"), M, PADS),
    case("space_to_batch_nd", [[0, 2], [1, 3]], [[1.0, 2, 3]], [2], [[1, 0]]),
    case("batch_to_space_nd", [[1, 2, 3]], [[0.0, 2], [1, 3]], [2], [[1, 0]]),
    case("band_mask", np.tri(3, 4, 1) - np.tri(3, 4, -1), [3, 4], lowest=0, highest=1),
    case("linspace", [1, 0, -1], start=1, stop=-1, count=3),
    case("segment_reduce", [M[1], 0 * M[1], M[::2].mean(0)], M, IDS, reduction="mean"),
    case("segment_reduce", [M[1], [9] * 4, M[::2].min(0)], M, IDS, reduction="min", empty=9),
    case("scatter_rows", [Y[0, 1], M[1], Y[0, 2]], M, IDS, Y[0]),
    case("scatter_rows", [2, 6, 1], [6, 6, 9], IDS, [2, 3, 4], reduction="div"),
    case("partition", (M[1:2], M[:0], M[::2]), M, IDS, parts=3),
    case("stitch", [M[1], 0 * M[1], M[2]], M, IDS),
    case("count_values", [1, 0, 2, 0], IDS, shortest=4),
    case("count_values", [5, 0], IDS, [1, 5, 7], longest=2),
    case("count_in_bins", np.histogram(X, 5)[0], X, bins=5),
    case("count_in_bins", [2, 1], [-9, 0, 1], [0, 2], bins=2),
    case("variance", X.var((0, 2), ddof=1), X + 1e3, axes=(0, 2), correction=1),
    case("mean_and_variance", (X.mean(), X.var()), X),
    case("quantile", np.quantile(X, 0.3, (0, 2)), X, q=0.3, axes=(0, 2)),
    case("quantile", np.nan, [1, np.nan, 2], q=0),
    case("clip_by_norm", [[0, 0], [0.6, 0.8]], [[0.0, 0], [3, 4]], axes=1),
    case("clip_by_global_norm", ([0.6], [[0.8]], 5), [3.0], [[4.0]]),
    case("matrix_band", np.triu(X, -1), X, lowest=-1),
    case("matrix_set_diag", [[7, 1], [2, 8], [4, 5]], np.arange(6).reshape(3, 2), [7, 8]),
    case("trace", np.trace(X, 0, 1, 2), X),
    case("cross", np.cross(M.T, Y[0].T), M.T, Y[0].T),
    case("contract", np.tensordot(X, Y.T, ([2, 0], [0, 2])), X, Y.T, a_axes=(2, 0), b_axes=(0, 2)),
    case("contract", 2**60 + 3, [2**30, 1], [2**30, 3], a_axes=0, b_axes=0),
    case("lgamma", [math.lgamma(-2.5)], [-2.5]),
    case("zeta", math.pi**2 / 6, 2.0, 1.0),
    case("igammac", math.exp(-30), 1.0, 30.0),
    case("betainc", 1 - 0.75**3, 1.0, 3.0, 0.25),
    case("fake_quantize", [-1, 0, 1, 2], [-5, -0.5, 0.5, 1.8], -0.9, 2.1, bits=2),
    case("fake_quantize_grad", ([0, 2, 0], 1, 3), [-5.0, 0, 9], -1.0, 2.0, [1.0, 2, 3], bits=2),
    case("rgb_to_hsv", HSV, RGB),
    case("hsv_to_rgb", RGB.T, HSV.T, axis=0),
    case(
        "scale_saturation",
        [colorsys.hsv_to_rgb(h, min(2 * s, 1), v) for h, s, v in HSV],
        RGB,
        factor=2,
    ),
    case("resample", X.reshape(2, 3, 2, 2).mean(3), X, sizes=2, axes=2, filter="area"),
    case("resample", X, X, sizes=(3, 4), filter="lanczos5"),
    case("dilate", [[[0, 3, 5]]], [[[1.0, 4, 2]]], [[1.0, -1]], pads=(1, 0)),
    case(
        "resize_crops",
        [[[[0.5], [9]]]],
        [[[[0.0], [1]]]],
        [[0, 0.5, 0, 1.5]],
        [0],
        height=1,
        width=2,
        outside=9,
    ),
    case(
        "draw_boxes",
        np.pad([[0.0]], 1, constant_values=7)[None, ..., None],
        np.zeros((1, 3, 3, 1)),
        [[[0.0, 0, 1, 1]]],
        [[7.0]],
    ),
]


@pytest.mark.parametrize(("name", "inputs", "attributes", "expected"), CASES)
def test_a_call(name, inputs, attributes, expected):
    found = opsreg.execute(name, *inputs, **attributes)
    pairs = zip(found, expected, strict=True) if type(expected) is tuple else [(found, expected)]
    for ours, theirs in pairs:
        assert ours.shape == np.shape(theirs)
        assert_allclose(ours, theirs, rtol=1e-10, atol=1e-14)


@pytest.mark.slow
def test_gradients_against_pytorch():
    torch, f = pytest.importorskip("torch"), functional()
    shares, positive = np.random.default_rng(1).random((2, 3, 4)), abs(X) + 0.5
    assert_matches_pytorch("atan2", torch.atan2, X, M)
    assert_matches_pytorch("lgamma", torch.lgamma, X)
    assert_matches_pytorch("standard_deviation", lambda x: x.std(1), X, axes=1, correction=1)
    assert_matches_pytorch("quantile", lambda x: x.quantile(0.4, 2), X, q=0.4, axes=2)
    assert_matches_pytorch("l1_loss", f.l1_loss, X, Y)
    assert_matches_pytorch("mse_loss", f.mse_loss, X, Y)
    assert_matches_pytorch("huber", f.huber_loss, X, Y)
    assert_matches_pytorch("poisson_nll_loss", f.poisson_nll_loss, X, positive)
    assert_matches_pytorch(
        "binary_cross_entropy", f.binary_cross_entropy, shares, shares[::-1].copy(), epsilon=0
    )
    assert_matches_pytorch("sigmoid_cross_entropy", f.binary_cross_entropy_with_logits, X, shares)
    assert_matches_pytorch(
        "soft_cross_entropy",
        lambda x, labels: f.cross_entropy(x, labels, label_smoothing=0.25),
        *(X, shares),
        axis=1,
        smoothing=0.25,
    )
    for name, mode in [("triangle", "bilinear"), ("keys", "bicubic")]:
        assert_matches_pytorch(
            "resample",
            lambda x, mode=mode: f.interpolate(x, (4, 9), mode=mode, antialias=True),
            (1, 2, 11, 5),
            sizes=(4, 9),
            filter=name,
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "states", "optimizer", "own", "options"),
    [
        ("adagrad_step", 1, "Adagrad", {"epsilon": 0}, {"eps": 0}),
        ("rmsprop_step", 1, "RMSprop", {}, {"alpha": 0.95}),
        ("nesterov_step", 1, "SGD", {}, {"momentum": 0.9, "nesterov": True}),
        ("adam_step", 2, "Adam", {"epsilon": 0}, {"eps": 0}),
        ("amsgrad_step", 3, "Adam", {"epsilon": 0}, {"eps": 0, "amsgrad": True}),
        ("adamax_step", 2, "Adamax", {"epsilon": 0}, {"eps": 0}),
    ],
)
def test_updaters_follow_pytorch(name, states, optimizer, own, options):
    torch = pytest.importorskip("torch")
    theirs, ours, state = torch.tensor(X[0, 0]), X[0, 0], [np.zeros(4)] * states
    peer = getattr(torch.optim, optimizer)([theirs], lr=0.1, **options)
    for step, g in enumerate(Y.reshape(6, 4), 1):
        theirs.grad = torch.tensor(g)
        peer.step()
        update, *state = opsreg.execute(name, g, *state, 0.1, *[step] * (states > 1), **own)
        ours = ours - update
    assert_allclose(ours, theirs.numpy(), rtol=1e-10)
