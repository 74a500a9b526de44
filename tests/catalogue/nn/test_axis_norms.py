"""RMS, mean-variance and Lp normalisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.pytorch import assert_matches_pytorch, functional

X = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype("f4")


@pytest.mark.parametrize("axis", [0, 1, -2, -1])
def test_matches_onnxruntime(axis):
    gain = X[(0,) * (axis % X.ndim)]
    assert_matches_onnxruntime("RMSNormalization", X, gain, opset=23, axis=axis, epsilon=0.01)
    assert_matches_onnxruntime("LpNormalization", X, axis=axis, p=1)
    assert_matches_onnxruntime("LpNormalization", X, axis=axis, p=2)


@pytest.mark.parametrize("axes", [None, [1, 2, 3], [3]])
def test_mean_variance_norm_matches_onnxruntime(axes):
    assert_matches_onnxruntime("MeanVarianceNormalization", X, opset=13, axes=axes, atol=1e-5)


@pytest.mark.parametrize("gain", [(5,), (3, 5)])
def test_rms_norm_matches_pytorch(gain):
    def peer(x, weight):
        return functional().rms_norm(x, gain, weight, 1e-5)

    assert_matches_pytorch("rms_norm", peer, (2, 3, 5), gain, axes=range(-len(gain), 0))


def test_rms_normalization_has_the_dtype_of_its_scale():
    x, gain = np.array([1e5, -1e5], "f4"), np.array([2, 3], "f2")
    (y,) = run(one_node("RMSNormalization", x, gain, opset=23), x, gain)
    assert_array_equal(y, np.array([2, -3], "f2"), strict=True)


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 1e4), ("f4", 1e30), ("f4", 1e-30)])
def test_squares_neither_overflow_nor_vanish(dtype, scale):
    x = np.array([scale, -scale, scale, -scale], dtype)
    assert_allclose(execute("rms_norm", x, np.ones(4, dtype), epsilon=0), np.sign(x), rtol=1e-6)
    assert_allclose(execute("mean_variance_norm", x, epsilon=0), np.sign(x), rtol=1e-6)
    assert_allclose(execute("lp_normalize", x), np.sign(x) / 2, rtol=1e-6)


def test_a_large_mean_does_not_cancel_the_variance():
    y = execute("mean_variance_norm", np.array([-2, 2], "f4") + 2**23, epsilon=2)
    assert_allclose(y, [-0.5, 0.5])


def test_zeros_stay_zeros():
    assert_array_equal(execute("lp_normalize", [[0.0, 0.0], [3.0, 4.0]]), [[0, 0], [0.6, 0.8]])
    assert_array_equal(execute("rms_norm", np.zeros(2), np.ones(2), epsilon=0), [0, 0])
