"""`diff` follows the error along the graph, between two models and between two runtimes."""

import json
import math
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import opsreg
from opsreg.conformance import diff
from tests.conformance.test_diff import command, nodes
from tests.onnx.support import parse

X = np.linspace(1, 2, 8, dtype=np.float32)


def scaled(factor):
    """The subtraction cancels, and so magnifies an error in the product."""
    return parse(f"""g (float[N] x) => (float[N] y) <float w = {{{factor}}}, float k = {{0.99}}> {{
        a = Neg(x)  b = Mul(a, w)  c = Mul(a, k)  d = Sub(b, c)  y = Abs(d) }}""")


def saved(folder, **models):
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    return [folder / f"{name}.onnx" for name in models]


def test_two_models_show_where_the_error_appears_and_grows():
    result = diff(scaled(1.0), scaled(1.001), inputs={"x": X})
    errors = {each.value: each.error for each in result.drift}
    assert errors == pytest.approx({"a": 0, "b": 1 / 1001, "c": 0, "d": 1 / 11, "y": 1 / 11}, 1e-3)
    assert (result.first.node, nodes(result.amplifiers)) == ("b", ["b", "d"])
    assert result.outputs[0].largest == pytest.approx(0.002, 1e-3)
    assert not result.passed
    assert diff(scaled(1.0), scaled(1.001), tolerance=0.1).passed
    same = diff(scaled(1.0), scaled(1.0).SerializeToString())
    assert same.passed and same.first is None and not same.amplifiers


def test_values_match_by_name_across_dtypes_orders_and_extra_nodes():
    full = parse("g (float[8] x) => (float[8] y) { a = Neg(x)  b = Abs(x)  y = Sub(a, b) }")
    half = parse("""g (float16[8] x) => (float[8] y) {
        b = Abs(x)  a = Neg(x)  h = Sub(a, b)  y = Cast<to = 1>(h) }""")
    expected = np.linalg.norm(X.astype(np.float16) - X) / np.linalg.norm(X)
    result = diff(full, half, inputs={"x": X})
    assert [each.error for each in result.drift] == pytest.approx([expected] * 3, 1e-3)
    assert result.first.value == "a" and not result.amplifiers
    assert [each.value for each in diff(half, full).drift] == ["b", "a", "y"]


def test_an_attention_mask_neither_hides_an_error_nor_is_one():
    def attention(factor, lowest):
        return parse(f"""g (float[8] x) => (float[8] y)
            <float w = {{{factor}}}, float[8] padding = {{0, 0, 0, 0, 0, 0, 0, 1}}> {{
            low = Constant<value = float {{{lowest}}}>()  m = Mul(padding, low)
            s = Mul(x, w)  masked = Add(s, m)  y = Softmax(masked) }}""")

    result = diff(attention(1.0, -3e38), attention(1.01, -1e4), inputs={"x": X})
    assert result.drift[3].error == pytest.approx(1 / 101, 1e-3)
    assert nodes([result.first, *result.amplifiers]) == ["s", "s"]


def test_an_error_that_reaches_no_output_is_no_amplifier():
    def model(tiny):
        return parse(f"""g (float[8] x) => (float[8] y) <float w = {{{tiny}}}> {{
            t = Mul(x, w)  y = Add(x, t) }}""")

    result = diff(model(1e-20), model(2e-20))
    assert result.passed and result.first.error == pytest.approx(0.5) and not result.amplifiers


@pytest.mark.parametrize(
    ("other", "note"), [("Concat<axis = 0>(x, x)", "shape (8,) against (16,)"), ("Log(n)", "NaN")]
)
def test_values_that_cannot_be_subtracted_say_why(other, note, tmp_path):
    text = "g (float[8] x) => (float[M] y) {{ a = Abs(x)  n = Neg(a)  y = {} }}"
    a, b = saved(tmp_path, a=parse(text.format("Neg(n)")), b=parse(text.format(other)))
    run = command(a, "--against", b, "--json", "--html", tmp_path / "page.html")
    (output,) = json.loads(run.output)["outputs"]
    assert run.exit_code == 1 and output["error"] == "Infinity" and note in output["note"]


def test_random_nodes_draw_the_same_numbers_on_both_sides():
    model = parse("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert diff(model, model).outputs[0].error == diff(model).outputs[0].error == 0


def test_the_amplifier_is_told_from_the_node_that_is_wrong(registry):
    """One ULP in abs is no fault, but the sine of a million times it is far off."""
    model = parse("""g (float[8] x) => (float[8] y) <float k = {1e6}> {
        a = Abs(x)  b = Mul(a, k)  y = Sin(b) }""")
    opsreg.register_kernel("abs", lambda x: np.nextafter(abs(x), 9), name="up", registry=registry)
    result = diff(model, inputs={"x": X}, registry=registry)
    ours, theirs = (np.sin(a * np.float32(1e6)) for a in (np.nextafter(X, 9), X))
    expected = np.linalg.norm(ours - theirs) / max(map(np.linalg.norm, (ours, theirs)))
    assert result.outputs[0].error == pytest.approx(expected, 1e-3) and expected > 0.05
    assert result.passed and nodes(result.amplifiers) == ["y"]
    assert not diff(model, inputs={"x": X}, registry=registry, tolerance=0.01).passed


def test_the_other_side_stands_in_for_a_node_that_fails(registry):
    model = parse("g (float[N] x) => (float[N] y) { a = Abs(x)  y = Add(a, x) }")
    opsreg.register_kernel("abs", lambda x: 1 / 0, name="broken", registry=registry)
    result = diff(model, registry=registry)
    assert nodes(result.divergences) == ["a"] and result.divergences[0].relative_error == math.inf
    assert result.outputs[0].error == 0


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimized", "itself"])
def test_a_failure_on_random_inputs_says_what_to_give(against, tmp_path):
    model = parse("""g (float[N, T] x, float[M] other) => (float[3, 5] y, float[M] z)
        <int64[2] s = {3, 5}> { z = Neg(other)  y = Reshape(x, s) }""")
    (path,) = saved(tmp_path, m=model)
    arguments = path, "--against", path if against == "itself" else against
    run = command(*arguments)
    assert run.exit_code == 2 and "--dim N=SIZE --dim T=SIZE, or give 'x' with" in run.output
    assert "other" not in run.output
    assert command(*arguments, "--dim", "T=15").exit_code == 0
    np.savez(tmp_path / "in.npz", x=np.ones((2, 2), np.float32))
    assert "--dim" not in command(*arguments, "--inputs", tmp_path / "in.npz").output


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("g (float[N] u) => (float[N] y) { y = Neg(u) }", "inputs are among"),
        ("g (float[N] x) => (float[N] z) { z = Neg(x) }", "computes one of"),
        ("g (int32[N] x) => (int32[N] y) { y = Neg(x) }", "int32"),
    ],
)
def test_unrelated_models_are_refused(other, message):
    with pytest.raises(opsreg.OpError, match=message):
        diff(scaled(1.0), parse(other))


def test_a_dimension_of_two_inputs_is_named_once():
    model = parse("""g (float[T] x, float[T] u) => (float[5] y) <int64[1] s = {5}> {
        both = Add(x, u)  y = Reshape(both, s) }""")
    with pytest.raises(opsreg.OpError, match="sizes with --dim T=SIZE, or give 'x', 'u'"):
        diff(model)
    assert diff(model, dims={"T": 5}).passed


def test_the_report_in_each_form(tmp_path):
    hostile = "<script>\x1b[2J"
    models = {"a": scaled(1.0), "b": scaled(1.001)}
    for model in models.values():
        model.graph.node[3].output[0] = model.graph.node[4].input[0] = hostile
    a, b = saved(tmp_path, **models)
    run = command(a, "--against", b, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert run.exit_code == 1 and "\x1b" not in run.output
    assert "End-to-end error 9.09%, beyond the tolerance" in run.output
    document = json.loads((tmp_path / "r.json").read_text())
    assert [each["value"] for each in document["amplifiers"]] == ["b", hostile]
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed((tmp_path / "r.html").read_text())
    assert tags.count("circle") == 3 and not {"script", "link", "img"} & set(tags)


@pytest.mark.download
def test_the_position_embeddings_of_int8_minilm_are_off():
    hub = pytest.importorskip("huggingface_hub")
    files = "onnx/model.onnx", "onnx/model_quantized.onnx"
    result = diff(*(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in files))
    (found,) = [each for each in result.amplifiers if "position_embeddings" in each.value]
    assert 0.1 < found.error < 0.2
