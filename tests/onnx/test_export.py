"""Standard ONNX out, judged by onnx.checker and ONNX Runtime."""

import numpy as np
import onnx
import pytest

import opsreg
from opsreg import OpError, Registry, Session, ops
from opsreg.graph import Builder, gradients
from opsreg.onnx import export, load
from opsreg.onnx.exporting import exported, onnx_operators
from tests.onnx import test_control as control
from tests.onnx.support import assert_same, one_node, onnxruntime_session, parse, without_shapes

RANDOM = np.random.default_rng(0)
X = np.float32([[1, -2, 3], [4, 5, -6]])


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_agrees(graph, *runs, opset=None):
    model = exported(graph, opset)
    onnx.checker.check_model(model, full_check=True)
    assert [each.domain for each in model.opset_import] == [""]
    peer, session = onnxruntime_session(model, optimize=True), Session(graph)
    for feeds in runs:
        assert_same(peer.run(None, feeds), list(session.run(feeds).values()), 1e-4, 1e-5)
    return model


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_a_file_keeps_names_defaults_and_named_dimensions(tmp_path):
    g, path = Builder(), tmp_path / "m.onnx"
    x, gain = g.input("x", ("batch", "steps", 3)), g.input("gain", (2,), default=[1, 2])
    hidden = g.relu(x @ X.T, name="hidden")
    export(g.build(x, y=hidden * gain, again=hidden, one=g.constant(1.0)), path, opset=17)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)
    assert [node.op_type for node in model.graph.node][:3] == ["MatMul", "Relu", "Mul"]
    assert dims(model.graph.output[1]) == ["batch", "steps", 2]
    hidden = np.maximum(X @ X.T, 0)[None]
    expected = [X[None], hidden * np.float32([1, 2]), hidden, np.array(1.0)]
    assert_same(onnxruntime_session(path).run(None, {"x": X[None]}), expected)


@pytest.mark.parametrize("opset", [13, 18, 21, 24])
def test_a_users_ops_and_their_gradients_need_no_more_code(opset):
    registry = Registry()

    @opsreg.elementwise(registry=registry)
    def soft_gate(x, gate, sharpness=2.0):
        return x * opsreg.formula.log1p(opsreg.formula.exp(sharpness * gate))

    @opsreg.define(registry=registry)
    def add_rms_norm(x, residual, gain, *, epsilon=1e-5):
        h = soft_gate(x, residual, sharpness=0.5)
        return h / ops.sqrt(ops.reduce_mean(h * h, axes=(-1,), keepdims=True) + epsilon) * gain, h

    g = Builder(registry=registry)
    y, h = add_rms_norm(g.input("x", ("N", 5)), g.input("r", ("M", 5)), g.input("gain", (5,)))
    graph = gradients(g.build(loss=g.reduce_sum(y * y + h)), "loss", ["x", "r", "gain"])
    runs = [{"x": normal(n, 5), "r": normal(m, 5), "gain": normal(5)} for n, m in ((3, 3), (4, 1))]
    model = assert_agrees(graph, *runs, opset=opset)
    assert dims(model.graph.output[1]) == ["N", 5]


def test_a_definition_may_compute_with_sizes_that_are_open_but_not_branch_on_them():
    registry = Registry()

    @opsreg.define(registry=registry)
    def mix_heads(x):
        batch, steps, width = x.shape
        heads = ops.reshape(x, (batch, steps, 2, width // 2)) * steps**-0.5
        return ops.reshape(ops.tanh(heads) / heads.shape[-1], (batch * steps, width)) / batch

    @opsreg.define(registry=registry)
    def halve_if_long(x):
        return x / 2 if x.shape[1] > 1000 else x

    g = Builder(registry=registry)
    x = g.input("x", ("B", "T", 6))
    graph = gradients(g.build(y=mix_heads(x)), "y", ["x"])
    assert_agrees(graph, {"x": normal(2, 3, 6)}, {"x": normal(1, 7, 6)})
    with pytest.raises(OpError, match=r"halve_if_long .*needs a size that is not fixed"):
        exported(g.build(y=halve_if_long(x)))


def test_a_convolutional_networks_training_step_with_every_size_open():
    shapes = {"k": (4, 2, 3, 3), "b": (4,), "slope": (4, 1, 1), "up": (4, 2, 2, 2), "w": (2, 3)}
    g = Builder()
    p = {name: g.input(name, shape) for name, shape in shapes.items()}
    x = g.input("x", ("N", 4, "H", "W"))
    maps = g.conv(x, p["k"], p["b"], pads=(1, 0, 1, 1), strides=(2, 1), group=2)
    maps = g.max_pool(g.prelu(maps, p["slope"], shared_axes=(2, 3)), kernel_shape=(2, 2))
    maps = g.conv_transpose(maps, p["up"], strides=(2, 2))
    maps = g.average_pool(maps, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    logits = g.flatten_2d(g.global_average_pool(maps)) @ p["w"]
    graph = g.build(loss=g.reduce_sum(logits * logits))
    weights = {name: normal(*shape) for name, shape in shapes.items()}
    runs = [{"x": normal(*shape), **weights} for shape in ((2, 4, 8, 7), (1, 4, 5, 10))]
    assert_agrees(gradients(graph, "loss", ["x", *shapes]), *runs)


def test_all_that_has_no_form_is_named_at_once_and_nothing_is_written(tmp_path):
    registry, path = Registry(), tmp_path / "m.onnx"
    for name in ("mine", "relu"):
        opsreg.declare(name, inputs=["x"], kernel=lambda x: x, registry=registry, replace=True)
    g = Builder(registry=registry)
    graph = g.build(y=g.trilu(g.relu(g.mine(g.input("x", (2, 3)), name="first"))))
    path.write_bytes(b"old")
    with pytest.raises(OpError, match=r"opset 13: mine \(node 'first'.*; relu .*; trilu "):
        export(graph, path, opset=13)
    for opset in (12, 999, "new"):
        with pytest.raises(OpError, match="opset"):
            export(graph, path, opset=opset)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_the_opset_rises_only_as_far_as_an_op_needs():
    g = Builder()
    x = g.input("x", (2, 3))
    assert exported(g.build(y=-x)).opset_import[0].version == 21
    assert exported(g.build(y=g.cumprod(x))).opset_import[0].version == 26


@pytest.mark.parametrize("forced", [False, True])
def test_weights_go_beside_the_model_whole_or_not_at_all(forced, tmp_path, monkeypatch):
    if not forced:
        monkeypatch.setattr("opsreg.onnx.exporting._LARGEST_WEIGHTS", 4000)
    g, path = Builder(), tmp_path / "m.onnx"
    weights, codes = normal(400, 3).T, RANDOM.integers(-8, 8, (3, 401))
    packed = g.dequantize_linear(g.constant(codes, "int4"), np.float32(0.5))
    graph = g.build(y=g.input("x", (2, 3)) @ weights, z=packed)
    export(graph, path, external_data=forced)
    onnx.checker.check_model(path)
    assert path.stat().st_size < 1000 < 4800 < (tmp_path / "m.onnx.data").stat().st_size
    expected = [X @ weights, np.float32(codes / 2)]
    assert_same(onnxruntime_session(path).run(None, {"x": X}), expected)
    assert_same(list(Session(path).run({"x": X}).values()), expected)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OpError, match="No space"):
        export(g.build(y=g.constant(2 * weights)), path, external_data=forced)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


@pytest.mark.parametrize("rows", [0, "N"])
def test_the_gradient_of_padding_around_nothing(rows):
    g = Builder()
    x, value, upstream = g.input("x", (rows, 3)), g.input("value", ()), g.input("g", (None, 4))
    dx, dvalue = g.pad_bp(x, [1, 0, 1, 1], value, None, upstream)
    session = onnxruntime_session(exported(g.build(dx=dx, dvalue=dvalue)))
    feeds = {"x": X[:0], "value": np.array(1, "f4"), "g": np.ones((2, 4), "f4")}
    assert_same(session.run(None, feeds), [X[:0], np.float32(8)])


@pytest.mark.parametrize("op", ["max_pool", "average_pool"])
def test_results_known_to_be_empty_need_no_operator(op):
    """ONNX Runtime refuses to pool an image with no channels."""
    g, x = Builder(), np.zeros((2, 0, 4), "f4")
    y = g.op(op, image := g.input("x", x.shape), kernel_shape=[2])
    graph = g.build(y=y, dx=g.op(f"{op}_bp", image, y, kernel_shape=[2]))
    assert_same(onnxruntime_session(exported(graph)).run(None, {"x": x}), [x[..., :3], x])


def with_large_weights(weights):
    g = Builder()
    return g.build(y=g.input("x", (2, 3)) @ weights)


@pytest.mark.parametrize("name", ["latest.onnx", "links/latest.onnx", "links/m.onnx"])
def test_a_model_written_through_a_link_loads_by_either_name(name, tmp_path):
    link, target = tmp_path / name, tmp_path / "m.onnx"
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(target)
    for weights in normal(2, 3, 400):
        export(with_large_weights(weights), link, external_data=True)
        for path in link, target:
            assert_same(onnxruntime_session(path).run(None, {"x": X}), [X @ weights])
            assert_same(Session(path).run({"x": X})["y"], X @ weights)
    assert link.is_symlink()


def test_data_that_would_not_load_or_is_another_models_is_not_written(tmp_path):
    graph, inner = with_large_weights(normal(3, 400)), tmp_path / "inner"
    inner.mkdir()
    (other := tmp_path / "m.onnx.data").write_bytes(b"weights")
    (tmp_path / "latest.onnx").symlink_to(inner / "m.onnx")
    (inner / "n.onnx.data").symlink_to(other)
    for path, message in (tmp_path / "latest.onnx", "its data"), (inner / "n.onnx", "a link out"):
        with pytest.raises(OpError, match=message):
            export(graph, path, external_data=True)
        assert other.read_bytes() == b"weights" and not path.exists()


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (control.SQUEEZE_IF_ONE, [X]),
        (control.SQUEEZE_IF_ONE, [X[:, :1]]),
        (control.GROWING, [np.array(5), np.array(True), np.float32([1])]),
        (control.NESTED, [np.array(3), X]),
        (control.SCAN, [X[:, 0], X]),
        (control.SEQUENCES, [X, np.array(1)]),
        (control.OPTIONALS, [X]),
        (control.FUNCTIONS, [X]),
    ],
)
def test_control_flow_and_sequences(text, inputs):
    graph = load(parse(text))
    assert_agrees(graph, dict(zip(graph.inputs, inputs, strict=True)))


def test_an_operator_that_awaits_its_shapes_is_kept_only_if_its_meaning_is():
    model = without_shapes(one_node("Gemm", X, X, X[:1, :2], transB=1, opset=11))
    assert_agrees(load(model), {"x0": X, "x1": X, "x2": X[:1, :2]})
    with pytest.raises(OpError, match=r"Softmax .*opset 11"):
        exported(load(without_shapes(one_node("Softmax", X, opset=11), ranks=False)))


def test_small_results_keep_their_relative_accuracy():
    x = np.float32([-1e-20, 1e-8, -3e-5, 0.3, -0.9, 50])
    g = Builder()
    value = g.input("x", x.shape)
    model = exported(g.build(a=g.expm1(value), b=g.log1p(value)))
    assert_same(onnxruntime_session(model).run(None, {"x": x}), [np.expm1(x), np.log1p(x)], 1e-6, 0)


def test_an_op_says_what_onnx_calls_it():
    names = {"lrelu": ("LeakyRelu",), "conv": ("Conv",), "gather": ("Gather",), "cube": ()}
    assert {name: onnx_operators(opsreg.get_op(name)) for name in names} == names


def test_a_quantized_product():
    codes = RANDOM.integers(0, 256, (2, 3, 3)).astype("u1")
    scale, zero = np.float32(0.01), np.uint8(120)
    g = Builder()
    x = g.input("x", (3, 3), "uint8")
    graph = g.build(y=g.quantized_matmul(x, scale, zero, codes[0], scale, zero, 4 * scale, zero))
    assert_agrees(graph, {"x": codes[1]})


def test_a_loaded_gemm_is_one_operator_again():
    model = one_node("Gemm", X, X, X[0, :2], transB=1, constants=[1, 2])
    again = assert_agrees(load(model), {"x0": X})
    assert [node.op_type for node in again.graph.node] == ["Gemm"]


def test_a_transformers_training_step():
    shapes = {"table": (9, 8), "qkv": (8, 24), "gain": (8,), "bias": (8,), "head": (8, 3)}
    g = Builder()
    p = {name: g.input(name, shape) for name, shape in shapes.items()}
    x = g.gather(p["table"], g.input("ids", ("B", "T"), "int64"))
    q, k, v = g.split(x @ p["qkv"], parts=3, axis=-1)
    seen = g.input("seen", ("B", 1, 1, "T"), "bool")
    x = x + g.attention(q, k, v, seen, q_heads=2, kv_heads=2, causal=True)
    x = g.rms_norm(g.gelu(g.layer_norm(x + 100, p["gain"], p["bias"])), p["gain"])
    loss = g.softmax_cross_entropy(x[:, -1] @ p["head"], g.input("labels", ("B",), "int64"))
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    runs = [
        {
            "ids": RANDOM.integers(9, size=(batch, steps)),
            "seen": RANDOM.random((batch, 1, 1, steps)) < 0.7,
            "labels": RANDOM.integers(3, size=batch),
            **weights,
        }
        for batch, steps in ((3, 5), (1, 2))
    ]
    model = assert_agrees(gradients(g.build(loss=loss), "loss", shapes), *runs, opset=17)
    assert "double" not in onnx.printer.to_text(model)


def test_a_formula_with_angles_roundings_and_casts():
    f = opsreg.formula

    @opsreg.elementwise(registry=(registry := Registry()))
    def mixed(x, y):
        angles = f.sin(x) * f.cos(y) + f.tan(x / 9) + f.atan(x) + f.asin(y / 9) - f.acos(y / 9)
        steps = f.floor(x) + f.ceil(y) + f.trunc(x) + f.rint(y) + x // y + x % y + f.fmod(x, y)
        whole = f.cast(x, "int32")
        return angles + steps + abs(x) ** y, f.bitwise_xor(whole // 2, whole % 3), f.cast(y, "bool")

    g = Builder(registry=registry)
    a, b, c = mixed(g.input("x", ("N", 3)), g.input("y", (3,)))
    feeds = {"x": X * np.float32(1.1), "y": np.float32([1.7, -0.6, 2.5])}
    assert_agrees(g.build(a, b, c), feeds)
    assert_agrees(gradients(g.build(a=a), "a", ["x", "y"]), feeds)


def test_an_unknown_dtype_is_not_taken_for_float64():
    model = parse("g (float[2] x) => (double[2] y) { y = opsreg.cast<dtype=11>(x) }")
    model.graph.input[0].ClearField("type")
    assert [node.op_type for node in exported(load(model)).graph.node] == ["Cast"]


def test_a_division_in_float64_is_not_written_as_one_in_float32():
    g = Builder()
    codes = ops.quantize_linear(g.input("x", (2,)), np.float32(0.1), precision="float64")
    with pytest.raises(OpError, match="divides in float32"):
        exported(g.build(y=codes), 21)


@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_of_dropout_whose_settings_are_fed(training):
    g = Builder()
    settings = g.input("ratio", ()), g.input("training", (), "bool")
    y, mask = g.dropout(g.input("x", (40,)), *settings)
    graph = gradients(g.build(total=g.reduce_sum(y), mask=mask), "total", ["x"])
    feeds = {"x": np.ones(40, "f4"), "ratio": np.array(0.75, "f4"), "training": np.array(training)}
    total, *_, dx = onnxruntime_session(exported(graph)).run(None, feeds)
    assert set(dx.tolist()) <= ({0, 4} if training else {1})
    assert dx.sum() == total
