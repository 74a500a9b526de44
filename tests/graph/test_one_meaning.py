"""A program means the same op by op, as a definition and in a Session, at any size."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from opsreg.kernels.cpu.fusion.cache_tiles import LARGEST_TILE, TILE_ELEMENTS
from opsreg.kernels.cpu.threads.pool import CHUNK_ELEMENTS
from scipy.special import softmax

import opsreg
from opsreg import Session, ops
from opsreg.dispatch.plan import SMALL_CALL
from opsreg.formula import floor, where
from opsreg.graph import Builder, gradients
from tests.helpers import slow
from tests.programs import NUMPY, matrices, random_program

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [
    np.dtype("float32"),
    np.dtype("float16"),
    np.dtype("float32"),
    BFLOAT16,
    np.dtype("float64"),
]
SHAPES = [(SMALL_CALL // 32, 32), (SMALL_CALL // 32 + 1, 32), (TILE_ELEMENTS // 20, 37)]
LARGE_SHAPES = [(3, CHUNK_ELEMENTS + 5), (LARGEST_TILE // 500, 700), (2 * CHUNK_ELEMENTS + 3, 3)]


def check_program(seed, shapes, registry):
    dtype = DTYPES[seed % len(DTYPES)]
    program = random_program(seed, dtype)
    defined = opsreg.define(lambda x, y: program(ops, x, y), name="program", registry=registry)
    g = Builder()
    z = program(ops, *(g.input(name, ("rows", "columns"), dtype) for name in "xy"))
    graph = gradients(g.build(z=z), "z", ["x", "y"])
    session, unfused = Session(graph), Session(graph, optimize=False)
    for shape in shapes:
        x, y = matrices(shape, dtype, seed)
        with np.errstate(over="ignore"):
            expected = program(NUMPY, x, y)
        fused, plain = session.run({"x": x, "y": y}), unfused.run({"x": x, "y": y})
        for z in (program(ops, x, y), defined(x, y), fused["z"]):
            assert_array_equal(z.astype(float), expected.astype(float))
        slopes = opsreg.execute("program_bp", x, y, np.ones_like(expected), registry=registry)
        for name, of_definition in zip(("x.grad", "y.grad"), slopes, strict=True):
            assert_close_gradient(of_definition, plain[name])
            assert_close_gradient(fused[name], plain[name])


def assert_close_gradient(actual, expected):
    """Terms that cancel leave a few roundings of the largest. Op by op, 16 bits may overflow."""
    error = 8 * float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = actual.astype(float), expected.astype(float)
    kept = np.isfinite(expected)
    largest = abs(expected[kept]).max(initial=1)
    assert_allclose(actual[kept], expected[kept], rtol=error, atol=error * largest)


@pytest.mark.parametrize("seed", [0, 1, 2, *slow(3, 4)])
def test_random_programs(seed, registry):
    check_program(seed, SHAPES, registry)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 21))
def test_more_random_programs_past_every_threshold(seed, registry):
    check_program(seed, [*SHAPES, LARGE_SHAPES[seed % len(LARGE_SHAPES)]], registry)


@pytest.fixture(params=["portable", "cpu"])
def fused(request, registry):
    """Runs a function of arrays as a definition, on one backend."""

    def run(function, *arrays):
        op = opsreg.define(function, name="fused", registry=registry, replace=True)
        return op(*arrays, kernel=request.param)

    return run


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_product_is_rounded_before_it_is_subtracted(fused):
    x, y = normal(2, 100)
    assert not fused(lambda x, y, product: x * y - product, x, y, x * y).any()


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_a_users_formula_rounds_each_step(kernel, registry):
    @opsreg.elementwise(registry=registry)
    def steps(x, y, product):
        return x * y - product, floor(x * 10) / 10, where(x <= 0.3, x * 2 + 1, 0)

    x, y = np.float32([0.7, 0.3, 1.1]), np.float32([3.3, 0.1, 7.7])
    expected = [0, 0, 0], np.floor(x * 10) / 10, np.where(x <= 0.3, x * 2 + 1, 0)
    assert_array_equal(steps(x, y, x * y, kernel=kernel), expected)


def test_the_distance_from_a_point_to_itself_is_zero(fused):
    def distances(x, y):
        own, other = (ops.reduce_sum(each * each, axes=(-1,)) for each in (x, y))
        return ops.sqrt(own[:, None] + other - 2 * ops.reduce_sum(x[:, None] * y, axes=(-1,)))

    assert not fused(distances, normal(20, 16), normal(20, 16)).diagonal().any()


def test_a_softmax_of_scaled_scores_stays_finite(fused):
    x = normal(8, 64) * 1e10
    x[3] = np.finfo(np.float32).min
    y = fused(lambda x: ops.softmax(x * 0.3), x)
    assert_allclose(y, softmax((x * np.float32(0.3)).astype(float), axis=1), atol=1e-6)


def test_the_log_of_a_sum_near_1_keeps_its_digits(fused):
    y = fused(lambda x: ops.log(ops.reduce_sum(x)), np.float32([1, 2**-30]))
    assert_allclose(y, np.log1p(2**-30), rtol=1e-6)


def test_an_overflow_of_float16_is_seen(fused):
    x = np.float16([40000, 1])
    y = fused(lambda x: ops.select(ops.isinf(x + x), 60000, x + x), x)
    assert y.tolist() == [60000, 2]


def test_a_result_is_the_value_that_later_steps_saw(fused):
    x, y = normal(2, 100).astype(np.float16)
    product, rest = fused(lambda x, y: (x * y, x * y - x), x, y)
    assert_array_equal(rest, product - x)


def test_a_square_that_some_use_sees_as_infinite_is_infinite_to_all(fused):
    def share(x):
        squares = x * x
        return 1 / squares + 1 / ops.sqrt(ops.reduce_sum(squares, keepdims=True))

    assert fused(share, np.float32([1e30, 1e30])).tolist() == [0, 0]


@pytest.mark.parametrize("root", [lambda v: 1 / ops.sqrt(v), lambda v: v**-0.5])
@pytest.mark.parametrize(("dtype", "size"), [("float16", 3e4), ("float32", 1e30)])
def test_a_spelt_out_norm_keeps_its_range(fused, root, dtype, size):
    def norm(x):
        d = x - ops.reduce_mean(x, axes=(-1,), keepdims=True)
        return d * root(ops.reduce_mean(d * d, axes=(-1,), keepdims=True) + 1e-8)

    x = np.array([[size, -size] * 4], dtype)
    assert_allclose(fused(norm, x), np.sign(x), rtol=1e-3)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize("size", [1, 1e5])
def test_fused_attention_takes_masks_and_large_scores_as_written(mask, size):
    q, k, v = normal(3, 1, 2, 300, 8)
    bias = np.where(normal(300, 300) > 0, np.float32(mask), np.float32(0))
    bias[7] = mask
    g = Builder()
    scores = g.input("q", q.shape) @ g.input("k", k.mT.shape) * 0.3 + bias
    graph, feeds = g.build(y=g.softmax(scores) @ v), {"q": q * size, "k": k.mT * size}
    expected = Session(graph, optimize=False).run(feeds)["y"]
    assert_allclose(Session(graph).run(feeds)["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "quotient",
    [
        lambda x, y: x / y,
        lambda x, y: x / 300,
        lambda x, y: 7 / y,
        lambda x, y: np.int64([7, -7]) / y,
        lambda x, y: (x > 0) / y,
        lambda x, y: x / y.astype("float32"),
        lambda x, y: x // y,
        lambda x, y: 7 // y,
    ],
)
def test_operators_divide_integers_as_numpy_does(quotient, registry):
    x, y = np.int8([7, -7]), np.int8([2, 2])
    defined = opsreg.define(quotient, name="quotient", dtypes=["int8"], registry=registry)
    g = Builder()
    graph = g.build(z=quotient(g.input("x", (2,), "int8"), g.input("y", (2,), "int8")))
    for z in (defined(x, y), Session(graph).run({"x": x, "y": y})["z"]):
        assert_array_equal(z, quotient(x, y), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_division_is_true_where_the_dtype_is_not_known_yet(dtype):
    g = Builder()
    shape = g.input("shape", (None,), "int64")
    x, y = (g.reshape(g.input(name, (2,), dtype), shape) for name in "xy")
    feeds = {"x": [7, -7], "y": [2, 2], "shape": [1, 2]}
    assert Session(g.build(z=x / y)).run(feeds)["z"].tolist() == [[3.5, -3.5]]
