"""PReLU and its relatives: kinks, slopes' shapes, and the faults that other libraries shipped."""

import numpy as np
import pytest

from opsreg import execute
from tests.helpers import FLOATS, assert_same, normal, on_both_kernels, refused


def assert_all(results, *expected):
    for result, values in zip(results, expected, strict=True):
        assert_same(result, np.array(values, float))


@on_both_kernels
@pytest.mark.parametrize(
    ("name", "attributes", "kinks", "slopes"),
    [
        ("lrelu", {"alpha": 0.5}, [0, -0.0], [1, 1]),
        ("elu", {"alpha": 0.5}, [0, -0.0], [0.5, 0.5]),
        ("selu", {}, [0], [1.7580993]),
        ("celu", {"alpha": 2}, [0], [1]),
        ("relu", {}, [0], [0]),
        ("relu", {"cutoff": 0.1}, [0.05, 0.1, 0.2], [0, 0, 1]),
        ("relu6", {}, [0, 6], [0, 0]),
        ("relu6", {"cutoff": -1}, [-1, -0.5], [0, 1]),
        ("thresholdedrelu", {"theta": 0.1}, [0.1], [0]),
        ("hardsigmoid", {}, [-2.5, 2.5], [0.2, 0.2]),
        ("hardtanh", {}, [-1, 1], [1, 1]),
        ("hardswish", {}, [-3, 3], [0, 1]),
        ("rectifiedtanh", {}, [0], [0]),
        ("rationaltanh", {}, [0], [1.1439333]),
        ("softsign", {}, [0], [1]),
        ("softplus", {}, [0], [0.5]),
    ],
)
def test_slopes_at_kinks(name, attributes, kinks, slopes, kernel):
    x = np.float32(kinks)
    dx = execute(f"{name}_bp", x, np.ones_like(x), kernel=kernel, **attributes)
    np.testing.assert_allclose(dx, slopes, rtol=3e-7)


@on_both_kernels
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shared_axes", "aligned"),
    [((), (3, 4, 5)), ((2, 3), (3, 1, 1)), ((0,), (3, 4, 1)), ((-1, 2, 1), (1, 1, 5))],
)
def test_prelu_and_its_gradient(shared_axes, aligned, dtype, kernel):
    # Small whole numbers keep every product and sum exact, even in bfloat16.
    rng = np.random.default_rng(0)
    x, g = rng.integers(-2, 3, (2, 2, 3, 4, 5)).astype(float)
    alpha = rng.integers(-4, 5, aligned) / 2
    axes = (0, *(axis for axis, size in enumerate(aligned, 1) if size == 1))
    inputs = [each.astype(dtype) for each in (x, alpha.ravel(), g)]
    y = execute("prelu", *inputs[:2], shared_axes=shared_axes, kernel=kernel)
    dx, dalpha = execute("prelu_bp", *inputs, i_args=shared_axes, kernel=kernel)
    assert_same(y, (np.maximum(x, 0) + alpha * np.minimum(x, 0)).astype(dtype))
    assert_same(dx, (g * (x >= 0) + g * alpha * (x < 0)).astype(dtype))
    assert_same(dalpha, (g * np.minimum(x, 0)).sum(axes).ravel().astype(dtype))


@on_both_kernels
@pytest.mark.parametrize("shape", [(2, 1, 300, 300), (2,) * 17])
def test_prelu_bp_has_no_limit_on_size_or_rank(shape, kernel):
    x, g = np.full(shape, -1, "float32"), np.full(shape, 0.1, "float32")
    axes = range(1, len(shape))
    _, dalpha = execute("prelu_bp", x, np.float32([2]), g, shared_axes=axes, kernel=kernel)
    np.testing.assert_allclose(dalpha, [-0.1 * x.size], rtol=2e-7)


def test_prelu_of_empty_arrays():
    x = np.zeros((2, 0))
    assert_all(execute("prelu_bp", x, np.zeros(0), x), x, [])
    assert_all(execute("prelu_bp", x.T, np.ones(2), x.T), x.T, [0, 0])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_prelu_needs_a_batch_axis(shape):
    with refused("prelu: x", "rank 2 or more", f"rank {len(shape)}"):
        execute("prelu", np.ones(shape), 0.5)


def test_a_shifted_axis_is_shown_as_given_and_as_used():
    with refused("shared_axes", "from 1 to 2", "-2 (axis 0"):
        execute("prelu", np.ones((2, 3, 4)), np.ones(3), shared_axes=[-2])


@on_both_kernels
def test_alpha_is_reshaped_in_c_order_whatever_its_memory_order(kernel):
    alpha = np.asfortranarray(np.arange(6.0).reshape(3, 2))
    x = -np.ones((1, 2, 3))
    g = np.arange(6.0).reshape(x.shape)
    assert_same(execute("prelu", x, alpha, kernel=kernel), -g)
    assert_all(
        execute("prelu_bp", x, alpha, g, kernel=kernel), g * g, [[0, -1], [-2, -3], [-4, -5]]
    )


def test_prelu_bp_checks_the_shape_of_g():
    with refused("prelu_bp: g", "(2, 3)", "(3, 2)"):
        execute("prelu_bp", np.ones((2, 3)), np.ones(3), np.ones((3, 2)))


@on_both_kernels
def test_prelu_bp_can_overwrite_x_and_alpha(kernel):
    x, alpha = np.array([[-1.0, 2], [-3, -4]]), np.array([0.5, -2])
    execute("prelu_bp", x, alpha, np.ones((2, 2)), out=(x, alpha), kernel=kernel)
    assert_all((x, alpha), [[0.5, 1], [0.5, -2]], [-4, -4])


@pytest.mark.parametrize(
    ("x", "alpha", "y", "dx"),
    [
        ("int32", "bfloat16", "bfloat16", "bfloat16"),
        ("int64", "float32", "float32", "float32"),
        ("float16", "float64", "float64", "float16"),
        ("float16", "bfloat16", "float32", "float16"),
    ],
)
def test_prelu_dtypes(x, alpha, y, dx):
    inputs = np.array([[-3, 2]], x), np.array([0.5, 0.5], alpha)
    assert_same(execute("prelu", *inputs), np.array([[-1.5, 2]], y))
    gradients = execute("prelu_bp", *inputs, np.ones((1, 2), y))
    assert_same(gradients[0], np.array([[0.5, 1]], dx))
    assert_same(gradients[1], np.array([-3, 0], alpha))


@on_both_kernels
@pytest.mark.parametrize(
    ("x", "slope", "g", "y", "dx", "dslope"),
    [
        pytest.param(
            [[[-1, 2], [-3, -4]]],
            [[0.5], [-2]],
            [[[1, 2], [3, 4]]],
            [[[-0.5, 2], [6, 8]]],
            [[[0.5, 2], [-6, -8]]],
            [[-1], [-25]],
            id="last axis shared",
        ),
        pytest.param(-8, [0.25], 1, -2, 0.25, [-8], id="0-d"),
        pytest.param(
            np.array([[-1.0, 2], [-3, -4]]).T,
            [0.5, -2],
            [[1, 2], [3, 4]],
            [[-0.5, 6], [2, 8]],
            [[0.5, -4], [3, -8]],
            [-1, -22],
            id="transposed",
        ),
        pytest.param(
            [-2, 6, -1],
            [0.25],
            np.broadcast_to(1.0, 3),
            [-0.5, 6, -0.25],
            [0.25, 1, 0.25],
            [-3],
            id="broadcast g",
        ),
    ],
)
def test_prelu_broadcast(x, slope, g, y, dx, dslope, kernel):
    x = np.asarray(x, float)
    assert_all([execute("prelu_broadcast", x, slope, kernel=kernel)], y)
    assert_all(execute("prelu_broadcast_bp", x, slope, g, kernel=kernel), dx, dslope)


@pytest.mark.parametrize(
    ("name", "attributes"), [("prelu", {"shared_axes": (2, 3)}), ("prelu_broadcast", {})]
)
def test_one_slope_serves_any_spatial_size(name, attributes):
    for shape in [(1, 2, 2, 3), (1, 2, 4, 1)]:
        y = execute(name, -np.ones(shape), [[[2]], [[3]]], **attributes)
        assert_same(y, np.broadcast_to([[[-2.0]], [[-3.0]]], shape))
    with refused("(2, 1, 3)", "(1, 2, 4, 1)"):
        execute(name, np.ones((1, 2, 4, 1)), np.ones((2, 1, 3)), **attributes)


@on_both_kernels
@pytest.mark.parametrize(("alpha", "y"), [(-0.5, 2), (0, 0), (0.25, -1)])
def test_lrelu_in_place_with_any_sign_of_alpha(alpha, y, kernel):
    x, g = np.array([-4.0, 2]), np.ones(2)
    execute("lrelu_bp", x, g, alpha=alpha, out=g, kernel=kernel)
    execute("lrelu", x, alpha=alpha, out=x, kernel=kernel)
    assert_all((x, g), [y, 2], [alpha, 1])


@on_both_kernels
def test_elu_keeps_its_gradient_far_below_zero(kernel):
    assert_all([execute("elu", [-50, 800], kernel=kernel)], [-1, 800])
    dx = execute("elu_bp", [-50, 800], [1, 1], kernel=kernel)
    np.testing.assert_allclose(dx, [1.9287498479639178e-22, 1], rtol=1e-15)


@on_both_kernels
@pytest.mark.parametrize("dtype", FLOATS)
def test_leakyreluderivative_is_the_slope_and_defaults_to_a_hundredth(dtype, kernel):
    slope = execute("leakyreluderivative", np.array([-2, 0, 3, np.nan], dtype), kernel=kernel)
    assert_same(slope.astype(float), np.array([0.01, 1, 1, np.nan], dtype).astype(float))


def test_leakyreluderivative_takes_nothing_that_it_would_ignore():
    with refused("inputs", "expected 1", "got 2"):
        execute("leakyreluderivative", [1.0], [1.0])
    with refused("t_args", "at most 1"):
        execute("leakyreluderivative", [1.0], t_args=[0.1, 0.2])


@pytest.mark.parametrize("dtype", FLOATS)
def test_crelu(dtype):
    x, g = np.array([[-2, 0, 3]], dtype), np.array([[1, 2, 3, 4, 5, 6]], dtype)
    assert_same(execute("crelu", x), np.array([[0, 0, 3, 2, 0, 0]], dtype))
    assert_same(execute("crelu_bp", x, g), np.array([[-4, 0, 3]], dtype))
    assert np.isnan(execute("crelu", np.array([np.nan], dtype)).astype(float)).all()


@on_both_kernels
def test_a_flat_piece_stops_an_infinite_gradient(kernel):
    x = -np.abs(normal(9))
    assert_same(execute("relu_bp", x, np.full_like(x, np.inf), kernel=kernel), np.zeros_like(x))
