"""A rule asks for the parameters that `inspect.signature` reports."""

import functools

import pytest

from opsreg.core.opdef import Rule


def with_a_local(x, y=1, *, axis):
    total = x + y
    return lambda: (total, axis)


@pytest.mark.parametrize(
    ("function", "needs"),
    [
        (with_a_local, ("x", "y", "axis")),
        (lambda: None, ()),
        (lambda x, **others: None, None),
        (lambda x, *rest, axis: None, ("x", "rest", "axis")),
        (functools.wraps(with_a_local)(lambda **given: None), ("x", "y", "axis")),
        (functools.partial(with_a_local, 0), ("y", "axis")),
    ],
)
def test_what_a_rule_needs(function, needs):
    assert Rule(function).needs == needs
