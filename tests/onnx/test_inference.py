"""onnxruntime's interface, with onnxruntime as the judge."""

import numpy as np
import onnx
import onnxruntime
import pytest

import opsreg
from opsreg import OpError
from tests.onnx.support import assert_same, one_node, parse

MODEL = parse("""described (float[N, ?, 3] x, int64[] u, string s, seq(float[2]) q,
    optional(float[2]) maybe, float[1] w = {2})
    => (float[A, B, C] y, int64[] v, string t, seq(float[]) r, bool has) {
    y = Mul(x, w)  v = Neg(u)  t = Identity(s)  r = Identity(q)
    has = OptionalHasElement(maybe) }""")
MODEL.producer_name, MODEL.doc_string, MODEL.model_version = "a test", "What it is.", 3
onnx.helper.set_model_props(MODEL, {"labels": "cat, dog"})
X = np.arange(6, dtype="f4").reshape(2, 1, 3)
FEEDS = {"x": X, "u": [1, 2], "s": np.array("a", object), "q": [np.ones(2, "f4")]}


def program(ort, source):
    """Written for onnxruntime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("N", 2)
    assert "CPUExecutionProvider" in ort.get_available_providers()
    session = ort.InferenceSession(source, sess_options=options, providers=["CPUExecutionProvider"])
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    facts = [
        [[(arg.name, arg.type, arg.shape) for arg in each] for each in lists],
        {name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"},
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().intra_op_num_threads,
    ]
    value = ort.OrtValue.ortvalue_from_numpy(X + 1)
    facts.append((value.shape(), value.data_type(), value.device_name(), value.is_tensor()))
    results = [
        session.run(None, FEEDS),
        session.run([], {**FEEDS, "maybe": np.ones(2, "f4")}, ort.RunOptions()),
        session.run(["v", "y"], {**FEEDS, "x": value, "w": np.float32([5])}),
    ]
    return facts, results


@pytest.mark.parametrize("kind", ["bytes", "path", "text"])
def test_a_program_runs_alike_after_changing_its_import(kind, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(MODEL, path)
    source = {"bytes": path.read_bytes(), "path": path, "text": str(path)}[kind]
    facts, results = program(opsreg.onnx, source)
    expected_facts, expected = program(onnxruntime, source)
    assert facts == expected_facts
    assert_same(results, expected)
    assert type(results[0]) is list


@pytest.mark.parametrize("ort", [onnxruntime, opsreg.onnx])
def test_bound_arrays(ort):
    session = ort.InferenceSession(
        one_node("Split", X, outputs=2, num_outputs=2).SerializeToString()
    )
    binding, place = session.io_binding(), np.zeros((1, 1, 3), "f4")
    binding.bind_cpu_input("x0", X)
    binding.bind_output("y1")
    binding.bind_ortvalue_output("y0", ort.OrtValue.ortvalue_from_numpy(place))
    session.run_with_iobinding(binding)
    assert_same([*binding.copy_outputs_to_cpu(), place], [X[1:], X[:1], X[:1]])
    (y,) = session.run_with_ort_values(["y1"], {"x0": ort.OrtValue.ortvalue_from_numpy(X)})
    assert_same(y.numpy(), X[1:])


def test_the_thread_count_holds_during_a_run_and_only_then(monkeypatch):
    seen, before = [], opsreg.get_num_threads()
    registry = opsreg.Registry()

    def kernel(x):
        seen.append(opsreg.get_num_threads())
        if len(seen) == 2:
            raise OpError("it fails")
        return x

    opsreg.declare("count_threads", inputs=["x"], kernel=kernel, registry=registry)
    real = opsreg.onnx.loading.graph_of
    monkeypatch.setattr("opsreg.onnx.inference.session.graph_of", lambda *a: real(*a, registry))
    options = opsreg.onnx.SessionOptions()
    options.intra_op_num_threads = before + 2
    model = one_node("count_threads", X, domain="opsreg", opset=1)
    session = opsreg.onnx.InferenceSession(model, options)
    session.run(None, {"x0": X})
    with pytest.raises(OpError, match="it fails"):
        session.run(None, {"x0": X})
    opsreg.onnx.InferenceSession(model).run(None, {"x0": X})
    assert seen == [before + 2, before + 2, before]


def test_a_provider_that_is_absent_is_skipped_with_a_warning():
    providers = [("CoreMLExecutionProvider", {"a": 1}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CoreML"):
        session = opsreg.onnx.InferenceSession(MODEL, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_bad_calls_say_what_is_wrong():
    ort = opsreg.onnx
    session = ort.InferenceSession(MODEL)
    for call, message in [
        (lambda: session.run(["yy"], FEEDS), "no output named 'yy'. Did you mean 'y'"),
        (lambda: session.run("y", FEEDS), "a list of names"),
        (lambda: session.run(None, [X]), "input_feed"),
        (lambda: session.run(None, {"x": X}), "missing feed: 'u'"),
        (lambda: session.run(None, {**FEEDS, "x": X.astype("f8")}), "got float64"),
        (lambda: session.run(None, FEEDS, ort.RunOptions(terminate=True)), "terminate"),
        (lambda: session.io_binding().bind_output("y", buffer_ptr=8), "address"),
        (lambda: ort.InferenceSession(MODEL, ["CPUExecutionProvider"]), "sess_options"),
        (lambda: ort.InferenceSession(MODEL, ort.SessionOptions(-1)), "intra_op_num_threads"),
        (lambda: ort.InferenceSession(MODEL, providers="CPUExecutionProvider"), "a list"),
    ]:
        with pytest.raises(OpError, match=message):
            call()
