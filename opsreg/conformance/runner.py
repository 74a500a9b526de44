"""Runs an op's cases on its subjects, and gathers the results."""

from collections import Counter
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case, forward_of
from opsreg.conformance.cases.choosing import Selection, chosen_cases
from opsreg.conformance.cases.making import Cases
from opsreg.conformance.cases.shrinking import shrink
from opsreg.conformance.checks import Examination
from opsreg.conformance.constraints import DeclarationCheck
from opsreg.conformance.gradients import FullReference
from opsreg.conformance.references.comparison import Accuracy
from opsreg.conformance.references.evaluation import Evaluator
from opsreg.conformance.reports.results import (
    DECLARATION,
    DIFFERENCES,
    INDEPENDENT,
    SELF_CONSISTENT,
    Failure,
    Result,
)
from opsreg.conformance.reports.snippets import snippet
from opsreg.conformance.subjects import Subject
from opsreg.core.dtypes import FLOATS, DType, as_dtypes
from opsreg.core.opdef import OpDef
from opsreg.core.registry import Registry

_MAJOR_DTYPES = FLOATS + as_dtypes(["int32", "uint8", "bool", "object"])
_LARGEST_AFTER_A_FAILURE = 2**12
_MOST_CRASHES = 3


@attrs.frozen
class Settings:
    evaluator: Evaluator
    light: bool
    seed: int
    tails: bool
    selection: Selection

    @property
    def registry(self) -> Registry:
        return self.evaluator.registry


@attrs.define
class Tally:
    """What one subject has done so far, in one op and dtype."""

    subject: Subject
    settings: Settings
    cases: int = 0
    unsupported: int = 0
    references: Counter[str | None] = attrs.field(factory=Counter)
    checks: set[str] = attrs.field(factory=set)
    accuracy: Accuracy = attrs.field(factory=Accuracy)
    first_failures: dict[str, tuple[Case, Failure]] = attrs.field(factory=dict)
    reference_fault: str | None = None
    crashes: int = 0

    def add(self, reference: FullReference) -> None:
        if self._has_seen_enough(reference.case):
            return
        examination = Examination(self.subject, reference, self.accuracy)
        for failure in examination.failures():
            if self.settings.tails or failure.check != "tails":
                self.first_failures.setdefault(failure.check, (reference.case, failure))
        self.cases += bool(examination.checks)
        self.unsupported += examination.is_unsupported
        self.crashes += "crash" in examination.checks
        self.references[examination.compared_with] += 1
        self.reference_fault = self.reference_fault or reference.fault
        self.checks |= examination.checks - (set() if self.settings.tails else {"tails"})

    def _has_seen_enough(self, case: Case) -> bool:
        """A wrong result takes long to judge, and so does a process that must start again."""
        is_wrong = "values" in self.first_failures and case.size > _LARGEST_AFTER_A_FAILURE
        return is_wrong or self.crashes >= _MOST_CRASHES

    def result(self, op: OpDef, dtype: str) -> Result:
        accuracy = self.accuracy
        failures = [self._shrunk(*pair) for pair in self.first_failures.values()]
        if self.reference_fault and not self.references[INDEPENDENT]:
            message = f"the reference worked on no case. It raised {self.reference_fault}"
            failures.append(Failure("reference", message))
        kinds = (INDEPENDENT, DIFFERENCES, SELF_CONSISTENT)
        return Result(
            op.name,
            dtype,
            self.subject.name,
            self.subject.device.kind,
            self.cases,
            tuple(sorted(self.checks)),
            tuple(failures),
            max_ulp=float(accuracy.profile.max()) if accuracy.count else None,
            within_one_ulp=accuracy.within_one_ulp / accuracy.count if accuracy.count else None,
            profile=tuple(accuracy.profile.tolist()) if accuracy.count else (),
            reference=next((each for each in kinds if self.references[each]), None),
            unreferenced=self.references[SELF_CONSISTENT],
            unsupported=self.unsupported,
        )

    def _shrunk(self, case: Case, failure: Failure) -> Failure:
        """The same failure in the smallest call that shows it, with the code to repeat that."""
        check, evaluator = failure.check, self.settings.evaluator

        def fails(candidate: Case) -> Failure | None:
            if not self.settings.selection.admits(candidate):
                return None
            failures = Examination(self.subject, FullReference(candidate, evaluator)).failures()
            return next((each for each in failures if each.check == check), None)

        if check != "crash":
            case, failure = shrink(case, failure, fails)
        trusted = evaluator.given.get(forward_of(case.op)) or evaluator.given.get(case.op)
        code = snippet(case, self.subject, trusted)
        return attrs.evolve(failure, inputs=case.inputs, attributes=case.attributes, snippet=code)


@np.errstate(all="ignore")
def run_cases(
    op: OpDef, dtype: str, cases: Iterable[Case], subjects: Sequence[Subject], settings: Settings
) -> list[Result]:
    tallies = [Tally(subject, settings) for subject in subjects]
    for case in cases:
        reference = FullReference(case, settings.evaluator)
        for tally in tallies:
            tally.add(reference)
    return [tally.result(op, dtype) for tally in tallies]


def run_dtype(
    op: OpDef, dtype: DType, subjects: Sequence[Subject], settings: Settings, *, is_chief: bool
) -> list[Result]:
    """In opsreg's kernels, and in a whole runtime, only a chief dtype gets every case."""
    if not subjects:
        return []
    are_own = all(subject.is_own for subject in subjects)
    is_runtime = all(subject.is_runtime for subject in subjects)
    lesser = "thin" if dtype in _MAJOR_DTYPES or is_runtime else "light"
    depth = "full" if is_chief or not (are_own or is_runtime) else lesser

    def run(depth: str) -> list[Result]:
        made = Cases(op, dtype, settings.evaluator, settings.seed)
        cases = chosen_cases(made, settings.selection, depth, mixed_dtypes=are_own)
        return run_cases(op, dtype.name, cases, subjects, settings)

    if not (settings.light or is_runtime):
        return run(depth)
    results = run("light")  # a runtime that declines all of these lacks the dtype
    return run(depth) if not settings.light and any(x.cases for x in results) else results


@np.errstate(all="ignore")
def run_declaration(op: OpDef, registry: Registry) -> list[Result]:
    """No result for an op that has neither samples nor constraints."""
    declaration = DeclarationCheck(op, registry)
    failures = tuple(declaration.failures())
    checks = ("constraints", "samples")
    result = Result(op.name, "", DECLARATION, "cpu", declaration.count, checks, failures)
    return [result] if op.samples or op.constraints else []
