"""The tuned product of 8-bit codes, against int64 sums."""

import itertools

import numpy as np
import pytest
from opsreg.kernels.cpu.product import integer_gemm

import opsreg
from opsreg.graph import Builder

PAIRS = list(itertools.product(["uint8", "int8"], repeat=2))


def codes(dtype, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def exact(x, y, x_zero=None, y_zero=None):
    a, b = x.astype(np.int64), y.astype(np.int64)
    if x_zero is not None:
        a -= x_zero[:, None] if x_zero.ndim == 1 and x_zero.size > 1 else x_zero
    return a @ (b if y_zero is None else b - y_zero)


def check(dots, *operands):
    z = opsreg.execute("matmul_integer", *operands, kernel="cpu", registry=dots)
    np.testing.assert_array_equal(z, exact(*operands).astype(np.int32), strict=True)


def test_sizes_across_tiles_panels_and_blocks(dots):
    sizes = itertools.product([1, 2, 5, 6, 9, 103], [1, 2, 3, 4, 33, 130], [8, 17, 64, 131])
    for (rows, depth, columns), (a, b) in zip(sizes, itertools.cycle([*PAIRS, PAIRS[1]])):
        x, y = codes(a, rows, depth), codes(b, depth, columns, seed=1)
        check(dots, x, y, codes(a, rows, seed=2), codes(b, columns, seed=3))


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_every_form_of_zero_point(dots, a, b):
    x, y = codes(a, 2, 7, 37), codes(b, 37, 19, seed=1)
    by_row = [codes(a, *shape, seed=2) for shape in [(), (1,), (7,), (2, 7, 1), (2, 1, 1)]]
    by_column = [codes(b, *shape, seed=3) for shape in [(), (1,), (19,), (1, 19)]]
    for zero_points in itertools.product([None, *by_row], [None, *by_column]):
        check(dots, x, y, *zero_points)


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_extreme_codes_do_not_saturate(dots, a, b):
    """The largest of these sums only just fits in int32."""
    depth = 33_025
    (low_a, high_a), (low_b, high_b) = ((np.iinfo(t).min, np.iinfo(t).max) for t in (a, b))
    x = np.array([low_a, low_a, high_a, high_a], a)[:, None].repeat(depth, 1)
    y = np.array([low_b, low_b, high_b, high_b] * 2, b)[None].repeat(depth, 0)
    check(dots, x, y, None, None)
    check(dots, x, y, np.array([low_a, high_a] * 2, a), np.array([low_b, high_b] * 4, b))


def test_strides_and_a_vector(dots):
    x, y = codes("int8", 14, 40)[::-2, ::2], codes("uint8", 19, 40).T[::-2]
    check(dots, x, y, codes("int8", 14)[::2], codes("uint8", 19)[::-1])
    check(dots, x[0], y, codes("int8"), None)
    check(dots, np.broadcast_to(x[0], (3, 20)), y, None, None)


@pytest.mark.parametrize("step", [1, 2])
def test_only_the_output_is_written(dots, step):
    x, y = codes("uint8", 7, 9), codes("int8", 9, 21)
    room = np.full((9, 21 * step), -1, np.int32)
    expected = room.copy()
    expected[1:-1, ::step] = exact(x, y)
    out = room[1:-1, ::step]
    opsreg.execute("matmul_integer", x, y, out=out, kernel="cpu", registry=dots)
    np.testing.assert_array_equal(room, expected)


def test_a_weight_is_packed_once(dots, monkeypatch):
    jobs, job = [], integer_gemm.job_for
    monkeypatch.setattr(integer_gemm, "job_for", lambda *a: jobs.append(a[0]) or job(*a))
    y, g = codes("int8", 301, 200), Builder(registry=dots)
    session = opsreg.Session(g.build(z=g.matmul_integer(g.input("x", (None, 301), "uint8"), y)))
    for rows in (3, 150, 3):
        x = codes("uint8", rows, 301, seed=rows)
        np.testing.assert_array_equal(session.run({"x": x})["z"], exact(x, y))
    assert jobs.count(integer_gemm.emit_panels) == 1


@pytest.mark.parametrize(
    ("x", "y"), [((3, 5), (2, 5, 9)), ((3, 5), (5,)), ((3, 0), (0, 9)), ((0, 5), (5, 9))]
)
def test_other_shapes_give_way(x, y):
    x, y = codes("uint8", *x), codes("int8", *y)
    np.testing.assert_array_equal(opsreg.execute("matmul_integer", x, y), exact(x, y))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_requantized_products(dots, dtype):
    """The scales are powers of two, so that the expected values are exact, and some are ties."""
    for rows, depth, columns in [(1, 3, 8), (9, 2, 21), (96, 5, 64), (199, 34, 131)]:
        x, y = codes(dtype, rows, depth), codes("int8", depth, columns, seed=1)
        x_zero, y_zero, z_zero = codes(dtype, rows), codes("int8", columns), np.array(7, dtype)
        x_scale, y_scale = (2 ** -(np.arange(n, dtype="f4") % 7) for n in (rows, columns))
        operands = x, x_scale, x_zero, y, y_scale, y_zero, np.array(8, "f4"), z_zero
        z = opsreg.execute("quantized_matmul", *operands, kernel="cpu", registry=dots)
        steps = np.rint(exact(x, y, x_zero, y_zero) * x_scale[:, None] * y_scale / 8) + 7
        expected = steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        np.testing.assert_array_equal(z, expected, strict=True)


@pytest.mark.parametrize("scale", [0.37, -0.37, 0, np.inf, np.nan])
def test_any_scale_gives_the_portable_kernels_codes(scale):
    x, y, one = codes("int8", 2, 5, 3), codes("uint8", 3, 40) // 64, np.array(0.3, "f4")
    operands = x, one, codes("int8"), y, one, y[0], np.array(scale, "f4"), np.array(-3, "int8")
    tuned, portable = (
        opsreg.execute("quantized_matmul", *operands, kernel=name) for name in ("cpu", "portable")
    )
    np.testing.assert_array_equal(tuned, portable, strict=True)


@pytest.mark.parametrize("kernel", [None, "portable"])
@pytest.mark.parametrize("size", [7, 40_001])
def test_dynamic_quantization_rounds_every_step_to_float32(kernel, size):
    """Multiples of half a step fall on ties, where any further digit would change the code."""
    for step in np.random.default_rng(0).uniform(1e-3, 9, 12).astype("f4"):
        x = (np.arange(size, dtype="f4") * 85 % 511 - 101) / 2 * step
        scale = (x.max() - x.min()) / np.float32(255)
        zero_point = np.rint(-x.min() / scale)
        expected = (np.rint(x / scale) + zero_point).clip(0, 255), scale, zero_point
        results = opsreg.execute("dynamic_quantize_linear", x, kernel=kernel)
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, value)


def test_a_session_requantizes_in_the_epilogue():
    g, scale, zero = Builder(), np.float32(0.02), np.uint8(7)
    y = g.input("x", ("N", 16, 20, 20), "uint8")
    for group in (1, 16):
        filters = codes("int8", 16, 16 // group, 3, 3) // 16, np.full(16, scale), np.int8(0)
        bias = np.arange(16, dtype="i4")
        y = g.quantized_conv(y, scale, zero, *filters, scale * 3, zero, bias, group=group)
    y = g.quantized_matmul(
        y, scale, zero, codes("int8", 16, 32), scale, np.int8(0), scale * 9, zero
    )
    graph, feeds = g.build(y=y), {"x": codes("uint8", 2, 16, 20, 20)}
    session = opsreg.Session(graph)
    expected = opsreg.Session(graph, optimize=False).run(feeds)["y"]
    np.testing.assert_array_equal(session.run(feeds)["y"], expected, strict=True)
    assert len(session.profile(feeds)) == 3
