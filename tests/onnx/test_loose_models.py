"""Models that break the letter of the specification, as exporters write them."""

import pickle

import numpy as np
import pytest

from opsreg import OpError, Session
from opsreg.graph import Builder, gradients
from opsreg.onnx import load, save
from opsreg.onnx.exporting import exported
from tests.onnx.support import assert_same, one_node, parse, run, run_onnxruntime, without_shapes

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("declared", ["N, 2", "6", "1, 2, 3"])
def test_a_wrong_output_shape_is_a_warning(declared):
    with pytest.warns(UserWarning, match=r"'y' is declared as .*, but is float32\[N, 3\]"):
        graph = load(parse(f"g (float[N, 3] x) => (float[{declared}] y) {{ y = Neg(x) }}"))
    assert_same(Session(graph).run({"x": X})["y"], -X)


def test_one_name_may_stand_for_two_sizes():
    """Were the names believed, `a` would pass for the shape of the sum, and 2 for what is left."""
    graph = load(
        parse("""g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y, int64[2] s)
        <int64[2] to = {0, -1}> { t = Add(a, b)  y = Relu(t)  r = Reshape(y, to)  s = Shape(r) }""")
    )
    assert graph.specs["y"].shape == graph.specs["a"].shape == ("n", 3)
    assert graph.specs["t"].shape == (None, 3)
    trainer = gradients(graph, "y", ["a", "b"])
    feeds = {"a": X[:1], "b": X}
    results = pickle.loads(pickle.dumps(Session(trainer))).run(feeds)
    expected = [X + X[:1], np.int64([2, 3]), np.full((1, 3), 2, "f4"), np.ones_like(X)]
    assert_same(list(results.values()), expected)
    assert_same(run_onnxruntime(exported(trainer), *feeds.values()), expected)


def test_a_builders_names_are_still_promises():
    g = Builder()
    graph = g.build(y=g.input("a", ("n", 3)) + g.input("b", ("n", 3)))
    with pytest.raises(OpError, match="expected n = "):
        Session(graph).run({"a": X[:1], "b": X})


@pytest.mark.parametrize("shape", ["[1]", ""])
def test_a_loop_body_gets_its_counter_and_condition_as_it_declares_them(shape, tmp_path):
    model = parse(f"""g (int64 n, bool[1] c, float[2, 3] x) => (float[] rows, bool[] flags) {{
        rows, flags = Loop(n, c) <body = b (int64{shape} i, bool{shape} go)
        => (bool{shape} on, float[] row, bool[] flag) {{
            on = Identity(go)  row = Gather(x, i)  flag = Not(go) }}> }}""")
    extra = (1,) * bool(shape)
    expected = [X.reshape(2, *extra, 3), np.zeros((2, *extra), bool)]
    save(load(model), tmp_path / "m.onnx")
    for source in (model, tmp_path / "m.onnx"):
        results = Session(load(source)).run({"n": 2, "c": [True], "x": X})
        assert_same(list(results.values()), expected)


@pytest.mark.parametrize("placeholder", [(0, 1), (0, 0), (0, 3)])
def test_concat_skips_an_empty_operand_of_other_sizes(placeholder):
    empty = np.zeros(placeholder, "f4")
    model = one_node("Concat", X, empty, X, axis=0)
    constant = one_node("Concat", X, empty, X, axis=0, constants=[1])
    for variant in (model, without_shapes(model), without_shapes(constant)):
        assert_same(run(variant, X, empty, X), [np.concatenate([X, X])])
    trainer = Session(gradients(load(without_shapes(model)), "y0", ["x0", "x1"]))
    _, dx, de = trainer.run({"x0": X, "x1": empty, "x2": X}).values()
    assert_same([dx, de], [np.ones_like(X), empty])
    with pytest.raises(OpError, match="apart from axis 0"):
        run(without_shapes(model), X, X.T, X)


@pytest.mark.parametrize(
    ("values", "dtype", "options", "expected"),
    [
        ([2**53 + 1, -(2**60) - 1, 0], "int64", {}, [2**53 + 1, -(2**60) - 1, 0]),
        ([2**63 + 3, 2, 1], "uint64", {"lambd": 1.5, "bias": 1.0}, [2**63 + 2, 1, 0]),
        ([-3, -2, 2, 3], "int8", {"lambd": 2.0, "bias": -1.0}, [-4, 0, 0, 4]),
        ([-1, 0, 1], "int8", {"lambd": -0.5, "bias": 2.0}, [1, 2, -1]),
        ([-128, 127], "int8", {"lambd": 300.0}, [0, 0]),
    ],
)
def test_shrink_keeps_integers_exact(values, dtype, options, expected):
    x = np.array(values, dtype)
    assert_same(run(one_node("Shrink", x, **options), x), [np.array(expected, dtype)])


# Where ONNX Runtime answers otherwise.


def test_the_mean_of_nothing_is_nan():
    x = np.zeros((2, 0), "f4")
    model = one_node("ReduceMean", x, np.int64([1]), keepdims=0)
    assert_same(run(model, x, np.int64([1])), [np.full(2, np.nan, "f4")])


@pytest.mark.parametrize("value", [0, 7])
def test_nonzero_of_a_scalar_has_no_rows(value):
    x = np.float32(value)
    assert run(one_node("NonZero", x), x)[0].shape == (0, int(value != 0))


def test_a_backward_slice_that_ends_at_the_largest_integer_is_empty():
    bounds = [np.int64([each]) for each in (-1, 2**63 - 1, 1, -1)]
    model = one_node("Slice", X, *bounds, constants=[1, 2, 3, 4])
    assert run(model, X)[0].shape == run_onnxruntime(exported(load(model)), X)[0].shape == (2, 0)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_prelu_slope_never_enlarges_its_input(dtype):
    x, slope = (-X).astype(dtype), np.full((1, 1, 3), 2, dtype)
    assert_same(run(one_node("PRelu", x, slope), x, slope), [2 * x])
    wider = np.ones((2, 1, 3), dtype)
    with pytest.raises(OpError):
        run(one_node("PRelu", x, wider), x, wider)
