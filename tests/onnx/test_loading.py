"""What `load` accepts, and how it refuses the rest."""

import contextlib
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opsreg
from opsreg import OpError, Registry, Session
from opsreg.onnx import backend, load
from opsreg.onnx.schemas import REVIEWED_OPSETS
from tests.onnx.support import assert_same, one_node, parse, run, without_shapes

X = np.float32([-2, 3])
HEAD = "g (float[2] x) => (float[2] y)"
WEIGHTED = f"{HEAD} <float[2] w = {{10, 20}}> {{ y = Add(x, w) }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEAD} {{ a = Relu(y) y = Relu(a) }}", "'a' -> 'y'.* form a cycle"),
        (f"{HEAD} {{ y = Add(x, y) }}", "form a cycle"),
        (
            f"{HEAD} {{ y = Relu(xx) }}",
            "node 'y': nothing defines its input 'xx'. Did you mean 'x'",
        ),
        (f"{HEAD} {{ z = Relu(x) }}", "nothing defines the output 'y'"),
        (f"{HEAD} {{ y = Relu(x) y = Neg(x) }}", "node 'y': .* two values"),
        (f"{HEAD} {{ x = Constant<value_int=1>() y = Neg(x) }}", "node 'x': .* two values"),
        (f"{HEAD} {{ y = LeakyRelu<alpah=1.0>(x) }}", "node 'y'.*'alpah'. Did you mean 'alpha'"),
        (f'{HEAD} {{ y = LeakyRelu<alpha="1">(x) }}', "alpha: expected FLOAT, got STRING"),
        (f"{HEAD} {{ y = opsreg.lrelu<beta=1.0>(x) }}", "node 'y'.*unknown attribute 'beta'"),
        (f"{HEAD} {{ y = Cast(x) }}", "'to' is required"),
        (f"{HEAD} {{ y = Cast<to=99>(x) }}", "node 'y'.*element type 99"),
        (f"{HEAD} {{ y = Add(x) }}", "inputs: expected at least 2, got 1"),
        (f"{HEAD} {{ y, z = Relu(x) }}", "outputs: expected at most 1, got 2"),
        (f"{HEAD} {{ y, z = opsreg.relu(x) }}", "gives no output 1"),
        (f"{HEAD} <float[3] w = {{1, 2, 3}}> {{ y = Add(x, w) }}", r"node 'y'.*\(2,\).*\(3,\)"),
        (f"{HEAD} <double w = {{1}}> {{ y = Add(x, w) }}", "node 'y'.*float32.*got float64"),
        (f"{HEAD} {{ y = Cast<to=7>(x) }}", r"'y' is declared as float32\[2\], but is int64\[2\]"),
        ("g (float[2] x, float[2] x) => (float[2] x) {}", "'x' is given to two values"),
        ("g (map(int64, float) x) => (float y) { y = Relu(x) }", "a tensor, got map"),
        (f"{HEAD} {{ s = SequenceConstruct(x) y = Relu(s) }}", "expected a tensor, got sequence"),
    ],
)
def test_a_faulty_model_is_refused_when_it_is_loaded(text, message):
    with pytest.raises(OpError, match=message):
        load(parse(text))


def test_all_that_is_unsupported_is_listed_at_once():
    branch = "b () => (float[2] r) { r = local.Inner(x) }"
    model = parse(
        f"""{HEAD} {{ a = Nope(x) b = Gelu(a) c = other.Thing(b) d = opsreg.nothing(c)
        y = If<then_branch = {branch}, else_branch = {branch}>(d) }}""",
        opset=19,
    )
    with pytest.raises(OpError) as caught:
        load(model)
    for part in ("Nope", "Gelu (ai.onnx opset 19", "Thing (other is not", "nothing", "Inner"):
        assert part in str(caught.value)
    with pytest.raises(OpError, match=r"Relu \(ai.onnx opset 999"):
        load(one_node("Relu", X, opset=999))


def test_every_truncation_of_a_file_is_refused_by_name(tmp_path):
    data, path = one_node("Add", X, X, constants=[1]).SerializeToString(), tmp_path / "cut.onnx"
    for contents in (*(data[:n] for n in range(len(data))), b"hello\n", pickle.dumps(X)):
        path.write_bytes(contents)
        with pytest.raises(OpError, match=r"cut\.onnx"):
            load(path)
    for unreadable in (tmp_path, tmp_path / "absent.onnx"):
        with pytest.raises(OpError, match=unreadable.name):
            load(unreadable)


def test_a_damaged_file_runs_or_gets_an_op_error():
    model = parse(
        """g (float[N] x, bool c) => (float[N] y) <float[2] w = {1, 2}> {
        a = LeakyRelu<alpha=0.5>(x)  k = Constant<value = float {2}>()  s = opsreg.elu(a)
        y = If<then_branch = t () => (float[2] r) { r = Add(s, w) },
               else_branch = e () => (float[2] r) { r = local.F(a, k) }>(c) }
        <domain: "local", opset_import: ["" : 21]> F (p, q) => (r) { r = Mul(p, q) }"""
    )
    data, random = model.SerializeToString(), np.random.default_rng(0)
    ran = 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        with contextlib.suppress(OpError):
            ran += bool(Session(load(bytes(damaged))).run({"x": X, "c": True}))
    assert 0 < ran < 1000


def test_nodes_may_come_in_any_order():
    assert_same(run(parse(f"{HEAD} {{ y = Neg(a) a = Relu(x) }}"), X), [np.float32([0, -3])])


def test_names_are_only_names():
    name = "x); raise SystemExit #\n'\"{0}%s"
    model = one_node("Elu", X)
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    assert_same(Session(load(model)).run({name: X})["y0"], np.float32([np.expm1(-2), 3]))


@pytest.fixture
def external(tmp_path):
    """Writes a model whose weight is said to be in some other file."""
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path / "outside.bin", folder / "w.bin"):
        place.write_bytes(np.float32([0, 10, 20]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")

    def write(**entries):
        model = parse(WEIGHTED)
        tensor = model.graph.initializer[0]
        tensor.ClearField("float_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": "w.bin", "offset": 4, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
        (folder / "m.onnx").write_bytes(model.SerializeToString())
        return folder / "m.onnx"

    return write


def test_external_data_is_read_from_the_models_folder(external):
    assert Session(load(external(length=8))).run({"x": X})["y"].tolist() == [8, 23]
    with pytest.raises(OpError, match="load the model from its path"):
        load(external().read_bytes())


def test_bad_external_data_is_refused(external, tmp_path):
    for entries, message in [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": tmp_path / "outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"length": 12}, "no 12 bytes at offset 4"),
        ({"length": 4}, "shape"),
        ({"offset": -4}, "at offset -4"),
        ({"offset": "four"}, "four"),
    ]:
        with pytest.raises(OpError, match=rf"m\.onnx: tensor 'w': .*{message}"):
            load(external(**entries))


def test_stored_tensors_are_held_to_the_limit_and_to_their_shapes():
    with pytest.raises(OpError, match=r"tensor 'w'.*8 bytes, past the limit of 7"):
        load(parse(WEIGHTED), max_tensor_bytes=7)
    for size, message in ((2**40, "max_tensor_bytes"), (3, "shape"), (-1, "negative")):
        model = parse(WEIGHTED)
        model.graph.initializer[0].dims[0] = size
        with pytest.raises(OpError, match=f"tensor 'w'.*{message}"):
            load(model)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_constants(indices):
    def constant(shape):
        parts = numpy_helper.from_array(X), numpy_helper.from_array(np.int64(indices))
        return one_node("Constant", sparse_value=helper.make_sparse_tensor(*parts, shape))

    assert_same(run(constant((2, 2))), [np.float32([[0, -2], [3, 0]])])
    for shape in ((1, 1), (2**30, 2**30)):
        with pytest.raises(OpError, match="sparse tensor"):
            load(constant(shape))


@pytest.mark.parametrize("domain", ["opsreg", "com.example"])
def test_a_users_op_runs_after_its_one_declaration(domain):
    registry = Registry()

    @opsreg.elementwise(registry=registry)
    def scaled_square(x, scale=1.0):
        return scale * x * x

    model = one_node("scaled_square", X, domain=domain, opset=1, scale=0.5)
    assert Session(load(model, registry=registry)).run({"x0": X})["y0"].tolist() == [2, 4.5]
    with pytest.raises(OpError, match="unsupported operators: scaled_square"):
        load(model)


def test_a_built_in_op_does_not_answer_for_another_vendors_operator():
    with pytest.raises(OpError, match="unsupported operators: relu"):
        load(one_node("relu", X, domain="com.example", opset=1))


def test_one_session_serves_every_rank_of_an_input_without_a_shape():
    session = Session(load(without_shapes(one_node("Softmax", X, opset=11), ranks=False)))
    for shape in ((2, 4), (2, 2, 3), (1, 5)):
        expected = np.full(shape, shape[0] / np.prod(shape), "f4")
        assert_same(session.run({"x0": np.zeros(shape, "f4")})["y0"], expected)


def test_the_backend_takes_lists_dicts_and_single_nodes():
    prepared = backend.prepare(parse(WEIGHTED))
    assert prepared.run([X])[0].tolist() == prepared.run({"x": X})["y"].tolist() == [8, 23]
    for inputs, message in (([], "missing feed"), ([X, X], "surplus feed")):
        with pytest.raises(OpError, match=message):
            prepared.run(inputs)
    assert backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [X, -X])[0][1] == 6
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")


@pytest.mark.parametrize("length", [3000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_long_chain_needs_no_recursion(length):
    nodes = [helper.make_node("Add", [f"v{i}", "one"], [f"v{i + 1}"]) for i in range(length)]
    ends = [helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, [1]) for i in (0, length)]
    one = numpy_helper.from_array(np.float32(1), "one")
    model = helper.make_model(helper.make_graph(nodes[::-1], "chain", ends[:1], ends[1:], [one]))
    session = pickle.loads(pickle.dumps(Session(load(model))))
    assert session.run({"v0": [0]})[f"v{length}"] == length


def test_old_models_list_weights_as_inputs_but_they_are_constants():
    model = parse("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }")
    assert load(model).inputs == ("x", "w")
    model.ir_version = onnx.IR_VERSION_2017_11_3
    assert load(model).inputs == ("x",)


def test_external_data_may_omit_its_length_before_the_end_of_the_file(external):
    assert Session(load(external(offset=0))).run({"x": X})["y"].tolist() == [-2, 13]


def test_external_data_may_be_linked_as_in_the_hugging_face_cache(external, tmp_path):
    model, blobs = external(), tmp_path / "blobs"
    blobs.mkdir()
    for name in ("m.onnx", "w.bin"):
        (model.parent / name).rename(blobs / f"blob of {name}")
        (model.parent / name).symlink_to(f"../blobs/blob of {name}")
    assert Session(load(model)).run({"x": X})["y"].tolist() == [8, 23]
    for location in ("../blobs/blob of w.bin", "link.bin"):
        with pytest.raises(OpError, match="outside the model's folder"):
            load(external(location=location))


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("name", ["m.textproto", "m.pbtxt", "m.json", "m.onnxtxt"])
def test_text_formats(name, tmp_path):
    path = tmp_path / name
    onnx.save(parse(WEIGHTED), path)
    assert Session(load(path)).run({"x": X})["y"].tolist() == [8, 23]
    opsreg.onnx.save(load(path), path)
    assert Session(load(path)).run({"x": X})["y"].tolist() == [8, 23]
    for contents in (b"{ not a model", b"\xff\xfe", b""):
        path.write_bytes(contents)
        with pytest.raises(OpError, match=f"{name}: not an ONNX model"):
            load(path)


def test_functions_may_call_each_other_50_levels_deep():
    def nested(depth):
        header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
        calls = ["Neg", *(f"local.F{level}" for level in range(depth))]
        functions = (f"{header} F{i} (a) => (b) {{ b = {calls[i]}(a) }}" for i in range(depth))
        return parse(f"{HEAD} {{ y = {calls[-1]}(x) }} {' '.join(functions)}")

    assert_same(run(nested(50), X), [-X])
    with pytest.raises(OpError, match="more than 50 levels"):
        load(nested(51))


def test_an_operator_that_changed_since_it_was_reviewed_is_refused(monkeypatch):
    """Relu last changed in opset 14 and Neg in 13, so to an opsreg that knew 13 Relu is new."""
    monkeypatch.setitem(REVIEWED_OPSETS, "", 13)
    assert_same(run(one_node("Neg", X), X), [-X])
    with pytest.raises(OpError, match=r"Relu \(.*version 14 is newer.*upgrade opsreg"):
        load(one_node("Relu", X))
    assert not backend.is_compatible(one_node("Relu", X))


def test_an_opset_that_onnx_lacks_says_what_to_upgrade():
    with pytest.raises(OpError, match=r"up to opset \d+: upgrade onnx and opsreg"):
        load(one_node("Relu", X, opset=999))


def test_the_backend_knows_its_devices_its_operators_and_other_domains():
    assert backend.prepare(parse(WEIGHTED), "CPU:0").run([X])[0].tolist() == [8, 23]
    assert backend.is_compatible(parse(WEIGHTED), "CPU:0")
    assert not backend.is_compatible(parse(f"{HEAD} {{ y = Nope(x) }}"))
    assert not backend.supports_device("CPU:1")
    old = {"classes_strings": ["a", "b"]}
    new = {"keys_strings": ["a", "b"], "values_int64s": [0, 1]}
    for attributes in (old, new):
        node = helper.make_node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", **attributes)
        assert backend.run_node(node, [np.array(["b", "c"], object)])[0].tolist() == [1, -1]
