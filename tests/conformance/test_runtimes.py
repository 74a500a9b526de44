"""`opsreg check --against` a whole runtime, and `opsreg cases`."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

from opsreg.cli import main

FAULTY = "tests.conformance.backends:Faulty"


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--effort", "light"])


def outcomes(tmp_path, *arguments):
    result = run("check", *arguments, "--json", tmp_path / "report.json")
    assert result.exit_code in (0, 1), result.output
    found = json.loads((tmp_path / "report.json").read_text())["results"]
    checks = {
        (x["op"], x["dtype"]): [f["check"] for f in x["failures"]] or x["status"] for x in found
    }
    return result, checks


@pytest.mark.slow
def test_a_crash_fails_its_case_and_the_run_goes_on(tmp_path):
    dtypes = "--dtype", "float32", "--dtype", "float64"
    result, found = outcomes(tmp_path, "abs", "exp", "tanh", "--against", FAULTY, *dtypes)
    assert result.exit_code == 1
    assert "ended with status 3" in result.output
    assert found["abs", "float32"] == ["crash"]
    assert "values" in found["exp", "float32"]
    assert (found["tanh", "float32"], found["tanh", "float64"]) == ("passed", "unsupported")
    assert ["tanh", "Tanh", "ok"] in [line.split() for line in result.output.splitlines()]


@pytest.mark.slow
def test_so_does_a_hang(tmp_path):
    options = "--against", FAULTY, "--dtype", "float32", "--timeout", "2"
    _, found = outcomes(tmp_path, "neg", "tanh", *options)
    assert found == {("neg", "float32"): ["crash"], ("tanh", "float32"): "passed"}


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["opsreg.onnx.backend", "onnxruntime", "onnx.reference"])
def test_sound_operators_pass(runtime):
    pytest.importorskip(runtime)
    result = run("check", "matmul", "gather", "add", "--against", runtime, "--dtype", "float32")
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["no_such_module", "json"])
def test_what_is_no_runtime_is_bad_input(runtime):
    result = run("check", "tanh", "--against", runtime)
    assert (result.exit_code, "cannot load the runtime" in result.output) == (2, True)


def load(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def test_written_cases_tell_right_from_wrong(tmp_path):
    assert run("cases", "matmul", "--dtype", "float32", "--out", tmp_path).exit_code == 0
    folders = sorted(tmp_path.iterdir())
    assert len(folders) > 5
    for folder in folders:
        model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
        feeds = {x.name: load(data / f"input_{i}.pb") for i, x in enumerate(model.graph.input)}
        (y,), expected = ReferenceEvaluator(model).run(None, feeds), load(data / "output_0.pb")
        stated = json.loads((folder / "data.json").read_text())
        np.testing.assert_allclose(y, expected, stated["rtol"], stated["atol"])
        assert not (abs(y - expected) > load(folder / "tolerance_0.pb")).any()
        assert stated["rtol"] < 1e-4

    again = run("cases", "matmul", "--out", tmp_path)
    assert (again.exit_code, sorted(tmp_path.iterdir())) == (2, folders)
