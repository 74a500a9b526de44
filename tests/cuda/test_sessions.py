"""Sessions on CuPy arrays."""

import numpy as np
import pytest

import opsreg
from opsreg import OpError, Registry, Session
from opsreg.graph import Builder, gradients
from opsreg.graph.runtime import context as runtime
from opsreg.graph.runtime import placement
from tests.cuda.emulation import STATE
from tests.cuda.support import activity, assert_close, normal, upload
from tests.onnx.support import assert_same, parse, run
from tests.onnx.test_control import CASES

X = np.float32([[1, -2, 3], [4, 5, -6]])


def shape_arithmetic():
    g = Builder()
    x = g.input("x", ("N", 3))
    rows = g.gather(g.shape_of(x), [0])
    flat = g.reshape(x * np.float32([1, 2, 3]), g.concat(rows * 3, [1]))
    filled = g.fill(g.shape_of(flat), np.float32(2))
    return g.build(y=flat * filled / g.cast(rows, dtype="float32"), rows=rows)


@pytest.mark.parametrize("optimize", [True, False])
def test_shape_arithmetic_never_waits_for_the_device(optimize):
    session, x = Session(shape_arithmetic(), optimize=optimize), upload(X)
    expected = (X * np.float32([1, 2, 3])).reshape(6, 1), np.int64([2])
    assert_close(tuple(session.run({"x": x}).values()), expected)
    if optimize:
        assert not activity(lambda: session.run({"x": x}, "y")).waited
    assert_same(tuple(session.run({"x": X}).values()), expected)


def test_weights_move_once_and_no_output_aliases_them(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        runtime, "resident", lambda x, on: sizes.append(x.size) or placement.resident(x, on)
    )
    g = Builder()
    w = g.add(np.ones(500, "f4"), 1, name="w")
    session = Session(g.build(y=g.input("x", (None, 1)) + w, view=g.reshape(w, [500, 1])))
    for rows, fetch in ((1, None), (2, None), (2, ["view", "y"]), (3, None)):
        results = session.run({"x": upload(np.ones((rows, 1), "f4"))}, fetch)
        assert_close(results["y"], np.full((rows, 500), 3, "f4"))
        results["view"].fill(0)
    session.run({"x": upload(np.ones((1, 1), "f4"))}, hook=lambda *_: None)
    session.run({"x": upload(np.ones((1, 1), "f4"))}, "y", hook=lambda *_: None)
    assert sizes.count(500) == 2  # the folded weight, and its source for the runs with a hook


def test_data_on_two_devices_is_refused_unless_a_device_is_named():
    g = Builder()
    total = g.input("a", (2, 3)) + g.input("b", (2, 3))
    graph = g.build(y=g.reshape(total, g.input("shape", (1,), "int64")))
    feeds = {"a": upload(X), "b": X, "shape": np.int64([6])}
    with pytest.raises(OpError, match="a on cuda:0, b on cpu"):
        Session(graph).run(feeds)
    assert_close(Session(graph).run(feeds | {"b": upload(X)})["y"], 2 * X.ravel())
    assert_close(Session(graph, device="cuda").run(feeds)["y"], 2 * X.ravel())
    assert_same(Session(graph, device="cpu").run(feeds)["y"], 2 * X.ravel())


def test_a_cpu_only_op_and_a_narrow_dtype_visit_the_host():
    registry = Registry()
    opsreg.declare("hosted", inputs=["x"], kernel=np.sort, cpu_only=True, registry=registry)
    g = Builder(registry=registry)
    narrow = g.cast(g.hosted(-g.input("x", (2, 3))), dtype="float8_e4m3fn")
    y = Session(g.build(y=g.cast(narrow, dtype="float32") + 1)).run({"x": upload(X)})["y"]
    assert_close(y, np.sort(-X) + 1)


@pytest.mark.parametrize("name", CASES)
def test_control_flow_agrees_with_the_cpu(name):
    text, opset, runs = CASES[name]
    model = parse(text, opset)
    prepared = opsreg.onnx.backend.prepare(model, "CUDA")
    for inputs in runs:
        assert_same(prepared.run(inputs), run(model, *inputs))


@pytest.mark.parametrize(("device", "against"), [("cpu", "cuda"), ("cuda", "unoptimized")])
def test_diff_is_quiet_until_a_cuda_kernel_is_wrong(registry, device, against):
    model = parse("g (float[4, 9] x) => (float[4, 9] y) { a = Elu(x) b = Tanh(a) y = Softmax(b) }")
    assert opsreg.conformance.diff(model, against, device=device).passed
    opsreg.register_kernel("tanh", lambda x: x + 0, name="wrong", device="cuda", registry=registry)
    found = opsreg.conformance.diff(model, "cuda", registry=registry).divergences
    assert [(each.node, each.nearer) for each in found] == [("b", "cpu")]


def test_a_gradient_sees_the_noise_of_its_run(registry):
    @opsreg.define(registry=registry)
    def noisy(x):
        return opsreg.ops.dropout(x)[0] * opsreg.ops.random_normal(x.shape)

    g = Builder(registry=registry)
    session = Session(gradients(g.build(y=noisy(g.input("x", ("N",)))), "y", ["x"]))
    first, second = (session.run({"x": upload(np.ones(64, "f4"))}) for _ in range(2))
    assert_close(first["x.grad"], first["y"].get())
    assert (first["y"].get() != second["y"].get()).any()


def test_a_new_result_is_not_copied_and_any_other_is(cupy):
    g = Builder()
    x = g.input("x", (2, 3))
    y = x + 1
    outputs = {"y": y, "same": g.reshape(y, [6]), "fed": g.reshape(x, [6])}
    session, x = Session(g.build(**outputs)), upload(X)
    assert activity(lambda: session.run({"x": x}, "y")).launches == 1
    arrays = [x, *session.run({"x": x}).values()]
    assert len({each.data.ptr for each in arrays}) == 4
    assert_close(tuple(arrays[1:]), (X + 1, (X + 1).ravel(), X.ravel()))


def test_new_sizes_replan_with_values_that_change_sides():
    """A range is a constant of the plan up to a size, and computed on the device beyond it."""
    g = Builder()
    y = g.input("x", ("N",))
    for _ in range(3):
        places = g.range(np.int64(0), g.gather(g.shape_of(y), np.int64(0)), np.int64(1))
        y = y + g.cast(places, dtype="float32")
    session = Session(g.build(y=y))
    for size in (5, 6, 7, 1500, 1600, 8, 5):
        y = session.run({"x": upload(np.ones(size, "f4"))})["y"]
        assert_close(y, 1 + 3 * np.arange(size, dtype="f4"))


@pytest.mark.parametrize("dtype", ["float16", "bool", "complex128"])
@pytest.mark.parametrize(("axis", "sizes"), [(0, [2, 3]), (-1, [1, 0, 4]), (1, [1])])
def test_a_join_of_views(dtype, axis, sizes):
    parts = [np.moveaxis(normal((n, 3, 2), seed=n).round().astype(dtype), 0, axis) for n in sizes]
    on_gpu = [upload(x, "reversed") for x in parts]
    assert_close(opsreg.execute("concat", *on_gpu, axis=axis), np.concatenate(parts, axis), slack=0)
    if dtype != "complex128":
        assert activity(lambda: opsreg.execute("concat", *on_gpu, axis=axis)) == (1, False)


def test_dequantized_factors_are_multiplied_as_integers_without_a_copy_of_the_weights():
    random = np.random.default_rng(0)
    x, weights = random.integers(256, size=(3, 8)).astype("u1"), np.int8(20 * normal((8, 12)))
    g, half = Builder(), np.float32(0.5)
    left = g.dequantize_linear(g.input("x", x.shape, "uint8"), half, np.uint8(7))
    session = Session(g.build(y=left @ g.dequantize_linear(weights, half)))
    feeds = {"x": upload(x)}
    assert_close(session.run(feeds)["y"], np.float32((x - 7.0) @ weights / 4), slack=0)
    # To shift x, multiply, take off the zero point, and scale.
    assert activity(lambda: session.run(feeds)) == (4, False)


def test_a_run_checks_all_its_indices_in_one_wait_and_names_the_bad_node():
    g = Builder()
    x, first, second = g.input("x", (2, 3)), *(g.input(n, (2,), "int64") for n in ("a", "b"))
    session = Session(g.build(y=g.gather(g.gather(x, first), second, axis=1, name="columns")))
    feeds = {"x": upload(X), "a": upload(np.int64([1, 0])), "b": upload(np.int64([2, -3]))}
    assert_close(session.run(feeds)["y"], X[::-1, ::-2])
    waits = STATE.waits
    session.run(feeds)
    after_one = STATE.waits
    feeds["a"].get()
    assert after_one - waits == STATE.waits - after_one  # as many as a download takes
    with pytest.raises(OpError, match=r"columns.*from -3 to 2, got 3"):
        session.run(feeds | {"b": upload(np.int64([0, 3]))})
    assert_close(session.run(feeds)["y"], X[::-1, ::-2])


@pytest.mark.parametrize("start", [16, 8])
def test_the_gradients_of_slices_are_written_into_one_array(start):
    g = Builder()
    x, w = g.input("x", ("N", 32)), g.input("w", ("N", 1))
    y = g.concat(x[:, :16] * w, x[:, start : start + 16] - w, axis=1)
    graph = gradients(g.build(y=y), "y", "x")
    feeds = {"x": normal((5, 32)), "w": normal((5, 1))}
    session, on_gpu = Session(graph), {name: upload(array) for name, array in feeds.items()}
    expected = Session(graph, optimize=False).run(feeds)
    for name, actual in session.run(on_gpu).items():
        assert_close(actual, expected[name])
    assert sum("strided_slice_bp" in step.op for step in session.profile(on_gpu)) == 1
