"""`opsreg model`."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from opsreg.cli import main
from tests.onnx.support import parse

MODEL = """g (float[N, 2] x, int64[N] k) => (float[N, 2] file, int64[N] j) {
    a = Relu(x)  file = Neg(a)  j = Neg(k) }"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL), "m.onnx")
    np.savez("in.npz", x=np.float32([[1, -2]]), k=[3])
    np.savez("part.npz", k=[1, 2, 3])
    np.savez("pickled.npz", x=np.array([{}]))
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:99])


def model(line, status=0):
    result = CliRunner().invoke(main, ["model", *line.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return re.sub(" +", " ", result.output)


def test_it_describes_a_model():
    output = model("m.onnx")
    for line in ("input x float32[N, 2]", "output j int64[N]", "Neg ai.onnx 21 2", "Can run: yes"):
        assert line in output


def test_it_writes_maps():
    zipped = parse("""g (float[N, 2] x, int64[N] k) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x) }""")
    zipped.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(zipped, "z.onnx")
    model("z.onnx --inputs in.npz --out out.npz")
    with np.load("out.npz") as arrays:
        written = {name: array.tolist() for name, array in arrays.items()}
    assert written == {"y/0/keys": ["a", "b"], "y/0/values": [1, -2]}


def test_it_reads_the_sequences_that_it_writes():
    doubled = parse("""g (seq(float[1]) s) => (seq(float[1]) t) <int64 i = {0}> {
        first = SequenceAt(s, i)  t = SequenceInsert(s, first) }""")
    onnx.save(doubled, "s.onnx")
    np.savez("s.npz", **{"s/0": np.float32([1]), "s/1": np.float32([2])})
    model("s.onnx --inputs s.npz --out out.npz")
    with np.load("out.npz") as arrays:
        assert {name: x.item() for name, x in arrays.items()} == {"t/0": 1, "t/1": 2, "t/2": 1}


def test_it_says_why_a_model_cannot_run_and_prints_names_as_text():
    proto = parse(MODEL.replace("Relu", "Nope"))
    proto.graph.input[1].name = proto.graph.node[2].input[0] = "[red]\x1b[2J"
    onnx.save(proto, "m.onnx")
    output = model("m.onnx", 2)
    assert "Can run: no" in output and "unsupported operators: Nope" in output
    assert r"[red]\x1b[2J" in output


def test_it_runs_saves_and_profiles():
    output = model("m.onnx --inputs in.npz --out out.npz --profile")
    with np.load("out.npz") as saved:
        assert {name: x.tolist() for name, x in saved.items()} == {"file": [[-1, 0]], "j": [-3]}
    assert "Share" in output


@pytest.mark.parametrize(("options", "rows"), [("", 1), ("--dim N=4", 4), ("--inputs part.npz", 3)])
def test_random_inputs_fill_in_what_is_not_given(options, rows):
    assert f"file: float32[{rows}, 2]" in model(f"m.onnx --random {options}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx", "absent.onnx: No such file"),
        ("in.npz", "in.npz: not an ONNX model"),
        ("m.onnx --inputs part.npz", "missing feed: 'x'"),
        ("m.onnx --inputs pickled.npz", "cannot read pickled.npz"),
        ("m.onnx --inputs cut.npz", "cannot read cut.npz"),
        ("m.onnx --inputs m.onnx", "cannot read m.onnx"),
        ("m.onnx --random --dim M=2", "a name in ['N']"),
        ("m.onnx --random --dim N=-1", "expected NAME=SIZE"),
        ("m.onnx --random --dim N=99999999999", "past the limit"),
        ("m.onnx --random --max-tensor-bytes 4", "past the limit of 4"),
        ("m.onnx --random --out absent/out.npz", "cannot write absent/out.npz"),
        ("m.onnx --profile", "need --inputs or --random"),
    ],
)
def test_bad_input(line, message):
    assert message in model(line, 2)


def test_a_wrong_declared_shape_is_reported_and_the_model_runs(tmp_path):
    path = tmp_path / "loose.onnx"
    onnx.save(parse("g (float[2] x) => (float[3] y) { y = Relu(x) }"), path)
    result = CliRunner().invoke(main, ["model", str(path), "--random"])
    assert result.exit_code == 0 and "Warning: output 'y' is declared as" in result.output


def test_run_reads_a_file_with_an_equals_sign_in_its_name():
    for name in ("lr=0.1.npy", "alpha=0.5.npy"):
        np.save(name, np.float32([-2]))
        result = CliRunner().invoke(main, ["run", "lrelu", name, "alpha=0.25"])
        assert result.exit_code == 0 and "[-0.5]" in result.output
