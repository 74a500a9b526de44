"""The kit over every op, so that declaring an op is enough to have it tested."""

import pytest

import opsreg
from opsreg.conformance import check

FORWARD_OPS = [op.name for op in opsreg.list_ops() if op.gradient_of is None]


@pytest.mark.parametrize("name", FORWARD_OPS)
def test_a_few_cases(name):
    report = check(name, effort="light")
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("name", FORWARD_OPS)
def test_every_case(name):
    report = check(name)
    assert report.passed, report
