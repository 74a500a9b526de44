import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, TensorSpec, execute, infer
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime, one_node, run

# For each layer, its numbers of gates, activations and states.
LAYERS = {"RNN": (1, 1, 1), "GRU": (3, 2, 1), "LSTM": (4, 3, 2)}
PARAMETERS = {
    **dict.fromkeys(["Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def layer(draw, op_type):
    gates, _, states = LAYERS[op_type]
    direction = draw.one_of("forward", "reverse", "bidirectional")
    count = 1 + (direction == "bidirectional")
    steps, batch, features, hidden = draw.integers(1, 4, 4)
    inputs = [
        draw.normal(steps, batch, features),
        draw.normal(count, gates * hidden, features) / 2,
        draw.normal(count, gates * hidden, hidden) / 2,
        draw.maybe(draw.normal(count, 2 * gates * hidden) / 2),
        draw.maybe(np.int32(draw.integers(0, steps, batch))),
        *[draw.maybe(draw.normal(count, batch, hidden)) for _ in range(states)],
    ]
    options = {"direction": direction, "hidden_size": hidden, "outputs": 1 + states}
    if op_type == "GRU":
        options["linear_before_reset"] = draw.flag()
    if op_type == "LSTM":
        options["input_forget"] = draw.flag()
        inputs.append(draw.maybe(draw.normal(count, 3 * hidden)))
    return inputs, options


@pytest.mark.parametrize("op_type", LAYERS)
@pytest.mark.parametrize("seed", range(12))
def test_layers_match_onnxruntime(seed, op_type):
    draw = Draw(seed)
    inputs, options = layer(draw, op_type)
    opset, clip = draw.one_of(7, 14, 22), draw.maybe(0.7)
    assert_matches_onnxruntime(op_type, *inputs, opset=opset, clip=clip, atol=1e-5, **options)


@pytest.mark.parametrize("op_type", LAYERS)
@pytest.mark.parametrize("seed", range(8))
def test_activations_match_onnxruntime(seed, op_type):
    draw = Draw(seed)
    inputs, options = layer(draw, op_type)
    names = [draw.one_of(*PARAMETERS) for _ in range(LAYERS[op_type][1] * len(inputs[1]))]
    for attribute, rank in (("activation_alpha", 1), ("activation_beta", 2)):
        count = sum(PARAMETERS[name] >= rank for name in names)
        options[attribute] = draw.uniform(0.2, 0.9, count).tolist() or None
    assert_matches_onnxruntime(op_type, *inputs, activations=names, rtol=1e-3, atol=1e-4, **options)


@pytest.mark.parametrize("op_type", LAYERS)
@pytest.mark.parametrize("seed", range(4))
def test_batch_first_only_moves_axes(seed, op_type):
    inputs, options = layer(Draw(seed), op_type)
    y, *states = run(one_node(op_type, *inputs, **options), *inputs)
    for position in (0, *range(5, 5 + len(states))):
        inputs[position] = None if inputs[position] is None else inputs[position].swapaxes(0, 1)
    moved, *moved_states = run(one_node(op_type, *inputs, layout=1, **options), *inputs)
    assert_allclose(moved, y.transpose(2, 0, 1, 3), atol=1e-6)
    assert_allclose(moved_states, np.swapaxes(states, 1, 2), atol=1e-6)


def test_parameters_go_to_the_activations_that_take_them():
    x, one = np.float32([[[-2]]]), np.ones((2, 1, 1), np.float32)
    options = {"direction": "bidirectional", "activations": ["relu", "leakyrelu"]}
    assert execute("rnn", x, one, one, alphas=[0.25], **options)[1].ravel().tolist() == [0, -0.5]
    assert_allclose(execute("rnn", x, one, one, **options)[1].ravel(), [0, -0.02])


def test_softplus_does_not_overflow():
    one = np.ones((1, 1, 1), np.float32)
    assert execute("rnn", 500 * one, one, one, activations="softplus")[1].item() == 500


def test_padding_never_reaches_the_results():
    draw = Draw(0)
    x, weights, recurrence = draw.normal(3, 1, 2), draw.normal(2, 8, 2), draw.normal(2, 8, 2)
    x[2] = np.nan
    y, *states = execute("lstm", x, weights, recurrence, lengths=[2], direction="bidirectional")
    short, *expected = execute("lstm", x[:2], weights, recurrence, direction="bidirectional")
    assert_allclose(y, np.concatenate([short, np.zeros((1, 2, 1, 2))]), atol=1e-6)
    assert_allclose(states, expected, atol=1e-6)


def test_no_steps_leave_the_state_as_it_was():
    state, weights = np.float32([[[3]]]), np.ones((1, 3, 1), np.float32)
    _, h = execute("gru", np.ones((0, 1, 1), np.float32), weights, weights, initial_h=state)
    assert_array_equal(h, state)


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_outside_the_sequence_is_refused(length):
    one = np.ones((1, 1, 1))
    with pytest.raises(OpError, match="lengths: expected values from 0 to 2"):
        execute("rnn", np.ones((2, 1, 1)), one, one, lengths=[length])


def test_shape_rule_keeps_names():
    specs = [TensorSpec(shape, "float32") for shape in [("B", "T", 3), (1, 6, 3), (1, 6, 2)]]
    y, h = infer("gru", *specs, batch_first=True)
    assert (y.shape, h.shape) == (("B", "T", 1, 2), ("B", 1, 2))
