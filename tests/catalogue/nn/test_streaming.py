import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, execute
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime, one_node, run


@pytest.mark.parametrize("seed", range(10))
def test_tensor_scatter_matches_onnxruntime(seed):
    draw = Draw(seed)
    axis, mode = draw.one_of(1, 2, -2, -1), draw.one_of("linear", "circular")
    cache, shape = draw.normal(3, 5, 5, 5), [3, 5, 5, 5]
    shape[axis] = draw.integers(1, 5)
    starts = draw.maybe(np.array(draw.integers(0, 5 - shape[axis] if mode == "linear" else 12, 3)))
    update = draw.normal(*shape)
    assert_matches_onnxruntime(
        "TensorScatter", cache, update, starts, opset=24, axis=axis, mode=mode
    )


def test_an_update_past_the_end_is_refused():
    with pytest.raises(OpError, match="starts: expected values from 0 to 1, got 2"):
        execute("update_cache", np.zeros((1, 3, 1)), np.ones((1, 2, 1)), [2])


@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (4, 1), (3, 2)])
def test_causal_conv_in_chunks_is_one_convolution(taps, dilation):
    draw = Draw(0)
    x, weights = draw.normal(1, 2, 9), draw.normal(2, 1, taps)
    spread = np.zeros((2, (taps - 1) * dilation + 1))
    spread[:, ::dilation] = weights[:, 0, ::-1]
    state, pieces = None, []
    for chunk in np.split(x, [1, 1, 6], axis=2):
        y, state = execute("causal_conv", chunk, weights, None, state, dilation=dilation)
        pieces.append(y[0])
    expected = [np.convolve(x[0, channel], spread[channel])[:9] for channel in range(2)]
    assert_allclose(np.hstack(pieces), expected, atol=1e-6)


def test_plain_linear_attention_is_causal_attention_without_softmax():
    q, k, v = Draw(0).normal(3, 2, 5, 4)
    y, state = execute("linear_attention", q, k, v, q_heads=1, k_heads=1)
    assert_allclose(y, np.tril(q @ k.mT) @ v / 2, atol=1e-5)
    assert_allclose(state[:, 0], k.mT @ v, atol=1e-5)


def test_the_delta_rule_overwrites_what_a_key_held():
    k, v = np.float32([[[1, 0], [0, 1], [1, 0]]]), np.float32([[[3], [8], [5]]])
    options = {"q_heads": 1, "k_heads": 1, "scale": 1, "trajectory": True}
    decay = np.log(np.float32([[[1], [1], [0.5]]]))
    y, _, states = execute("linear_attention", k, k, v, None, decay, np.ones_like(v), **options)
    assert_array_equal(y, v)
    assert_allclose(states.reshape(3, 2), [[3, 0], [3, 8], [5, 4]], rtol=1e-6)


def test_an_update_rule_must_have_its_gates():
    inputs = [np.ones((1, 1, 1), np.float32)] * 3
    with pytest.raises(OpError, match="update_rule: expected 'linear'"):
        run(
            one_node(
                "LinearAttention", *inputs, opset=27, outputs=2, q_num_heads=1, kv_num_heads=1
            ),
            *inputs,
        )
