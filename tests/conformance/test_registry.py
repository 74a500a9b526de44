"""The kit over every op, so that declaring an op is enough to have it tested.

Compiling takes most of the time, so each test gives the compiled kernels a share of the cases.
`opsreg check` gives them all.
"""

import itertools
import zlib

import attrs
import pytest

import opsreg
from opsreg.conformance import Report
from opsreg.conformance.api import settings_of, with_gradient
from opsreg.conformance.cases.choosing import Selection
from opsreg.conformance.cases.making import declared_dtypes
from opsreg.conformance.cases.models import calls_in_models
from opsreg.conformance.runner import run_declaration, run_dtype
from opsreg.conformance.subjects import kernel_subjects
from opsreg.core.kernel import CPU, PORTABLE
from opsreg.core.registry import GLOBAL

FORWARD_OPS = [op for op in opsreg.list_ops() if op.gradient_of is None]
each_op = pytest.mark.parametrize("forward", FORWARD_OPS, ids=lambda op: op.name)
LIGHT, FULL = (settings_of(None, effort, seed=0, tails=True) for effort in ("light", "full"))


def parts_of(op):
    """The chief dtype, the others, the portable kernel and the tuned ones."""
    chief, *others = sorted(declared_dtypes(op), key=lambda dtype: dtype.name != "float32")
    kernels = kernel_subjects(op, [CPU], GLOBAL)
    portable = [each for each in kernels if each.name == PORTABLE]
    return chief, others, portable, [each for each in kernels if each not in portable]


def run(op, dtypes, kernels, settings, *, is_chief=False):
    found = (run_dtype(op, x, kernels, settings, is_chief=is_chief) for x in dtypes if kernels)
    return list(itertools.chain(*found))


def every(step, settings):
    """With the first case, and every `step`-th one after it."""
    count = itertools.count()
    selection = Selection(where=lambda *_, **__: next(count) % step == 0)
    return attrs.evolve(settings, selection=selection)


def one_of(dtypes, op):
    return [dtypes[zlib.crc32(op.name.encode()) % len(dtypes)]] if dtypes else []


@each_op
def test_a_few_cases(forward):
    results = []
    for op in with_gradient(forward, GLOBAL):
        chief, others, portable, tuned = parts_of(op)
        results += run_declaration(op, GLOBAL) + run(op, [chief], portable, LIGHT)
        if not op.definition:  # which is made of ops that get these
            results += run(op, one_of(others, op), portable, LIGHT)
            results += run(op, [chief], tuned, every(99, LIGHT))
    assert Report(tuple(results)).passed, Report(tuple(results))


@pytest.mark.slow
@each_op
def test_many_cases(forward):
    """The ops that models lean on get the most. A definition is planned anew for each case."""
    is_chief = bool(calls_in_models(forward))
    step = (1 if is_chief else 2) * (3 if forward.definition else 1)
    results = []
    for op in with_gradient(forward, GLOBAL):
        chief, others, portable, tuned = parts_of(op)
        results += run(op, [chief], portable + tuned, every(step, FULL), is_chief=is_chief)
        results += run(op, one_of(others, op), portable + tuned, every(step, LIGHT))
        results += run(op, [] if op.definition else others, portable, LIGHT)
    assert Report(tuple(results)).passed, Report(tuple(results))
