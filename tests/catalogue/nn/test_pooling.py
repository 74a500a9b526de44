"""Pooling and unpooling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, execute
from tests.onnx.support import assert_matches_onnxruntime
from tests.pytorch import assert_matches_pytorch, functional


def line(*values, dtype="float32"):
    return np.array([[values]], dtype)


def random_pooling(rng, opset, dilated_since):
    rank = rng.integers(1, 4)
    kernel, strides = rng.integers(1, 5, (2, rank))
    dilations = np.ones(rank, int)
    attributes = {"kernel_shape": kernel, "strides": strides}
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
        attributes["strides"] = np.minimum(strides, kernel)
    else:
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2))
        if opset >= dilated_since:
            attributes["dilations"] = dilations = rng.integers(1, 3, rank)
            attributes["ceil_mode"] = rng.integers(2)
    image = (kernel - 1) * dilations + rng.integers(1, 6, rank)
    x = rng.normal(size=(2, 3, *image)).astype("f4")
    return x, {"opset": int(opset), **{name: each.tolist() for name, each in attributes.items()}}


@pytest.mark.parametrize("seed", range(25))
def test_max_pool_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    x, options = random_pooling(rng, rng.choice([8, 10, 12, 22]), dilated_since=10)
    x = (x * 2).round()  # so that there are ties
    if options["opset"] >= 12 and rng.random() < 0.3:
        x = x.astype("int8")
    order = int(rng.integers(2))
    assert_matches_onnxruntime("MaxPool", x, outputs=2, storage_order=order, **options)


@pytest.mark.parametrize("seed", range(25))
def test_average_pool_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    x, options = random_pooling(rng, rng.choice([7, 11, 19, 22]), dilated_since=19)
    assert_matches_onnxruntime("AveragePool", x, count_include_pad=int(rng.integers(2)), **options)


@pytest.mark.parametrize("seed", range(10))
def test_lp_pool_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    x, options = random_pooling(rng, rng.choice([7, 11, 18]), dilated_since=18)
    assert_matches_onnxruntime("LpPool", x, p=int(rng.integers(1, 4)), **options)


@pytest.mark.parametrize("operator", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 2, 4)])
def test_global_pools_match_onnxruntime(operator, shape):
    assert_matches_onnxruntime(operator, np.random.default_rng(0).normal(size=shape).astype("f4"))


@pytest.mark.parametrize("seed", range(12))
def test_gradients_match_pytorch(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    kernel, strides, dilations = rng.integers(1, 4, (3, rank)).tolist()
    pads, (ceil_mode, counted) = [size // 2 for size in kernel], (rng.random(2) < 0.5).tolist()
    x = rng.normal(size=(2, 2, *rng.integers(7, 10, rank))).round()
    window = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": ceil_mode}
    largest, average = (getattr(functional(), f"{kind}_pool{rank}d") for kind in ("max", "avg"))
    assert_matches_pytorch(
        "max_pool",
        lambda x: largest(x, kernel, strides, pads, dilations, ceil_mode),
        x,
        dilations=dilations,
        **window,
    )
    assert_matches_pytorch(
        "average_pool",
        lambda x: average(x, kernel, strides, pads, ceil_mode, counted),
        x,
        count_include_pad=counted,
        **window,
    )


@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
def test_the_gradient_of_lp_pool_matches_pytorch(p):
    """PyTorch leaves out the absolute value."""
    assert_matches_pytorch(
        "lp_pool",
        lambda x: functional().lp_pool2d(x.abs(), p, (3, 2), (2, 1)),
        (2, 3, 8, 5),
        kernel_shape=(3, 2),
        strides=(2, 1),
        p=p,
    )
    dx = execute("lp_pool_bp", line(0, 0, -2), line(1, 1, 1), kernel_shape=2, pads=(1, 0), p=p)
    assert_array_equal(dx, line(0, 0, -1))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3])
def test_global_lp_pool_matches_pytorch(p):
    def peer(x):
        return x.norm(p, dim=(2, 3), keepdim=True)

    assert_matches_pytorch("global_lp_pool", peer, (2, 3, 8, 5), p=p)
    for scale in (1e-200, 1e200):
        x = line(0, -scale, dtype="f8")
        assert_allclose(execute("global_lp_pool", x, p=p), [[[scale]]], rtol=1e-15)
        assert_allclose(execute("global_lp_pool_bp", x, line(3), p=p), line(0, -3), rtol=1e-15)


def test_the_gradient_of_global_max_pool_goes_to_the_first_of_equals():
    assert_array_equal(execute("global_max_pool_bp", line(1, 4, 4), line(5)), line(0, 5, 0))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 0), (0, 3, 4)])
def test_global_pools_of_no_axes_or_elements(shape):
    x = np.full(shape, -2, "f4")
    for op, options, of_nothing, of_one in [
        ("global_max_pool", {}, -np.inf, -2),
        ("global_average_pool", {}, np.nan, -2),
        ("global_lp_pool", {"p": 3}, 0, 2),
    ]:
        y = execute(op, x, **options)
        assert_array_equal(y, np.full(y.shape, of_one if x.size else of_nothing))
        assert_array_equal(execute(f"{op}_bp", x, y, **options), x, strict=True)


def test_the_gradient_of_max_unpool_matches_pytorch():
    window = {"kernel_shape": (2, 2), "strides": (2, 2)}
    image = np.random.default_rng(0).normal(size=(2, 3, 4, 6))
    assert_matches_pytorch(
        "max_unpool",
        lambda x, indices, _: functional().max_unpool2d(x, indices % 24, 2),
        (2, 3, 2, 3),
        execute("max_pool_indices", image, **window),
        None,
        **window,
    )


def test_an_element_that_unpooling_overwrites_has_no_gradient():
    dx = execute("max_unpool_bp", line(5, 6), [[[1, 1]]], None, line(1, 2, 4), kernel_shape=2)
    assert_array_equal(dx, line(0, 2))


@pytest.mark.parametrize("seed", range(8))
def test_results_do_not_depend_on_how_the_windows_are_cut_into_pieces(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, window = random_pooling(rng, 22, dilated_since=0)
    x, window = x[:, :2].round(), {name: window[name] for name in window.keys() - {"opset"}}
    window["ceil_mode"] = bool(window.get("ceil_mode"))
    if "pads" in window:
        window["pads"] = [2 * pad for pad in window["pads"]]
    g = rng.normal(size=execute("max_pool", x, **window).shape)
    calls = [("max_pool_indices", x), ("lp_pool", x), ("max_pool_bp", x, g), ("lp_pool_bp", x, g)]
    whole = [execute(*call, kernel="portable", **window) for call in calls]
    monkeypatch.setattr("opsreg.kernels.portable.pieces.SCRATCH_BYTES", 100 * x.size)
    for call, expected in zip(calls, whole, strict=True):
        assert_allclose(execute(*call, kernel="portable", **window), expected, atol=1e-5)


def test_global_and_long_windows_match_pytorch():
    peers, shape = functional(), (2, 3, 4, 5)
    assert_matches_pytorch("global_max_pool", lambda x: peers.adaptive_max_pool2d(x, 1), shape)
    assert_matches_pytorch("global_average_pool", lambda x: peers.adaptive_avg_pool2d(x, 1), shape)
    window = {"kernel_shape": 40, "strides": 7, "pads": (9, 9)}
    assert_matches_pytorch(
        "max_pool", lambda x: peers.max_pool1d(x, 40, 7, 9), (2, 2, 60), **window
    )
    assert_matches_pytorch(
        "average_pool", lambda x: peers.avg_pool1d(x, 40, 7, 9, False, False), (2, 2, 60), **window
    )


def test_ceil_modes_overhang_is_never_counted():
    window = {"kernel_shape": 3, "strides": 2, "pads": (1, 1), "ceil_mode": True}
    y = execute("average_pool", line(2, 4, 6, 8, 10, 12), count_include_pad=True, **window)
    assert_array_equal(y, line(2, 6, 10, 6))
    # Nor without pads, as in PyTorch and ONNX Runtime. One of onnx's node cases counts it there.
    window["pads"] = ()
    y = execute("average_pool", line(2, 4, 6, 8), count_include_pad=True, **window)
    assert_array_equal(y, line(4, 7))


def test_ceil_mode_starts_no_window_in_the_padding():
    y = execute(
        "max_pool", line(1, 2, 3, 4), kernel_shape=2, strides=2, pads=(0, 1), ceil_mode=True
    )
    assert_array_equal(y, line(2, 4))


def test_ceil_mode_does_nothing_to_valid_padding():
    """The specification's two formulas for VALID are equal. ONNX Runtime adds a window."""
    y = execute(
        "max_pool", line(1, 2, 3), kernel_shape=2, strides=2, auto_pad="VALID", ceil_mode=True
    )
    assert_array_equal(y, line(2))


def test_padding_never_wins_and_nan_always_does():
    x, window = line(-np.inf, -3, np.nan, 5), {"kernel_shape": 2, "pads": (2, 1)}
    assert_array_equal(
        execute("max_pool", x, **window), line(-np.inf, -np.inf, -3, np.nan, np.nan, 5)
    )
    assert_array_equal(execute("max_pool_indices", x, **window), [[[-1, 0, 1, 2, 2, 3]]])
    assert_array_equal(
        execute("max_pool_bp", x, line(1, 2, 4, 8, 16, 32), **window), line(2, 4, 24, 32)
    )
    assert_array_equal(execute("global_max_pool", x), line(np.nan))


def test_sums_and_powers_neither_stall_nor_overflow():
    x = np.full((1, 1, 5000), 100, "f2")
    assert execute("global_average_pool", x) == execute("average_pool", x, kernel_shape=5000) == 100
    for scale in (1e-200, 1e200):
        x = line(3, -4, dtype="f8") * scale
        assert_allclose(execute("lp_pool", x, kernel_shape=2), [[[5 * scale]]], rtol=1e-15)
        assert_allclose(execute("global_lp_pool", x), [[[5 * scale]]], rtol=1e-15)


def test_unpooling_undoes_pooling_of_a_size_that_the_stride_does_not_divide():
    x, window = np.array([[[1.0, 2, 4, 3, 0], [6, 5, 7, 8, 0]]]), {"kernel_shape": 2, "strides": 2}
    pooled = [execute(op, x, **window) for op in ("max_pool", "max_pool_indices")]
    y = execute("max_unpool", *pooled, x.shape, **window)
    assert_array_equal(y, [[[0, 2, 4, 0, 0], [6, 0, 0, 8, 0]]])


def test_unpooling_keeps_the_last_of_a_repeated_index_and_refuses_one_out_of_range():
    assert_array_equal(execute("max_unpool", line(5, 6), [[[1, 1]]], kernel_shape=2), line(0, 6, 0))
    for index in (-1, 3):
        with pytest.raises(OpError, match=f"indices from 0 to 2.*got {index}"):
            execute("max_unpool", line(5, 6), [[[1, index]]], kernel_shape=2)
