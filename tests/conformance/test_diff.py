"""`diff` is quiet on healthy models, and names exactly the nodes with planted faults."""

import importlib

import attrs
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import opsreg
from opsreg.cli import main
from opsreg.conformance import diff
from opsreg.graph.passes import PASSES
from tests.onnx.support import parse

CHAIN = """g (float[N, 8, 8] x) => (float[N, 8, 8] y) {
    a = MatMul(x, x)  b = Tanh(a)  c = Add(b, x)  d = Tanh(c)  y = Softmax<axis = 1>(d) }"""
MIXED = """g (float[4] x, bool c, string[2] s) => (float[8] y, float[4] z, string[2] t) {
    r = RandomUniformLike(x)  dead = Neg(x)  q = SequenceConstruct(x, r)
    y = ConcatFromSequence<axis = 0>(q)  t = StringConcat(s, s)
    z = If(c) <then_branch = a () => (float[4] u) { u = Exp(x) },
               else_branch = b () => (float[4] v) { v = Abs(x) }> }"""


def nodes(findings):
    return [each.node for each in findings]


def command(*arguments):
    return CliRunner().invoke(main, ["diff", *map(str, arguments)])


@pytest.mark.parametrize("fault", [0, 1e-4, 1])
def test_exactly_the_faulty_nodes_are_named(registry, fault):
    def wrong(x):
        return np.tanh(x) * np.float32(1 + fault)

    opsreg.register_kernel("tanh", wrong, name="wrong", registry=registry)
    result = diff(parse(CHAIN), registry=registry)
    assert result.compared == 5
    assert nodes(result.divergences) == (["b", "d"] if fault else [])
    assert all(each.nearer == "onnxruntime" for each in result.divergences)


def test_the_old_softmax_of_the_reference_is_found_and_saved(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(parse(CHAIN, opset=11), path)
    assert command(path).exit_code == 0
    found = command(path, "--against", "onnx.reference", "--save", tmp_path)
    assert found.exit_code == 1
    assert "y (Softmax) diverges" in found.output and "opsreg is nearer" in found.output
    saved = tmp_path / "1_y.onnx", "--inputs", tmp_path / "1_y.npz"
    assert "1 compared, 1 diverging" in command(*saved, "--against", "onnx.reference").output
    assert command(path, "--against", "nothing").exit_code == 2


def test_a_faulty_pass_is_found(monkeypatch):
    def dropping_a_step(graph, runtime):
        rewired = (n.rewired({"c": "b"}) if n.outputs == ("d",) else n for n in graph.nodes)
        return attrs.evolve(graph, nodes=tuple(n for n in rewired if n.outputs != ("c",)))

    assert diff(parse(CHAIN), "unoptimized").passed
    for name in list(PASSES)[1:]:
        monkeypatch.setitem(PASSES, name, lambda graph, runtime: graph)
    monkeypatch.setitem(PASSES, "faulty", dropping_a_step)
    (found,) = diff(parse(CHAIN), "unoptimized").divergences
    assert (found.node, found.nearer) == ("d", "unoptimized")


def test_subgraphs_sequences_and_strings_are_compared():
    result = diff(parse(MIXED))
    assert result.passed and result.compared == 4
    assert nodes(result.skipped) == ["r", "dead"]


TANH = "e = Abs(v)  s = Tanh(e)  u = Sqrt(s)"
INSIDE = {
    "y/else_branch/s": f"""<bool no = {{0}}> {{ v = Neg(x)  y = If(no) <
        then_branch = a () => (float[4] t) {{ t = Tanh(x) }},
        else_branch = b () => (float[4] u) {{ {TANH} }}> }}""",
    "y/body/s": f"""<int64 n = {{3}}> {{ y = Loop(n, "", x) <
        body = turn (int64 i, bool c, float[4] v) => (bool c, float[4] u) {{ {TANH} }}> }}""",
    "z/body/s": f"""{{ z = Scan(x) <num_scan_inputs = 1, body = turn (float v) => (float u)
        {{ {TANH} }}>  y = Neg(z) }}""",
    "q/body/w/then_branch/s": f"""<bool yes = {{1}}> {{ p = SequenceConstruct(x)
        q = SequenceMap(p) <body = each (float[4] v) => (float[4] w) {{ w = If(yes) <
            then_branch = a () => (float[4] u) {{ {TANH} }},
            else_branch = b () => (float[4] t) {{ t = Neg(v) }}> }}>
        y = ConcatFromSequence<axis = 0>(q) }}""",
}


@pytest.mark.parametrize("path", INSIDE)
def test_a_faulty_node_is_found_inside_control_flow(path, registry):
    model = parse(f"g (float[4] x) => (float[4] y) {INSIDE[path]}")
    assert diff(model).passed and diff(model, "unoptimized").passed
    opsreg.register_kernel("tanh", lambda x: np.tanh(x) / 2, name="wrong", registry=registry)
    (found,) = diff(model, registry=registry).divergences
    assert (found.node, found.op, found.nearer) == (path, "Tanh", "onnxruntime")
    assert nodes(diff(found.model, inputs=found.inputs, registry=registry).divergences) == ["s"]


def test_a_fault_that_shows_in_a_later_iteration_is_found(registry):
    def wrong(x):
        return np.tanh(np.minimum(x, 1))

    opsreg.register_kernel("tanh", wrong, name="wrong", registry=registry)
    model = parse(f"g (float[4] x) => (float[4] y) {INSIDE['z/body/s']}")
    inputs = {"x": np.float32([0.1, 0.5, 2, 0.3])}
    (found,) = diff(model, inputs=inputs, registry=registry).divergences
    assert found.op == "Tanh" and "in iteration 2" in found.message


def with_maps(text):
    model = parse(text)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def classifier(labels="4, 5, 6", op="Softmax"):
    return with_maps(f"""g (map(int64, float) m) => (seq(map(int64, float)) y) {{
        x = ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2, 3]>(m)  p = {op}(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [{labels}]>(p) }}""")


@pytest.mark.parametrize(
    ("against", "passes"),
    [
        ("onnxruntime", True),
        ("unoptimized", True),
        (classifier(), True),
        (classifier(op="Sigmoid"), False),
        (classifier(labels="5, 4, 6"), False),
        (classifier(labels="4, 5, 7"), False),
    ],
)
def test_maps_are_compared_key_by_key(against, passes):
    result = diff(classifier(), against, inputs={"m": {1: 0.5, 3: -1.0}})
    assert result.passed == passes and not result.skipped


def test_a_map_is_read_from_a_file(tmp_path):
    onnx.save(classifier(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **{"m/keys": [1, 3], "m/values": [0.5, -1]})
    assert "3 compared" in command(tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz").output


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimized"])
@pytest.mark.parametrize("given", [None, np.float32([1, 2])])
def test_optionals_and_growing_sequences_are_compared(against, given):
    model = parse("""g (optional(float[2]) o, float[2] x) => (seq(float[2]) y, optional(float[2]) z)
        <int64 n = {2}> { has = OptionalHasElement(o)  empty = SequenceEmpty()  z = Optional(x)
        a = If(has) <then_branch = a () => (float[2] t) { t = OptionalGetElement(o) },
                     else_branch = b () => (float[2] u) { u = Neg(x) }>
        y = Loop(n, "", empty) <body = turn (int64 i, bool c, seq(float[2]) s)
            => (bool c, seq(float[2]) r) { r = SequenceInsert(s, a) }> }""")
    result = diff(model, against, inputs={"o": given})
    assert result.passed and not result.skipped


def test_a_fault_in_a_fused_kernel_is_found(monkeypatch):
    """Only the product's own epilogue is wrong: each node alone is right."""
    linalg = importlib.import_module("opsreg.kernels.cpu.linalg.linalg")
    right = linalg.Epilogue.of

    monkeypatch.setattr(linalg.Epilogue, "of", lambda formula, sizes: right(None, sizes))
    model = parse("g (float[40, 40] x) => (float[40, 40] y) { a = MatMul(x, x)  y = Tanh(a) }")
    assert diff(model).passed
    (found,) = diff(model, "unoptimized").divergences
    assert (found.node, found.nearer) == ("a + y", "unoptimized")


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimized"])
def test_float16_loops_and_external_data_raise_no_alarm(against, tmp_path):
    model = parse("""g (float16[8, 8] x) => (float16[8, 8] y) <int64 n = {3}, bool go = {1}> {
        a = MatMul(x, w)  b = Sigmoid(a)
        y = Loop(n, go, b) <body = turn (int64 i, bool c, float16[8, 8] v)
            => (bool more, float16[8, 8] u) { more = Identity(c)  u = Add(v, b) }> }""")
    weights = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=64)
    result = diff(tmp_path / "m.onnx", against)
    assert result.passed and result.compared >= 2 and not result.skipped


def test_float8_results_are_compared_as_numbers():
    assert diff(parse("g (float[9] x) => (float8e4m3fn[9] y) { y = Cast<to = 17>(x) }")).passed


def test_comparing_nothing_is_no_pass():
    result = diff(parse("g (float[4] x) => (float[4] y) { y = opsreg.relu(x) }"))
    assert not result.passed
    assert "onnxruntime cannot run it" in result.skipped[0].reason


@pytest.mark.download
def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert command(path).exit_code == 0
    assert command(path, "--against", "unoptimized").exit_code == 0
    # Its softmaxes are over the last axis, the only one for which onnx.reference is right.
    model = onnx.load(path)
    softmaxes = [node for node in model.graph.node if node.op_type == "Softmax"]
    for node in softmaxes:
        node.attribute[0].i = 2
    assert nodes(diff(model, "onnx.reference").divergences) == [node.name for node in softmaxes]
