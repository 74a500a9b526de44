"""Calls of layers, losses, windows and images that libnd4j refuses. A tuple is a shape."""

import numpy as np
import pytest

from opsreg import OpError, TensorSpec, nd4j

_RNN = (3, 2, 5), (5, 4), (4, 4), (8,)
_LSTM = (3, 2, 4), (4, 8), (2, 8)
_LENGTHS = {"has_lengths": True, "gives_h": True}
_GEMM = {"i_args": [1, 1, 2, 4, 3, 3, 4, 2, 1]}
_BAD_CALLS = [
    ("batchnorm", [(2, 1, 3), (3, 1, 2), (2, 1, 3)], {"i_args": [0, 0, 0, 2]}, "parameters[0]"),
    ("batchnorm_bp", [(2, 3), (3,), (3,), (3, 2)], {"i_args": [0, 0]}, "parameters_and_g[2]"),
    ("batchnorm_bp", [(2, 3), (3,), (3,)], {"i_args": [0, 0]}, "inputs"),
    ("fused_batch_norm", [(1, 1, 2, 4), (4,), (2, 2)], {}, "bias"),
    ("fused_batch_norm", [(1, 1, 2, 4), (4,), (4,)], {"training": False}, "mean"),
    ("xw_plus_b", [(2, 3), (5, 4), (4,)], {}, "weights"),
    ("dot_product_attention", [(2, 4, 3), (2, 4, 5), (2, 4, 5), (5, 2)], {}, "mask"),
    ("dot_product_attention", [(1, 4, 3), (2, 4, 5), (2, 4, 5)], {}, "q"),
    ("mean_sqerr_loss", [(3, 3), (3,), (3, 3)], {}, "weights"),
    ("mean_sqerr_loss_grad", [(6,), (2, 3), (2, 3)], {}, "labels"),
    ("cosine_distance_loss", [(2, 3), (2, 3), (2, 3)], {}, "weights"),
    ("softmax_cross_entropy_loss", [(3, 3, 4), (3,), (3, 3, 4)], {}, "weights"),
    ("apply_sgd", [(2, 3), (3, 2)], {"rate": 1}, "g"),
    ("apply_sgd", [(3,), (3,)], {"rate": -1}, "rate"),
    ("sgd_updater", [(3,), np.array(-0.1)], {}, "rate"),
    ("ada_grad_updater", [(3,), (3,)], {"t_args": [-0.1, 0]}, "rate"),
    ("ada_grad_updater", [(3,), (3,), np.array(-0.1), np.array(0.0)], {}, "rate"),
    ("nesterovs_updater", [(3,), (3,), np.array(0.1), np.array(-0.5)], {}, "momentum"),
    ("adam_updater", [(3,)] * 3, {"t_args": [0.1, 0.9, 0.9, 0], "i_args": [-1]}, "iteration"),
    ("gruCell", [(2, 3), (2, 4), (7, 8), (7, 4), (5,), (4,)], {}, "gate_bias"),
    ("static_rnn", [*_RNN, (3, 4)], {}, "others[0]"),
    ("static_rnn", [*_RNN, np.array([True, False])], {}, "others"),
    ("static_bidirectional_rnn", [*_RNN, *_RNN[1:], (2, 4)], {}, "others"),
    ("lstmLayer", [*_LSTM, np.array([1, 2, 3])], _LENGTHS, "others[0]"),
    ("lstmLayer", _LSTM, _LENGTHS, "inputs"),
    ("sru", [(2, 3, 0), (9, 3), (6,), (2, 3)], {}, "x"),
    ("conv2d", [(1, 3, 5, 6), (2, 2, 3, 4)], {"kh": 3}, "weights"),
    ("conv2d", [(1, 3, 2, 6), (2, 2, 3, 4)], {"dh": 2}, "x"),
    ("conv2d", [(1, 3, 0, 6), (2, 2, 3, 4)], {}, "x"),
    ("conv2d", [(1, 3, 5, 6), (0, 2, 3, 4)], {"mode": 1}, "weights"),
    ("sconv2d", [(1, 3, 5, 6), (0, 2, 3, 4)], {}, "depthwise"),
    ("sconv2d_bp", [(1, 2, 3, 3), (1, 6, 2, 3), (2, 2, 2, 3)], {}, "g"),
    ("maxpool2d", [(1, 2, 6, 3)], {"kh": 3, "kw": 3, "channels_last": True}, "x"),
    ("im2col", [(1, 3, 0, 6)], {"kh": 2, "kw": 2, "mode": 1}, "x"),
    ("deconv2d_tf", [np.array([1, 2, 1, 4]), (2, 2, 2, 3), (1, 3, 3, 3)], {}, "shape"),
    ("deconv2d_tf", [np.array([1, 2, 4, 4]), (2, 2, 2, 3), (1, 3, 2, 3)], {}, "g"),
    ("lstmLayerCellBp", [(2, 4), (4, 12), (3, 12), (2, 3), (2, 3), (3, 2)], {}, "others"),
    ("deconv2d", [(1, 3, 1, 6), (2, 2, 4, 3)], {"ph": 1}, "x"),
    ("deconv2d_tf", [np.array([1, 3, 4, 4]), (2, 2, 2, 3), (1, 3, 3, 3)], {}, "shape"),
    ("upsampling2d_bp", [(1, 2, 2, 1), (1, 4, 5, 1)], {}, "g"),
    ("dilation2d", [(1, 5, 5, 3), (2, 2, 3), np.array([1, 0, 1, 1])], {}, "rates"),
    ("non_max_suppression", [(3, 4), (3,), np.array(2), np.array(1.5)], {}, "threshold"),
    ("tensormmul_bp", [(2, 3), (3, 4), (4, 2)], {"i_args": [1, 1, 1, 0]}, "g"),
    ("batched_gemm", [(1,), (1,), (3, 2), (3, 4)], _GEMM, "matrices[0]"),
]
_BAD_VALUES = [
    ("sparse_softmax_cross_entropy_loss_with_logits", [np.array([0, 3]), (2, 3)], {}, "labels"),
    ("sparse_softmax_cross_entropy_loss_with_logits_grad", [np.array([3]), (1, 3)], {}, "labels"),
    ("static_rnn", [*_RNN, np.array([1, -1])], {}, "others"),
    ("lstmLayer", [*_LSTM, np.array([1, 4])], _LENGTHS, "others"),
    ("crop_and_resize", [(2, 3, 3, 1), (1, 4), np.array([2]), np.array([2, 2])], {}, "images"),
]


def refusal(call, name, inputs, arguments):
    """The message, without the steps of the op's own definition."""
    with pytest.raises(OpError) as caught:
        call(name, *(np.ones(x) if isinstance(x, tuple) else x for x in inputs), **arguments)
    return str(caught.value).replace("in its definition: ", "").replace("ensure: ", "")


@pytest.mark.parametrize(("name", "inputs", "arguments", "blamed"), _BAD_CALLS)
def test_a_bad_call_names_the_argument_of_the_op_that_was_called(name, inputs, arguments, blamed):
    for call in (nd4j.execute, nd4j.infer):
        assert refusal(call, name, inputs, arguments).startswith(f"{name}: {blamed}: expected ")


@pytest.mark.parametrize(("name", "inputs", "arguments", "blamed"), _BAD_VALUES)
def test_so_does_an_index_out_of_range(name, inputs, arguments, blamed):
    assert refusal(nd4j.execute, name, inputs, arguments).startswith(f"{name}: {blamed}: expected ")


@pytest.mark.parametrize(("weights", "expected"), [([[2]], [2, 2]), ([[2, 0]], [2, 0])])
def test_softmax_weights_may_be_one_value_or_a_row_for_the_batch(weights, expected):
    logits, labels = np.zeros((2, 4), np.float32), np.eye(4, dtype=np.int64)[:2]
    loss = nd4j.execute("softmax_cross_entropy_loss", logits, np.float32(weights), labels)
    assert loss.dtype == np.float32
    np.testing.assert_allclose(loss, np.log(4) * np.array(expected)[:, None], rtol=1e-6)


def test_a_separable_gradient_may_have_a_bias_and_no_pointwise_weights():
    x, g, weights = np.ones((1, 2, 3, 3)), np.ones((1, 6, 2, 2)), np.ones((2, 2, 2, 3))
    *_, dbias = nd4j.execute("sconv2d_bp", x, g, weights, None, np.zeros(6))
    assert dbias.tolist() == [4] * 6


def test_a_recurrent_layer_is_inferred_over_open_time():
    shapes = ("T", "N", 4), ("N", 3), ("N", 3), (4, 12), (3, 12), (9,), (3, 3), (12,)
    h, _ = nd4j.infer("lstm", *(TensorSpec(shape, "float32") for shape in shapes))
    assert h == TensorSpec(("T", "N", 3), "float32")
