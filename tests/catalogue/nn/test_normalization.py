"""Layer normalisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, execute
from tests.helpers import on_both_kernels
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.pytorch import assert_matches_pytorch, functional


@on_both_kernels
@pytest.mark.parametrize(("gain", "bias"), [((19,), (19,)), ((3, 19), None)])
def test_trailing_axes_match_pytorch(gain, bias, kernel):
    def peer(x, *parameters):
        return functional().layer_norm(x, gain, *parameters)

    axes = range(-len(gain), 0)
    assert_matches_pytorch("layer_norm", peer, (4, 3, 19), gain, bias, axes=axes, kernel=kernel)


def test_libnd4js_arguments_put_the_parameters_on_axis_1():
    def peer(x, gain, bias):
        return functional().group_norm(x, 1, gain, bias)

    arguments = {"i_args": [1, 2, 3], "b_args": [True]}
    assert_matches_pytorch("layer_norm", peer, (2, 3, 3, 3), (3,), (3,), **arguments)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("outputs", [1, 3])
def test_matches_onnxruntime(axis, outputs):
    rng, shape = np.random.default_rng(0), (2, 3, 5)
    inputs = [rng.normal(size=each).astype("f4") for each in (shape, shape[axis:], shape[axis:])]
    assert_matches_onnxruntime(
        "LayerNormalization", *inputs, axis=axis, epsilon=0.01, outputs=outputs
    )


def test_the_statistics_have_the_stash_type():
    x, gain = np.array([[-1000, 3000]], "f2"), np.ones(2, "f2")
    y, mean, scale = run(one_node("LayerNormalization", x, gain, outputs=3), x, gain)
    assert_array_equal(y, np.array([[-1, 1]], "f2"), strict=True)
    assert_array_equal([mean, scale], np.array([[[1000]], [[1 / 2000]]], "f4"), strict=True)


@on_both_kernels
@pytest.mark.parametrize(("dtype", "mean"), [("f4", 2.0**23), ("f8", 2.0**52)])
def test_a_large_mean_does_not_cancel_the_variance(dtype, mean, kernel):
    x = (mean + np.array([-3, -1, 1, 3])).astype(dtype)
    y = execute("layer_norm", x, np.ones(4, dtype), epsilon=0, kernel=kernel)
    assert_allclose(y, np.array([-3, -1, 1, 3]) / 5**0.5, rtol=1e-6)


@on_both_kernels
def test_a_constant_line_gives_the_bias_but_nan_is_not_hidden(kernel):
    x = np.array([[0.1, 0.1, 0.1], [1, np.nan, 2]])
    y = execute("layer_norm", x, np.ones(3), np.arange(3.0), epsilon=0, kernel=kernel)
    assert_array_equal(y, [[0, 1, 2], [np.nan] * 3])


def test_empty_lines_and_batches():
    assert execute("layer_norm", np.ones((2, 0)), np.ones(0)).shape == (2, 0)
    _, dgain = execute("layer_norm_bp", np.ones((0, 2)), np.ones(2), np.ones((0, 2)))
    assert_array_equal(dgain, [0, 0])


def test_a_gain_of_the_wrong_length_is_refused():
    with pytest.raises(OpError, match=r"gain.*\(1, 4\).*\(3,\)"):
        execute("layer_norm", np.ones((1, 4)), np.ones(3))


@on_both_kernels
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_float64_whose_squares_overflow_is_normalized(op, kernel):
    x, gain, g = np.array([[-3.0, 3, -3, 3]]), np.ones(4), np.array([[1.0, 0, 0, 0]])
    assert_allclose(execute(op, x * 1e200, gain, kernel=kernel), x / 3, 1e-15)
    bias = [None] if op == "layer_norm" else []
    dx = execute(f"{op}_bp", x * 1e200, gain, *bias, g, kernel=kernel)[0]
    expected = [[0.5, 0, -0.5, 0]] if bias else [[0.75, 0.25, -0.25, 0.25]]
    assert_allclose(dx * 3e200, expected, 0, 1e-15)
