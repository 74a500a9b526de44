"""`opsreg list`, `describe`, `schema` and `run`."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.array([[-1, 2], [-3, -4]], ">f4"))


def invoke(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def output(line):
    result = invoke(line)
    assert result.exit_code == 0, result.output
    return result.stdout


def parsed(line):
    return json.loads(output(f"{line} --json"), parse_constant=pytest.fail)


def test_list_names_every_op_with_one_line_a_row():
    ops = opsreg.list_ops()
    assert {op.name for op in ops} <= set(output("list").split())
    assert len(output("list").splitlines()) == 2 + sum(op.gradient_of is None for op in ops)
    assert [op["name"] for op in parsed("list")["ops"]] == [op.name for op in ops]


def test_list_filters_by_synonym_and_family():
    assert [op["name"] for op in parsed("list RELUGRAD")["ops"]] == ["relu_bp"]
    assert output("list relugrad").splitlines()[2].startswith("relu_bp")
    assert {op["family"] for op in parsed("list --family rectifiers")["ops"]} == {"rectifiers"}
    assert "No op" in output("list '[/b]'")


def test_describe_shows_the_whole_declaration():
    text = output("describe prelu")
    assert text.startswith("prelu(x, alpha, shared_axes=()) -> y\n")
    for part in ["floats, integers", "i_args[0:]", "alpha_size", "prelu_bp(x, alpha, g"]:
        assert part in text
    described = parsed("describe leakyrelu")
    assert (described["name"], described["gradient"]) == ("lrelu", "lrelu_bp")
    (alpha,) = described["attributes"]
    assert (alpha["kind"], alpha["default"], alpha["position"]) == ("float", 0.01, "t0")


def test_a_declarations_text_stays_text(monkeypatch):
    doc = "[/bold] x[i] :smile:"
    op = opsreg.declare(
        "odd",
        doc,
        inputs=[opsreg.Input("x", doc=doc)],
        attributes=[opsreg.Attribute("limit", "float", float("-inf"))],
        registry=opsreg.Registry(),
    )
    monkeypatch.setattr(opsreg, "get_op", lambda name: op)
    assert output("describe odd").count(doc) == 2
    assert parsed("describe odd")["attributes"][0]["default"] == "-Infinity"


def test_schema_selects_ops():
    assert [op["name"] for op in parsed("schema mmul elu")["ops"]] == ["matmul", "elu"]
    assert parsed("schema --family softmax") == parsed("list --family softmax")
    assert parsed("schema")["schema_version"] == 1
    assert "ops" in parsed("schema --json-schema")["required"]


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("lrelu '[-1, 2]' alpha=0.5", [-0.5, 2]),
        ("lrelu -- -4 alpha=0.5", -2),
        ("lrelu -4e0 alpha=-1", 4),
        ("lrelu t_args=0.5 x=-1,2", [-0.5, 2]),
        ("lrelu x.npy alpha=2 --kernel portable", [[-2, 2], [-6, -8]]),
        ("lrelu '[-1, 2]' alpha=0.5 --dtype bfloat16", [-0.5, 2]),
        ("prelu x.npy 0.5 shared_axes=1", [[-0.5, 2], [-1.5, -2]]),
        ("matmul x.npy '[1, 0]' transpose_x=true", [-1, 2]),
        ("gelu 1 approximate=tanh", 0.8411919906082768),
        ("layer_norm '[1, 3]' '[1, 2]' none epsilon=0", [-1, 2]),
    ],
)
def test_run(line, values):
    (result,) = json.loads(output(f"run --json {line}"))["outputs"]
    assert_allclose(result["values"], values)
    assert result["shape"] == list(np.shape(values))


def test_run_prints_names_dtypes_and_values():
    assert output("run prelu_bp '[[-2, 3]]' '[0.5, 1]' '[[1, 1]]' --dtype float16") == (
        "dx: float16 (1, 2)\n[[0.5, 1. ]]\ndalpha: float16 (2,)\n[-2.,  0.]\n"
    )


def test_run_gives_strict_json_for_values_that_are_not_finite():
    (result,) = parsed("run lrelu '[nan, Infinity, -inf]'")["outputs"]
    assert result["values"] == ["NaN", "Infinity", "-Infinity"]


def test_run_writes_a_file_for_each_output():
    result = parsed("run prelu_bp x.npy '[0.5, 2]' '[[1, 1], [1, 1]]' --out x.npy --out 'd[a]'")
    assert [each["file"] for each in result["outputs"]] == ["x.npy", "d[a]"]
    assert_array_equal(np.load("x.npy"), np.float32([[0.5, 1], [0.5, 2]]), strict=True)
    assert_array_equal(np.load("d[a]"), [-4, -4])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("describe prelux", "Did you mean 'prelu'"),
        ("list --family rectifier", "Did you mean 'rectifiers'"),
        ("schema elu --json-schema", "only one"),
        ("run elu", "inputs"),
        ("run elu missing.npy", "No such file"),
        ("run elu .", "directory"),
        ("run elu ''", "expected a .npy file"),
        ("run elu '[1, 2'", "expected a .npy file"),
        ("run elu " + "[" * 5000, "expected a .npy file"),
        ("run elu '[[1], [2, 3]]'", "x: expected an array"),
        ("run elu '{1: 2}'", "x: expected"),
        ("run elu cut.npy", "cannot read cut.npy"),
        ("run elu pickled.npy", "cannot read pickled.npy"),
        ("run elu 1 alpah=2", "Did you mean 'alpha'"),
        ("run elu 1 alpha=big", "alpha: expected a number"),
        ("run elu 1 alpha=1 alpha=2", "twice"),
        ("run elu 1 registry=2", "unknown attribute"),
        ("run elu 1 --alpha 2", "NAME=VALUE"),
        ("run elu 1 --dtype float31", "expected a dtype"),
        ("run elu x.npy --dtype float16", "no inline input"),
        ("run prelu '[[1.5]]' 1 --dtype int8", "int8 can hold"),
        ("run prelu '[[300]]' 1 --dtype int8", "int8 can hold"),
        ("run elu 1 --kernel fastest", "kernel"),
        ("run elu 1 --dtype bfloat16 --out x.npy", "cannot hold bfloat16"),
        ("run prelu_bp x.npy 1,1 x.npy --out x.npy", "expected 2"),
        ("run prelu_bp x.npy 1,1 x.npy --out x.npy --out ./x.npy", "expected 2"),
        ("run prelu_bp x.npy 1,1 x.npy --out x.npy --out nowhere/d.npy", "cannot write"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_exits_2_with_a_message_and_writes_nothing(line, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    np.save("pickled.npy", np.array([{}]))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = invoke(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
