"""A report as JSON and as JUnit XML."""

import json
import re
from typing import Any
from xml.etree import ElementTree

import numpy as np

from opsreg.conformance.reports.results import Failure, Report, Result
from opsreg.conformance.reports.snippets import MOST_LISTED
from opsreg.core.dtypes import Array

JSON_VERSION = 1
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With escapes for what XML cannot hold, and for what a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def as_json(report: Report) -> str:
    results = [_result(result) for result in report.results]
    document = {"version": JSON_VERSION, "passed": report.passed, "results": results}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _result(result: Result) -> dict[str, Any]:
    fields: tuple[str, ...] = (
        "op",
        "dtype",
        "kernel",
        "device",
        "status",
        "cases",
        "unsupported",
        "checks",
    )
    fields += ("reference", "unreferenced")
    return {
        **{name: getattr(result, name) for name in (*fields, "max_ulp", "within_one_ulp")},
        "failures": [_failure(failure) for failure in result.failures],
    }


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
    suite = ElementTree.Element("testsuite", name="opsreg")
    for result in report.results:
        name = printable(" ".join(filter(None, (result.dtype, result.label))))
        case = ElementTree.SubElement(suite, "testcase", classname=printable(result.op), name=name)
        if result.failures:
            checks = ", ".join(failure.check for failure in result.failures)
            ElementTree.SubElement(case, "failure", message=checks).text = printable(str(result))
        elif result.op in report.untested and not result.cases:
            ElementTree.SubElement(case, "failure", message="no case ran for this op")
        elif {result.label, f"{result.label} of {result.op}"} & set(report.unreached):
            ElementTree.SubElement(case, "failure", message="no case ran on this kernel")
        elif not result.cases:
            ElementTree.SubElement(case, "skipped", message="the kernel runs none of the cases")
    for total, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f".//{tag}"))))
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, encoding="unicode", xml_declaration=True) + "\n"
