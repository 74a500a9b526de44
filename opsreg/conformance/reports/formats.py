"""A report as JSON and as JUnit XML."""

import json
from typing import Any
from xml.etree import ElementTree

import numpy as np

from opsreg.conformance.reports.markup import tag
from opsreg.conformance.reports.results import Failure, Report, Result
from opsreg.conformance.reports.snippets import MOST_LISTED
from opsreg.core.dtypes import Array

JSON_VERSION = 1
_FIELDS = (
    *("op", "dtype", "kernel", "device", "status", "cases", "unsupported", "checks"),
    *("reference", "unreferenced", "max_ulp", "within_one_ulp"),
)


def as_json(report: Report) -> str:
    results = [_result(result) for result in report.results]
    document = {"version": JSON_VERSION, "passed": report.passed, "results": results}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in _FIELDS}
    return {**fields, "failures": [_failure(failure) for failure in result.failures]}


def _failure(failure: Failure) -> dict[str, Any]:
    return {
        "check": failure.check,
        "message": failure.message,
        "inputs": [_array(x) for x in failure.inputs],
        "expected": _array(failure.expected),
        "actual": _array(failure.actual),
        "snippet": failure.snippet,
    }


def _array(x: Array) -> dict[str, Any] | None:
    """Elements are strings, because JSON has no NaN and no infinity."""
    if x is None:
        return None
    values = [str(each) for each in np.ravel(x)[:MOST_LISTED]]
    return {"dtype": x.dtype.name, "shape": x.shape, "first_values": values}


def as_junit(report: Report) -> str:
    suite = tag("testsuite", *(_test_case(each, report) for each in report.results), name="opsreg")
    for total, kind in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f".//{kind}"))))
    suites = tag("testsuites", suite)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"


def _test_case(result: Result, report: Report) -> ElementTree.Element:
    case = tag("testcase", classname=result.op, name=f"{result.dtype} {result.label}".lstrip())
    if result.failures:
        checks = ", ".join(failure.check for failure in result.failures)
        case.append(tag("failure", str(result), message=checks))
    elif result.op in report.untested and not result.cases:
        case.append(tag("failure", message="no case ran for this op"))
    elif {result.label, f"{result.label} of {result.op}"} & set(report.unreached):
        case.append(tag("failure", message="no case ran on this kernel"))
    elif not result.cases:
        case.append(tag("skipped", message="the kernel runs none of the cases"))
    return case
