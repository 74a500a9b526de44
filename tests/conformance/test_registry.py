"""The kit over every op, so that declaring an op is enough to have it tested."""

import pytest

import opsreg
from opsreg.conformance import check
from opsreg.conformance.cases import declared_dtypes
from opsreg.core.registry import GLOBAL

FORWARD_OPS = [op.name for op in opsreg.list_ops() if op.gradient_of is None]


@pytest.mark.parametrize("name", FORWARD_OPS)
def test_every_dtype_on_a_few_cases(name):
    report = check(name, effort="light")
    assert report.passed, report


@pytest.mark.slow
@pytest.mark.parametrize("name", FORWARD_OPS)
def test_every_case_in_the_main_dtype(name):
    declared = declared_dtypes(opsreg.get_op(name), GLOBAL).names
    report = check(name, dtypes=["float32" if "float32" in declared else declared[0]])
    assert report.passed, report
