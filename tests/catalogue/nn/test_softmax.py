"""Softmax and its logarithm."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, execute
from tests.helpers import on_both_kernels
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.pytorch import assert_matches_pytorch


@on_both_kernels
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_matches_pytorch(op, axis, kernel):
    assert_matches_pytorch(
        op, lambda x: getattr(x, op)(axis), (5, 11, 37), axis=axis, kernel=kernel
    )


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
@pytest.mark.parametrize("axis", [None, 0, 1, 2, -2])
def test_matches_onnxruntime(operator, opset, axis):
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
    assert_matches_onnxruntime(operator, x, opset=opset, axis=axis)


def test_old_opsets_flatten_even_when_empty():
    x = np.log(np.array([[[1, 2], [3, 4]]], "f4"))
    assert_allclose(run(one_node("Softmax", x, opset=11), x)[0], [[[0.1, 0.2], [0.3, 0.4]]], 1e-6)
    x = np.zeros((2, 3, 0), "f4")
    assert run(one_node("Softmax", x, opset=11), x)[0].shape == x.shape


@on_both_kernels
def test_large_logits_and_masks(kernel):
    x = np.array([[900, 900 + math.log(3), -np.inf], [-900, -900, -900]])
    expected = [[0.25, 0.75, 0], [1 / 3] * 3]
    assert_allclose(execute("softmax", x, kernel=kernel), expected, rtol=1e-12)


@on_both_kernels
def test_the_logarithm_keeps_both_tails(kernel):
    y = execute("log_softmax", np.array([[0, -200], [0, -30]], "f4"), kernel=kernel)
    assert_allclose(y, [[0, -200], [-math.exp(-30), -30]], rtol=1e-6)


@on_both_kernels
def test_nan_spreads_along_its_line_only(kernel):
    y = execute("softmax", np.array([[0, np.nan], [1, 1]], "f4"), kernel=kernel)
    assert_array_equal(y, [[np.nan, np.nan], [0.5, 0.5]])


def test_the_gradient_of_log_softmax_is_not_libnd4js():
    """g - softmax * sum(g), where libnd4j has g - sum(softmax * g), or [-1.5, 0.5] here."""
    assert_allclose(execute("log_softmax_bp", np.log([1, 3]), [2.0, 4.0]), [0.5, -0.5])


@on_both_kernels
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_input_and_output_in_different_orders(orders, kernel):
    x, out = np.array(np.log([[1, 3], [4, 1]]), order=orders[0]), np.zeros((2, 2), order=orders[1])
    execute("softmax", x, out=out, kernel=kernel)
    assert_allclose(out, [[0.25, 0.75], [0.8, 0.2]])


def test_an_out_of_the_right_size_and_the_wrong_shape_is_left_alone():
    out = np.zeros((1, 3))
    with pytest.raises(OpError, match=r"out.*\(3, 1\).*\(1, 3\)"):
        execute("softmax", np.ones((3, 1)), out=out)
    assert not out.any()
