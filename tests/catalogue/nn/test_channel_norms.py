"""Batch, instance, group and local response normalisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg import execute
from tests.onnx.support import assert_matches_onnxruntime, assert_same, one_node, run
from tests.pytorch import assert_matches_pytorch, functional

SHAPES = pytest.mark.parametrize("shape", [(3, 4, 5), (2, 4, 3, 2), (2, 4, 2, 3, 2)])


def image_and_parameters(shape, count, parameter_shape=(4,)):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("f4"), *rng.random((count, *parameter_shape), "f4") + 0.5]


@SHAPES
@pytest.mark.parametrize("opset", [7, 9, 14, 15])
def test_batch_norm_matches_onnxruntime(shape, opset):
    inputs = image_and_parameters(shape, 4)
    assert_matches_onnxruntime("BatchNormalization", *inputs, opset=opset, epsilon=0.01)


def test_batch_norm_that_is_not_spatial_matches_onnxruntime():
    inputs = image_and_parameters((3, 4, 5), 4, (4, 5))
    assert_matches_onnxruntime("BatchNormalization", *inputs, opset=7, spatial=0)


@pytest.mark.parametrize(
    ("opset", "outputs", "attributes"), [(9, 5, {}), (15, 3, {"training_mode": 1})]
)
def test_training_updates_the_running_statistics(opset, outputs, attributes):
    inputs = [np.array(each, "f4") for each in ([[1], [5]], [2], [10], [7], [8])]
    options = {"opset": opset, "outputs": outputs, "momentum": 0.75, "epsilon": 0.0, **attributes}
    expected = [np.array(each, "f4") for each in ([[8], [12]], [6], [7], [3], [4])]
    assert_same(
        run(one_node("BatchNormalization", *inputs, **options), *inputs), expected[:outputs]
    )


def test_float16_keeps_its_dtype_beside_float32_statistics():
    inputs = [np.array([[-1000], [1000]], "f2"), *np.array([[1], [0], [0], [1e6]], "f4")]
    y = np.array([[-1], [1]], "f2")
    assert_same(run(one_node("BatchNormalization", *inputs), *inputs), [y])
    training = one_node("BatchNormalization", *inputs, outputs=3, training_mode=1)
    assert_same(run(training, *inputs), [y, *inputs[3:]])


@SHAPES
def test_instance_and_group_norm_match_onnxruntime(shape):
    inputs = image_and_parameters(shape, 2)
    assert_matches_onnxruntime("InstanceNormalization", *inputs, opset=7, epsilon=0.01)
    assert_matches_onnxruntime("GroupNormalization", *inputs, num_groups=2, atol=1e-5)


def test_group_norm_has_parameters_for_each_group_in_opset_18():
    inputs = [np.array(each, "f4") for each in ([[1, 3, 10, 30]], [2, 3], [0, 100])]
    model = one_node("GroupNormalization", *inputs, opset=18, num_groups=2, epsilon=0.0)
    assert_allclose(run(model, *inputs)[0], [[-2, 2, 97, 103]])


@pytest.mark.parametrize(("size", "beta"), [(1, 0.5), (3, 0.75), (9, 1.25)])
def test_local_response_norm_matches_onnxruntime(size, beta):
    (x,) = image_and_parameters((2, 4, 3, 2), 0)
    assert_matches_onnxruntime("LRN", x, size=size, alpha=0.3, beta=beta, bias=1.5)


def test_an_even_size_reaches_further_forward():
    y = execute("local_response_norm", [[3.0, 4.0]], size=2, alpha=2, beta=0.5, bias=0)
    assert_allclose(y, [[0.6, 1]])


@SHAPES
def test_gradients_match_pytorch(shape):
    peers, inputs = functional(), (shape, (4,), (4,))
    assert_matches_pytorch(
        "batch_norm_training",
        lambda x, *affine: peers.batch_norm(x, None, None, *affine, True),
        *inputs,
    )
    assert_matches_pytorch(
        "instance_norm", lambda x, *affine: peers.instance_norm(x, None, None, *affine), *inputs
    )
    assert_matches_pytorch(
        "group_norm", lambda x, *affine: peers.group_norm(x, 2, *affine), *inputs, groups=2
    )


def test_the_gradients_of_known_statistics_match_pytorch():
    def peer(x, *parameters):  # PyTorch's own batch_norm has no gradient for the statistics
        gain, bias, mean, variance = (each[:, None] for each in parameters)
        return (x - mean) / (variance + 1e-5).sqrt() * gain + bias

    assert_matches_pytorch("batch_norm", peer, (2, 3, 3), (3,), (3,), (3,), np.array([0.5, 1, 2]))


def test_a_large_mean_does_not_cancel_the_variance():
    x, one, zero = np.array([[[-3, -1, 1, 3]]], "f4"), np.ones(1, "f4"), np.zeros(1, "f4")
    far = x + 2**23
    results = [
        execute("batch_norm", far, one, zero, one * 2**23, one * 5, epsilon=0),
        execute("batch_norm_training", far, one, zero, epsilon=0)[0],
        execute("instance_norm", far, one, zero, epsilon=0),
        execute("group_norm", far, one, zero, groups=1, epsilon=0),
    ]
    assert_allclose(results, [x / 5**0.5] * 4, rtol=1e-6)


def test_a_mean_between_two_neighbouring_floats():
    x, one = np.array([[[0, 1]]], "f4") + 2**23, np.ones(1, "f4")
    assert_allclose(execute("instance_norm", x, one, one * 3, epsilon=0), [[[2, 4]]], rtol=1e-6)
