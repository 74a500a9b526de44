"""One text, run by NumPy on arrays, and by opsreg in a definition and on a builder's values."""

import numpy as np
import pytest

import opsreg
from opsreg import ops
from opsreg.graph import Builder
from tests.helpers import assert_same, normal, refused

X = normal((2, 3, 4))
ROWS, COLUMNS = np.array([[1], [0]]), np.array([2, -1, 0], np.int32)
TEXTS = [
    *("x.sum()", "x.sum(1)", "x.sum((0, -1), keepdims=True)", "x.sum(axis=0, dtype='float64')"),
    *("x.mean()", "x.mean(-1)", "x.prod(0)", "x.max()", "x.min(axis=1, keepdims=True)"),
    *("x.var()", "x.std(1, ddof=1)", "x.argmax()", "x.argmin(-1)", "x.cumsum()", "x.cumprod(1)"),
    *("(x > 0).sum()", "(x > 0).mean(0)", "(x > 0).cumsum(1)", "(x > 0).any(1)", "x.all()"),
    *("x.astype('int8').sum(0)", "x.astype('int8').var(0)", "(x > 0).astype('uint8').sum()"),
    *("x.reshape(-1, 4)", "x.reshape((4, -1))", "x.reshape(-1)", "x.reshape(np.int64(-1))"),
    *("x.ravel()", "x.flatten()", "x[:, :1].squeeze(1)", "x.clip(0)", "x.clip(max=1)"),
    *("x.transpose()", "x.transpose(1, 0, 2)", "x.transpose((2, 0, -2))", "x.T", "x.mT"),
    *("x.swapaxes(0, -1)", "x.clip(-1, 1)", "x.clip()"),
    *("x * (x > 0)", "(x > 0) * x", "(x > 0) + x", "x - (x > 0)", "(x > 0) / x", "x * True"),
    *("1 - (x > 0)", "(x > 0) * 0.5", "(x > 0) / 2", "(x > 0) * (x < 1)", "(x > 0) + (x < -1)"),
    *("(x > 0) == 1", "0 != (x > 0)", "(x > 0) == x", "(x > 0) == (x > 1)", "(x > 0) // 0.4"),
    *("x * (X > 0)", "(x > 0) * X", "(x > 0) @ x.mT"),
    *("x[ROWS, COLUMNS]", "x[:, ROWS, COLUMNS]", "x[ROWS, :, COLUMNS]", "x[1, :, COLUMNS]"),
    *("x[[0, 1], [2, 0], [3, 3]]", "x[..., ROWS, -1]", "x[None, :, COLUMNS]", "x[:, 1, COLUMNS]"),
    *("x[:, ROWS, None, COLUMNS]", "x[:, ROWS, ..., COLUMNS]", "x[::-1, ROWS, COLUMNS, None]"),
    "x[ROWS, x[0, :, :2].argmax(0)]",
]
CALLS = {
    "concat([x, -x])": np.concatenate([X, -X]),
    "concat((X, x), -1)": np.concatenate([X, X], -1),
    "stack([x, x], axis=1)": np.stack([X, X], 1),
    "clip(x, 0, None)": np.clip(X, 0, None),
    "clip(x, None, 0.5)": np.clip(X, None, 0.5),
    "clip(x, high=x[0])": np.clip(X, None, X[0]),
    "softmax(x, 1)": np.exp(X) / np.exp(X).sum(1, keepdims=True),
    "argmax(x, np.int64(-1))": X.argmax(-1),
    "transpose(x, (1, 0, 2))": X.transpose(1, 0, 2),
    "gather(x, COLUMNS, 2)": X[:, :, COLUMNS],
    "cast(x, np.float64)": X.astype(np.float64),
    "lrelu(x, 0.25)": np.where(X < 0, X / 4, X),
    "einsum('bij,bkj', x, x)": np.einsum("bij,bkj", X, X),
}


def function_of(text):
    return eval(f"lambda x: {text}")


def defined(function, **options):
    return opsreg.define(function, name="own", registry=opsreg.Registry(), **options)


def built(function):
    g = Builder()
    graph = g.build(y=function(g, g.input("x", ("N", 3, 4))))
    return opsreg.Session(graph, optimize=False).run({"x": X})["y"]


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("text", TEXTS)
def test_a_value_does_what_an_array_does(text):
    function = function_of(text)
    assert_close(defined(function)(X, kernel="portable"), function(X))
    assert_close(built(lambda g, x: function(x)), function(X))


@pytest.mark.parametrize("text", CALLS)
def test_ops_take_numpys_forms(text):
    function = function_of(f"ops.{text}")
    assert_close(function(X), CALLS[text])
    assert_close(defined(function)(X, kernel="portable"), CALLS[text])
    assert_close(built(eval(f"lambda g, x: g.{text}")), CALLS[text])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.int8([-128, 127, -127, 7, -6, 0]), np.int8([3, -2, 100, 2, 3, -5])),
        (np.uint8([255, 0, 9]), np.uint8([2, 7, 9])),
        (
            np.float32([-1, 1, 1, 1, -7.5, -3e38]),
            np.float32([np.inf, -np.inf, np.inf, 0.1, 2, 2e38]),
        ),
    ],
)
def test_floor_division_holds_at_the_ends_of_the_range(x, y):
    g = Builder()
    graph = g.build(z=g.input("x", x.shape, x.dtype) // y)
    assert_same(opsreg.Session(graph).run({"x": x})["z"], x // y)


def test_a_root_of_integers_and_a_floor_over_zero_are_floats_as_in_numpy():
    g, counts, x = Builder(), np.array([2, 9]), np.array([-3.0, 0, 3])
    root, floor = g.input("counts", (2,), "int64") ** 0.5, g.input("x", (3,), "float64") // 0
    results = opsreg.Session(g.build(root=root, floor=floor)).run({"counts": counts, "x": x})
    assert_same(results["root"], np.sqrt(counts))
    assert_same(results["floor"], np.array([-np.inf, np.nan, np.inf]))


def test_rows_that_are_iterated_over_get_their_gradients_in_one_join():
    g = Builder()
    x = g.input("x", (50, 3), "float64")
    loss = sum(row * weight for weight, row in enumerate(x) if weight != 7).sum()
    session = opsreg.Session(opsreg.graph.gradients(g.build(loss=loss), "loss", ["x"]))
    feeds, weights = {"x": np.ones((50, 3))}, np.where(np.arange(50) == 7, 0, np.arange(50.0))
    assert_same(session.run(feeds)["x.grad"], weights[:, None] * np.ones(3))
    launched = [timing.op for timing in session.profile(feeds)]
    assert launched.count("concat") == 1
    assert "pad" not in launched


def test_picked_elements_get_their_gradients():
    picked = defined(lambda x: x[np.array([0, 0, 1]), np.array([2, 2, 0])])
    dx = picked.declared_with["own_bp"](np.zeros((2, 3)), np.array([1.0, 2, 4]))
    assert dx.tolist() == [[0, 0, 3], [4, 0, 0]]


def test_a_list_of_numbers_is_one_array():
    assert_same(ops.concat([1, 2], [3]), np.array([1, 2, 3]))
    assert_same(ops.stack([1, 2]), np.array([[1, 2]]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ops.softmax(x, 0, axis=1)", "softmax: axis: expected one value"),
        ("ops.softmax(x, x)", "softmax: inputs: expected 1"),
        ("ops.relu([x, x])", "a list of values: unpack it, or use ops.stack"),
        ("x[ROWS, X[0, 0, :3]]", "index: expected arrays of integers, got float32"),
        ("x[ROWS, True]", "index: expected arrays of integers, got bool"),
        ("(x > 0) - (x > 1)", "subtract: x: expected a dtype"),
        ("x[0, 0].mT", "for rank 1"),
    ],
)
def test_a_bad_form_is_refused(text, words):
    with refused(words):
        defined(function_of(text))(X)


def test_integer_labels_are_told_how_to_be_declared():
    def loss(x, labels):
        return -x[np.arange(len(x)), labels].mean()

    labels = np.array([3, 0, 1])
    with refused('inputs=[opsreg.Input("labels", "int64")]'):
        defined(loss)(X[0], labels)
    with refused('inputs=[opsreg.Input(NAME, "int64")]'):
        defined(loss)(X[0], labels.tolist())
    declared = defined(loss, inputs=[opsreg.Input("labels", "int64")])
    assert_close(declared(X[0], labels), loss(X[0], labels))


def test_an_error_shows_the_line_of_the_definition():
    def two_layers(x, first, second):
        hidden = ops.relu(x @ first)
        return hidden @ second

    line = two_layers.__code__.co_firstlineno + 2
    with refused("matmul", f"(at test_numpy_forms.py:{line}: return hidden @ second)"):
        defined(two_layers)(np.ones((2, 3)), np.ones((3, 4)), np.ones((5, 2)))
