"""The tuned float32 product, convolution and pooling, against plain float64 sums."""

import itertools
import tracemalloc

import numpy as np
import pytest

import opsreg
from opsreg.graph import Builder


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(actual, exact, terms):
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=1e-6 * (terms + 8))


@pytest.fixture(params=[32, 64], ids=["256-bit", "512-bit"])
def registry(request, monkeypatch):
    """Plans for either width of panel, whatever this CPU has."""
    monkeypatch.setattr("opsreg.kernels.cpu.product.register_bytes", lambda: request.param)
    return opsreg.Registry()


def test_matmul_across_tiles_panels_and_blocks(registry):
    for rows, depth, columns in itertools.product(
        [1, 2, 6, 7, 139], [1, 5, 257, 600], [8, 33, 130]
    ):
        x, y = normal(rows, depth), normal(depth, columns, seed=1)
        z = opsreg.execute("matmul", x, y, kernel="cpu", registry=registry)
        assert_near(z, x.astype(float) @ y, depth)
        by_columns = opsreg.execute("matmul", x, y.copy("F"), kernel="cpu", registry=registry)
        assert_near(by_columns, x.astype(float) @ y, depth)
        g = Builder(registry=registry)
        in_panels = opsreg.Session(g.build(z=g.input("x", (None, depth)) @ y)).run({"x": x})["z"]
        assert_near(in_panels, x.astype(float) @ y, depth)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (normal(3, 7, 20), normal(20, 19)),
        (normal(7, 20), normal(3, 20, 19)),
        (normal(2, 1, 7, 20), normal(3, 20, 19)),
        (normal(2, 7, 3, 20).transpose(0, 2, 1, 3), normal(2, 19, 3, 20).transpose(0, 2, 3, 1)),
        (normal(14, 40)[::-2, ::2], normal(40, 19)[::-2]),
        (np.broadcast_to(normal(20), (7, 20)), np.broadcast_to(normal(20, 1), (20, 19))),
    ],
)
@pytest.mark.parametrize(("flip_x", "flip_y"), list(itertools.product([False, True], repeat=2)))
def test_matmul_batches_strides_and_flags(x, y, flip_x, flip_y):
    given = x.mT.copy() if flip_x else x, y.mT.copy() if flip_y else y
    flags = {"transpose_x": flip_x, "transpose_y": flip_y}
    z = opsreg.execute("matmul", *given, alpha=-0.5, kernel="cpu", **flags)
    assert_near(z, -0.5 * (x.astype(float) @ y), 20)


def test_a_nan_reaches_only_its_own_row_and_column():
    x, y = normal(7, 9), normal(9, 17)
    x[6, 8], y[0, 16] = np.nan, np.inf
    finite = np.isfinite(opsreg.execute("matmul", x, y, kernel="cpu"))
    assert finite[:6, :16].all()
    assert not (finite[6].any() or finite[:, 16].any())


def test_matmul_has_the_same_bits_on_any_number_of_threads(monkeypatch):
    x, y, results = normal(300, 300), normal(300, 300, seed=1), []
    for count in (1, 3):
        monkeypatch.setattr("opsreg.core.threads.count", count)
        results.append(opsreg.execute("matmul", x, y, kernel="cpu"))
    np.testing.assert_array_equal(*results)


def taps_of(x, kernel, strides, dilations, pads, fill):
    """(batch, channels, *kernel, *counts), by plain slicing."""
    rank = len(kernel)
    widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    x = np.pad(x.astype(float), widths, constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    views = views[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    return np.moveaxis(views, range(-rank, 0), range(2, 2 + rank))


def random_windows(random):
    rank = random.integers(1, 3)
    kernel, strides, dilations = (random.integers(1, top, rank).tolist() for top in (5, 5, 3))
    image = [(k - 1) * d + random.integers(1, 30) for k, d in zip(kernel, dilations, strict=True)]
    pads = [random.integers(0, k) * random.integers(0, 2) for k in kernel * 2]
    return image, kernel, {"strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize("seed", range(40))
def test_conv_and_its_transpose(seed, registry):
    random = np.random.default_rng(seed)
    image, kernel, sliding = random_windows(random)
    group, taken, made = (int(random.choice(each)) for each in ([1, 3], [1, 4, 30], [1, 2, 9]))
    x, weights = normal(2, group * taken, *image), normal(group * made, taken, *kernel, seed=1)
    bias = normal(group * made) if seed % 2 else None
    options = {"group": group, "kernel": "cpu", "registry": registry, **sliding}
    taps = taps_of(x, kernel, **sliding, fill=0)
    exact = weights.reshape(group, made, -1) @ taps.reshape(2, group, weights[0].size, -1)
    exact = exact.reshape(2, group * made, *taps.shape[-len(kernel) :])
    shifted = exact if bias is None else (exact.T + bias[:, None]).T
    assert_near(opsreg.execute("conv", x, weights, bias, **options), shifted, weights[0].size)

    # The transpose is the adjoint: <conv(x), g> = <x, conv_transpose(g)>.
    g = normal(*exact.shape, seed=2)
    full = opsreg.infer("conv_transpose", g, weights, group=group, **sliding | {"pads": ()}).shape
    cut = np.add(*np.reshape(sliding["pads"], (2, -1)))
    spread = opsreg.execute(
        "conv_transpose", g, weights, output_padding=np.array(image) - full[2:] + cut, **options
    )
    assert np.vdot(x.astype(float), spread) == pytest.approx(np.vdot(exact, g), abs=1e-2)


@pytest.mark.parametrize("seed", range(25))
def test_pooling(seed):
    image, kernel, sliding = random_windows(np.random.default_rng(seed))
    x, axes = normal(2, 3, *image), tuple(range(2, 2 + len(kernel)))
    x.flat[seed % x.size] = np.nan
    options = {"kernel_shape": kernel, "kernel": "cpu", **sliding}
    largest = taps_of(x, kernel, **sliding, fill=-np.inf).max(axes)
    np.testing.assert_array_equal(opsreg.execute("max_pool", x, **options), largest)
    sums, counts = (taps_of(a, kernel, **sliding, fill=0).sum(axes) for a in (x, np.ones_like(x)))
    with np.errstate(invalid="ignore"):
        assert_near(opsreg.execute("average_pool", x, **options), sums / counts, 1)


@pytest.mark.parametrize("image", [(8,), (8, 2)])
def test_the_gaps_of_a_wide_dilation_take_no_memory(image):
    gap, rest = 1_000_000, len(image) - 1
    x = np.arange(4 * np.prod(image), dtype=np.float32).reshape(1, 4, *image)
    weights = np.ones((1, 4, 3) + (1,) * rest, np.float32)
    window = {"dilations": (gap,) + (1,) * rest, "pads": ((gap,) + (0,) * rest) * 2}
    opsreg.execute("conv", x, weights, kernel="cpu", **window)  # compiles
    tracemalloc.start()
    y = opsreg.execute("conv", x, weights, kernel="cpu", **window)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(y, x.sum(axis=1, keepdims=True))
    assert peak < gap
