"""`opsreg check`, its reports, and the pytest plugin."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import opsreg
from opsreg.cli import main

MARKUP = "<script>alert(1)</script>[/bold]\x1b[2J"


def marked_up(x):
    if x.size == 0:
        raise ValueError(MARKUP)
    return np.tanh(x)


marked_up.__name__ = MARKUP


def run(*arguments):
    return CliRunner().invoke(main, ["check", "--effort", "light", *map(str, arguments)])


def test_kernels_are_listed_side_by_side():
    result = run("relu", "--dtype", "float32", "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert result.output.split()[:4] == ["op", "dtype", "cpu", "portable"]
    assert "relu_bp" in result.output


def test_a_failure_reaches_every_report_and_names_stay_text(tmp_path):
    files = [x for kind in ("json", "junit", "html") for x in (f"--{kind}", tmp_path / kind)]
    result = run("tanh", "--implementation", f"{__name__}:marked_up", "--dtype", "float32", *files)
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert result.exit_code == 1
    assert shown in result.output

    document = json.loads((tmp_path / "json").read_text())
    assert (document["version"], document["passed"]) == (1, False)
    assert document["results"][0]["failures"][0]["check"] == "exception"

    suite = ElementTree.parse(tmp_path / "junit").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert shown in suite.find("testcase/failure").text

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "html").read_text(encoding="utf-8"))
    assert {"table", "svg", "polyline"} <= tags
    assert not {"script", "link", "img"} & tags
    assert shown in texts


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tahn"], "unknown op"),
        (["tanh", "--dtype", "int8"], "int8"),
        (["tanh", "--implementation", "numpy:nothing"], "numpy:nothing"),
        (["tanh", "--implementation", "numpy:pi"], "callable"),
        (["--implementation", "numpy:tanh"], "one op"),
        (["tanh", "--html", "no/such/page.html"], "no folder"),
    ],
)
def test_bad_input_exits_with_2(arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.slow
def test_against_torch():
    pytest.importorskip("torch")
    result = run("lrelu", "prelu", "--against", "torch", "--dtype", "float32")
    assert result.exit_code == 0, result.output
    assert "torch" in result.output.splitlines()[0]
    assert run("tree_ensemble", "--against", "torch").exit_code == 2


DOWNSTREAM = """
import sys
import numpy as np
import pytest

assert "opsreg.conformance.api" not in sys.modules
kit = pytest.mark.opsreg.with_args(dtypes=["float32", "float64"], effort="light")

def single(x):
    return np.tanh(x.astype("float32")).astype(x.dtype)

@kit("tanh", implementation=single, xfail={"float64": "computes in float32"})
def test_known(conformance):
    assert conformance.passed, conformance

@kit("tanh", implementation=np.tanh, xfail={"tanh-float64": "since mended"})
def test_mended(conformance):
    assert conformance.passed, conformance
"""


def test_the_plugin_makes_a_test_for_each_dtype_with_strict_expected_failures(tmp_path):
    (tmp_path / "test_downstream.py").write_text(DOWNSTREAM)
    command = [sys.executable, "-m", "pytest", "-v", "-p", "opsreg.conformance.plugin"]
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(opsreg.__file__).parents[1]),
    }
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    for line in (
        "test_known[tanh-float32] PASSED",
        "test_known[tanh-float64] XFAIL",
        "test_mended[tanh-float32] PASSED",
        "test_mended[tanh-float64] FAILED",
    ):
        assert line in run.stdout, run.stdout
