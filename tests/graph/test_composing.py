"""A builder calls whole graphs, and trained weights go back into a graph."""

import numpy as np
import onnxruntime
import pytest

import opsreg
from opsreg.graph import Builder, gradients
from tests.helpers import assert_same, refused
from tests.onnx.support import parse

X = np.float32([[1, 2], [3, -4]])
DENSE = """g (float[N, 2] x, float[2] b) => (float[N, 2] y, float[N, 2] product)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, -1}, float half = {0.5},
     int64[2] shape = {-1, 2}> {
    product = MatMul(x, w)  s = Add(product, b)  h = Mul(s, half)  y = Reshape(h, shape) }"""
W = np.float32([[1, 2], [3, 4]])


@pytest.fixture
def dense():
    return opsreg.onnx.load(parse(DENSE))


def run(graph, **feeds):
    return opsreg.Session(graph).run(feeds)


def test_a_called_graph_keeps_its_names(dense):
    g = Builder()
    y, product = g.call(dense, g.input("data", ("batch", 2)) * 2)
    assert product.shape == ("batch", 2)
    graph = g.build(total=y + product)
    assert list(graph.weights) == ["w", "b"] and graph.inputs == ("data",)
    fetched = opsreg.Session(graph).run({"data": X}, ["s", "total"])
    assert_same(fetched["s"], 2 * X @ W + np.float32([1, -1]))
    assert_same(fetched["total"], fetched["s"] / 2 + 2 * X @ W)


def test_two_calls_share_weights_unless_their_prefixes_differ(dense):
    g = Builder()
    x = g.input("x", (2, 2))
    first, second = g.call(dense, x)[1], g.call(dense, x=x * x, b=[0, 0])[1]
    other = g.call(dense, x, prefix="other.")[1]
    graph = gradients(g.build(loss=first + second + other), "loss", ["w", "other.w"])
    results, ones = run(graph, x=X), np.ones_like(X)
    assert_same(results["w.grad"], (X + X * X).T @ ones)
    assert_same(results["other.w.grad"], X.T @ ones)


def test_another_graphs_weight_of_the_same_name_stays_its_own(dense):
    g = Builder()
    x = g.input("x", (2, 2))
    a, b = (g.call(each, x)[1] for each in (dense, dense.with_weights({"w": -2 * W})))
    assert_same(run(g.build(total=a + b), x=X)["total"], -X @ W)


def test_control_flow_is_called_too():
    branching = parse("""g (float[N] x, bool c) => (float[N] y) {
        y = If(c) <then_branch = a () => (float[N] u) { u = Neg(x) },
                   else_branch = b () => (float[N] v) { v = Add(x, x) }> }""")
    g, graph = Builder(), opsreg.onnx.load(branching)
    once = g.call(graph, g.input("v", ("N",)), True)
    assert run(g.build(z=g.call(graph, once, g.input("c", (), "bool"))), v=[3], c=False)["z"] == -6


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda g, graph, x: g.call(graph), ["missing input: 'x'"]),
        (lambda g, graph, x: g.call(graph, x, x, x), ["at most 2"]),
        (lambda g, graph, x: g.call(graph, x, x=x), ["one by position"]),
        (lambda g, graph, x: g.call(graph, x, bb=x), ["Did you mean 'b'"]),
        (lambda g, graph, x: g.call(graph, X, x), ["input 'b'", "float32[2]", "float32[N, 2]"]),
        (lambda g, graph, x: g.call(graph, X.astype("f8")), ["float64"]),
        (lambda g, graph, x: g.call(graph, Builder().input("x", (1, 2))), ["this builder"]),
        (lambda g, graph, x: g.call("model.onnx", x), ["opsreg.onnx.load"]),
    ],
)
def test_a_bad_call_leaves_the_builder_as_it_was(dense, call, words):
    g = Builder()
    x = g.input("x", ("N", 2))
    with refused(*words):
        call(g, dense, x)
    assert list(g.build(x).specs) == ["x"]


def test_new_weights_are_copies_and_leave_the_first_graph_alone(dense):
    w = np.eye(2, dtype=">f4")
    changed = dense.with_weights({"w": w, "b": [0, 2]})
    w[...] = 9
    assert_same(run(changed, x=X)["y"], (X + np.float32([0, 2])) / 2)
    assert_same(run(changed, x=X, b=[0, 0])["y"], X / 2)
    assert_same(run(dense, x=X)["product"], X @ W)


def test_an_input_can_become_a_weight(dense):
    fixed = dense.with_weights({"x": X})
    assert fixed.inputs == ("b",)
    assert_same(run(fixed)["product"], X @ W)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"ww": W}, ["Did you mean 'w'"]),
        ({"w": W[0]}, ["weight 'w'", "float32[2, 2]", "float32[2]"]),
        ({"w": W.astype("f8")}, ["float64"]),
        ({"s": W}, ["computed"]),
        ({"shape": [2, -1]}, ["structure"]),
        ([W], ["a dict"]),
    ],
)
def test_bad_weights_are_refused(dense, weights, words):
    with refused(*words):
        dense.with_weights(weights)


def test_a_loaded_model_is_tuned_exported_and_run_elsewhere(dense, tmp_path):
    g = Builder()
    prediction = g.call(dense, g.input("x", ("N", 2)))[0][:, 0]
    model = g.build(prediction=prediction)
    loss = g.reduce_mean((prediction - g.input("target", ("N",))) ** 2)
    trainer = opsreg.Session(gradients(g.build(loss=loss), "loss", model.weights))
    weights, target = model.weights, np.float32([5, -3])
    for _ in range(200):
        results = trainer.run({"x": X, "target": target, **weights})
        weights = {name: x - 0.2 * results[f"{name}.grad"] for name, x in weights.items()}
    opsreg.onnx.export(model.with_weights(weights), tmp_path / "tuned.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": X})
    np.testing.assert_allclose(found, target, rtol=1e-4)
