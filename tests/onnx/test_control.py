"""Control flow, sequences, functions and deferred conversion, also after saving and pickling."""

import pickle

import numpy as np
import pytest

from opsreg import OpError, Session
from opsreg.onnx import converters, load, save
from tests.onnx.support import assert_same, one_node, parse, run, run_onnxruntime, without_shapes

X = np.float32([[1, -2, 3], [4, 5, -6]])
FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'

SQUEEZE_IF_ONE = """g (float[N, M] x) => (float[] y) <int64[1] one = {1}> {
    columns = Shape<start=1>(x)  lone = Equal(columns, one)
    z = If<then_branch = t () => (float[] r) { r = Squeeze(x, one) },
           else_branch = e () => (float[] r) { r = Identity(x) }>(lone)
    y = Softmax(z) }"""
GROWING = """g (int64 n, bool go, float[1] x) => (float[?] y, float[?] sums) <float most = {9}> {
    y, sums = Loop<body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w, float s) {
        w = Concat<axis=0>(v, v)  s = ReduceSum<keepdims=0>(w)  d = Less(s, most) }>(n, go, x) }"""
NESTED = """g (int64 n, float[2, 3] x) => (float[2, 3] y) <int64 two = {2}, int64 zero = {0}> {
    y = Loop<body = b (int64 i, bool c, float[2, 3] v) => (bool d, float[2, 3] w) {
        d = Identity(c)  m = Mod(i, two)  even = Equal(m, zero)
        w = If<then_branch = t () => (float[2, 3] r) { r = Add(v, x) },
               else_branch = e () => (float[2, 3] r) { r = Mul(v, x) }>(even) }>(n, "", x) }"""
SCAN = """g (float[2] s, float[2, N] x) => (float[2] t, float[2, N] y) {
    t, y = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
        scan_output_axes=[1], scan_output_directions=[1],
        body = b (float[2] a, float[2] e) => (float[2] c, float[2] o) {
            c = Add(a, e)  o = Mul(c, s) }>(s, x) }"""
BATCHED_SCAN = """g (int64[2] n, float[2, 1] s, float[2, 3, 1] x)
    => (float[2, 1] t, float[2, 3, 1] y) {
    t, y = Scan<num_scan_inputs=1, directions=[1],
        body = b (float[1] a, float[1] e) => (float[1] c, float[1] o) {
            c = Add(a, e)  o = Neg(c) }>(n, s, x) }"""
SEQUENCES = """g (float[2, 3] x, int64 at) => (float[?, ?] y, int64 n, seq(float[]) kept) {
    columns = SplitToSequence<axis=-1, keepdims=0>(x)  picked = SequenceAt(columns, at)
    more = SequenceInsert(columns, picked, at)  kept = SequenceErase(more)
    n = SequenceLength(columns)
    scaled = SequenceMap<body = b (float[2] e) => (float[2] r) { r = Mul(e, picked) }>(more)
    y = ConcatFromSequence<axis=-1, new_axis=1>(scaled) }"""
OPTIONALS = """g (float[2, 3] x) => (bool a, bool b, float[2, 3] y, int64 n) {
    none = Optional<type = float[2]>()  some = Optional(x)  empty = SequenceEmpty<dtype=7>()
    a = OptionalHasElement(none)  b = OptionalHasElement(some)  y = OptionalGetElement(some)
    n = SequenceLength(empty) }"""
FUNCTIONS = f"""g (float[2, 3] x) => (float[2, 3] a, float[2, 3] b) <float low = {{0.0}}> {{
    a = local.Twice<slope=0.5>(x)  b = local.Leak(x, low) }}
    {FUNCTION} Twice <slope> (x) => (b) {{
        a = local.Leak<rate: float = @slope>(x)  b = local.Leak<rate: float = @slope>(a) }}
    {FUNCTION} Leak <rate: float = 0.25> (x, top) => (y) {{
        a = LeakyRelu<alpha: float = @rate>(x)  y = Clip(a, "", top) }}"""

CASES = {
    "if": (SQUEEZE_IF_ONE, 21, [[X], [X[:, :1]]]),
    "if_of_fixed_shape": (SQUEEZE_IF_ONE.replace("N, M", "2, 3"), 21, [[X]]),
    "loop": (
        GROWING,
        21,
        [[n, go, X[0, :1]] for n, go in ((2, True), (9, True), (0, True), (3, False))],
    ),
    "nested": (NESTED, 21, [[0, X], [5, X]]),
    "scan": (SCAN, 21, [[X[:, 0], X], [X[:, 1], X[:, :1]]]),
    "batched_scan": (BATCHED_SCAN, 8, [[np.int64([3, 2]), X[:, :1], X[..., None]]]),
    "sequences": (SEQUENCES, 21, [[X, 0], [X, -1], [X, -3]]),
    "optionals": (OPTIONALS, 21, [[X]]),
    "functions": (FUNCTIONS, 21, [[X]]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnxruntime(name, tmp_path):
    text, opset, runs = CASES[name]
    model = parse(text, opset)
    graph = load(model)
    save(graph, tmp_path / "saved.onnx")
    sessions = [
        Session(graph),
        Session(graph, optimize=False),
        Session(load(tmp_path / "saved.onnx")),
        pickle.loads(pickle.dumps(Session(load(without_shapes(model, ranks=False))))),
    ]
    # ONNX Runtime refuses a branch that does not suit fixed shapes, even if it is not taken.
    oracle = without_shapes(model) if name == "if_of_fixed_shape" else model
    for inputs in runs:
        expected = run_onnxruntime(oracle, *inputs)
        for session in sessions:
            results = session.run(dict(zip(graph.inputs, inputs, strict=True)))
            assert_same(list(results.values()), expected)


def test_a_scan_of_nothing_keeps_its_other_axes():
    assert_same(run(parse(SCAN), X[:, 0], X[:, :0]), [X[:, 0], X[:, :0]])


def test_a_loop_with_only_a_trip_count_ignores_the_bodys_condition():
    model = parse(GROWING.replace("(n, go, x)", '(n, "", x)'))
    assert run(model, 5, True, X[0, :1])[1].tolist() == [2, 4, 8, 16, 32]


def test_a_loops_output_is_held_to_the_size_limit():
    text = """g (int64 n) => (int64[?] y) {
        y = Loop<body = b (int64 i, bool c) => (bool c, int64 i) {}>(n, "") }"""
    with pytest.raises(OpError, match="max_tensor_bytes"):
        Session(load(parse(text)), max_tensor_bytes=800).run({"n": 2**60})


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        (SEQUENCES, [X, 3], "node 'picked': position: expected a place in a sequence of 3, got 3"),
        (SEQUENCES, [X, -4], "got -4"),
        (SEQUENCES.replace("Insert(columns, picked", "Insert(columns, at"), [X, 0], "dtype"),
        (OPTIONALS.replace("GetElement(some)", "GetElement(none)"), [X], "an empty optional"),
        (
            GROWING.replace("float s)", "float[?] w)").replace("[?] sums", "[] sums"),
            [2, True, X[0, :1]],
            "cannot join shapes",
        ),
        (GROWING.replace("int64 i, ", ""), [2, True, X[0, :1]], "a subgraph with 3 inputs"),
        (SCAN.replace("axes=[-1]", "axes=[2]"), [X[:, 0], X], "an axis from -2 to 1"),
        (SQUEEZE_IF_ONE.replace("Equal(columns, one)", "Equal(x, x)"), [X], "expected one bool"),
        (NESTED.replace("Mul(v, x)", "Mul(v, q)"), [1, X], "nothing defines its input 'q'"),
        (FUNCTIONS.replace("slope=0.5", "slop=0.5"), [X], "unknown attribute 'slop'"),
        (FUNCTIONS.replace("Clip(a, ", "local.Twice(a, "), [X], "calls itself"),
    ],
    ids=range(11),
)
def test_faults_are_named(text, inputs, message):
    with pytest.raises(OpError, match=message):
        run(parse(text), *inputs)


def test_functions_that_expand_without_measure_are_refused():
    doubling = (
        f"{FUNCTION} F{i} (x) => (y) {{ a = local.F{i + 1}(x) y = local.F{i + 1}(a) }}"
        for i in range(40)
    )
    text = f"g (float x) => (float y) {{ y = local.F0(x) }} {' '.join(doubling)}"
    with pytest.raises(OpError, match="expand to more than"):
        load(parse(f"{text} {FUNCTION} F40 (x) => (y) {{ y = Neg(x) }}"))


@pytest.fixture
def demanding(monkeypatch):
    """Makes Pow(x, k) mean x * (its last size) + 2 * k, by a converter that asks for both."""

    def convert(node):
        x, k = node.inputs
        return x * x.size(-1) + float((k + k).contents)

    converters.converter_for("", "Pow", 21)
    monkeypatch.setitem(converters._CONVERTERS, ("", "Pow"), [(range(99), convert)])


def test_a_converter_is_called_again_with_actual_sizes_and_contents(demanding, tmp_path):
    graph = load(without_shapes(one_node("Pow", X, X[0, 0])))
    save(graph, tmp_path / "deferred.onnx")
    for session in (Session(graph), Session(load(tmp_path / "deferred.onnx"), optimize=False)):
        for x, k in ((X, 1), (X, 5), (X.T, 5), (-X, 1)):
            assert_same(session.run({"x0": x, "x1": k})["y0"], x * x.shape[-1] + 2 * k)


def test_a_converter_that_folding_satisfies_leaves_plain_ops(demanding):
    session = Session(load(one_node("Pow", X, X[0, 0], constants=[1])))
    assert [node.op.name for node in session.graph.nodes] == ["Pow"]
    assert "Pow" not in [timing.op for timing in session.profile({"x0": X})]
    assert_same(session.run({"x0": X}, override={"x1": 2})["y0"], X * 3 + 4)


def test_a_constant_that_a_converter_read_cannot_be_overridden(monkeypatch, tmp_path):
    def convert(node):
        return node.inputs[0] * float(node.inputs[1].contents)

    converters.converter_for("", "Pow", 21)
    monkeypatch.setitem(converters._CONVERTERS, ("", "Pow"), [(range(99), convert)])
    save(load(one_node("Pow", X, X[0, 0], constants=[1])), tmp_path / "pinned.onnx")
    with pytest.raises(OpError, match="cannot override 'x1'"):
        Session(load(tmp_path / "pinned.onnx")).run({"x0": X}, override={"x1": 2})
