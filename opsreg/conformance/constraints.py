"""Checks a declaration against itself: samples are accepted, and each constraint refuses a call."""

from collections.abc import Iterator

import numpy as np

from opsreg.conformance.cases.bad_calls import bad_calls, mutants
from opsreg.conformance.cases.case import Case, forward_of
from opsreg.conformance.cases.making import Cases, float32_first, starting_cases
from opsreg.conformance.cases.recipes import Recipe
from opsreg.conformance.references.evaluation import Evaluator, run_kernel
from opsreg.conformance.reports.results import Failure
from opsreg.core.dtypes import FLOAT32
from opsreg.core.errors import SHAPES, OpError
from opsreg.core.opdef import OpDef, Sample
from opsreg.core.registry import Registry

_ACCEPTED = "accepted"
_MOST_DTYPES = 3
_DERIVED = (SHAPES, "dtype_of", "inputs_broadcast")
"""Constraints that nobody wrote, and that may rightly have nothing to refuse."""


class DeclarationCheck:
    def __init__(self, op: OpDef, registry: Registry) -> None:
        self.count = 0
        """How many calls have been tried."""
        self._op = op
        self._registry = registry
        self._forward = forward_of(op)

    def failures(self) -> Iterator[Failure]:
        unproven = [each.name for each in self._op.constraints if each.name not in _DERIVED]
        for number, sample in enumerate(self._forward.samples):
            verdict = self._verdict_on(sample)
            if verdict == sample.violates:
                unproven = [name for name in unproven if name != verdict]
            elif self._op is self._forward and verdict != (sample.violates or _ACCEPTED):
                expected = f"refused by {sample.violates}" if sample.violates else _ACCEPTED
                actual = verdict if verdict == _ACCEPTED else f"refused by {verdict}"
                yield Failure("samples", f"sample {number} should be {expected}, but is {actual}")
        first = next(starting_cases(self._op, self._registry, _MOST_DTYPES), None)
        if first is None and unproven:
            yield Failure("samples", "found no valid call: declare shapes=, or give samples=")
            return
        for name, case in bad_calls(first) if first else ():
            if (verdict := self._verdict(case, run=False)) not in (SHAPES, "attribute"):
                yield Failure("constraints", f"a bad {name} should be refused, but is {verdict}")
        valid = starting_cases(self._op, self._registry, _MOST_DTYPES)
        changed = (mutant for case in valid for mutant in mutants(case))
        while unproven and (mutant := next(changed, None)):
            verdict = self._verdict(mutant, run=False)
            unproven = [name for name in unproven if name != verdict]
        for name in unproven:
            message = f"found no call that {name} refuses: add a Sample with violates={name!r}"
            yield Failure("constraints", message)

    def _verdict_on(self, sample: Sample) -> str:
        """The wanted verdict if any dtype gets it, or else that of the first dtype."""
        verdicts = []
        for dtype in float32_first(self._op):
            cases = Cases(self._op, dtype, Evaluator(self._registry))
            try:
                case = cases.forward(Recipe.of(self._forward, sample))
            except OpError as error:
                return error.constraint or str(error)
            if self._op is not self._forward:  # the forward op's constraints come before g's
                inputs = (*case.inputs, *[np.zeros((), FLOAT32)] * self._op.upstream)
                case = Case(self._op, inputs, case.attributes)
            verdicts.append(self._verdict(case, run=True))
            if verdicts[-1] == (sample.violates or _ACCEPTED) or self._op is not self._forward:
                return verdicts[-1]
        return verdicts[0]

    def _verdict(self, case: Case, *, run: bool) -> str:
        """The name of the constraint that refuses the case."""
        self.count += 1
        try:
            _ = run_kernel(case, self._registry) if run else case.outputs
        except OpError as error:
            return _ACCEPTED if error.constraint == "kernel" else error.constraint or str(error)
        except Exception as error:
            return f"a crash: {error!r}"
        return _ACCEPTED
