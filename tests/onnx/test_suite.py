"""onnx's own cases, and edge cases on which other runtimes have gone wrong."""

import json
import re
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import opsreg
from scripts.onnx_table import PAGE, page
from tests.onnx.support import (
    assert_same,
    check_case,
    expected_failures,
    node_cases,
    run,
    without_shapes,
)

HERE = Path(__file__).parent
EDGE_CASES = json.loads((HERE.parent / "data" / "onnx_edge_cases.json").read_text())
NEED_NUMPYS_ROUNDING = [
    f"test_dft{kind}{opset}" for kind in ("", "_axis", "_inverse") for opset in ("", "_opset19")
]
"""They allow under one rounding error in bins that cancel. Open shapes get the compiled FFT."""
UNSEEDED = re.compile("test_bernoulli(?!_seed)")
"""They draw ten bits, which now and then are the expected ones."""


def failures(check):
    """One test runs all the cases, so that collecting tests does not have to generate them."""
    failed = {}
    for name, case in node_cases().items():
        try:
            check(case)
        except (AssertionError, opsreg.OpError) as error:
            failed[name] = " ".join(str(error).split())[:200]
    return failed


@pytest.mark.slow
def test_exactly_the_listed_node_cases_fail():
    failed, listed = failures(check_case), expected_failures()
    assert {name: error for name, error in failed.items() if name not in listed} == {}
    certain = {name for name in listed.keys() & node_cases().keys() if not UNSEEDED.match(name)}
    assert certain <= failed.keys(), "these pass now"


@pytest.mark.slow
def test_the_unseeded_node_cases_give_zeros_and_ones():
    cases = [case for name, case in node_cases().items() if UNSEEDED.match(name)]
    assert len(cases) == 4
    for case in cases:
        ((inputs, (expected,)),) = case.data_sets
        (actual,) = run(case.model, *inputs)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.isin(actual, [0, 1]).all()


@pytest.mark.slow
def test_the_node_cases_pass_without_shapes_and_after_saving(tmp_path):
    def check(case):
        # An expanded case is a long graph of operators that have cases of their own.
        for ranks in [True] if "_expanded" in case.name else [False, True]:
            opsreg.onnx.save(opsreg.onnx.load(without_shapes(case.model, ranks=ranks)), path)
            check_case(case, onnx.load(path))

    path, listed = tmp_path / "saved.onnx", {*expected_failures(), *NEED_NUMPYS_ROUNDING}
    assert {name: error for name, error in failures(check).items() if name not in listed} == {}


def test_the_gradient_operator():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21, "ai.onnx.preview.training" : 1]>
        g (float a, float b, float k) => (float db, float da) {
            c = Add(a, b)  d = Mul(c, a)  e = Mul(d, k)  twice = Add(a, a)
            db, da = ai.onnx.preview.training.Gradient<xs=["b", "a"], zs=["k"], y="e">(b, twice, k)
        }"""
    )
    assert run(model, *np.float32([3, 5, 2])) == [2 * 6, 2 * (2 * 6 + 5)]


def test_the_table_of_operators_is_current():
    text = PAGE.read_text()
    if f"onnx {onnx.__version__}" not in text:
        pytest.skip("the table was made with another release of onnx")
    assert text == page(), "run `python -m scripts.onnx_table`"


def array(item):
    data = [float(each) if isinstance(each, str) else each for each in item["data"]]
    return np.array(data, item["dtype"]).reshape(item["shape"])


@pytest.mark.parametrize("case", EDGE_CASES, ids=lambda case: case["id"])
def test_edge_case(case):
    model = onnx.parser.parse_model(case["onnx"])
    feeds = {name: array(item) for name, item in case["inputs"].items()}
    if case.get("error"):
        with pytest.raises(opsreg.OpError, match=r"^node "):
            opsreg.onnx.backend.run_model(model, feeds)
    else:
        expected = list(map(array, case["outputs"]))
        assert_same(
            opsreg.onnx.backend.run_model(model, feeds), expected, case["rtol"], case["atol"]
        )
