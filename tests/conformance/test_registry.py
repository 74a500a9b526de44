"""The kit over every op, so that declaring an op is enough to have it tested."""

import zlib

import pytest

import opsreg
from opsreg.conformance import check
from opsreg.conformance.cases.making import declared_dtypes

FORWARD_OPS = [op for op in opsreg.list_ops() if op.gradient_of is None]
each_op = pytest.mark.parametrize("op", FORWARD_OPS, ids=lambda op: op.name)


def chief_and_other_dtypes(op):
    names = sorted(declared_dtypes(op).names, key=lambda name: name != "float32")
    return names[0], names[1:]


def assert_none_fails(op, dtypes, effort):
    """A dtype may have no case, as when a sample's own arrays decide it."""
    report = check(op, dtypes=dtypes, effort=effort)
    assert all(failure.check == "cases" for failure in report.failures), report
    return report


@each_op
def test_a_few_cases(op):
    chief, others = chief_and_other_dtypes(op)
    another = [others[zlib.crc32(op.name.encode()) % len(others)]] if others else []
    assert not assert_none_fails(op, [chief, *another], "light").untested


@pytest.mark.slow
@each_op
def test_every_case_and_every_dtype(op):
    chief, others = chief_and_other_dtypes(op)
    assert_none_fails(op, [chief], "full")
    assert_none_fails(op, others, "light")
