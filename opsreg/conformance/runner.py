"""Runs an op's cases on its subjects, and gathers the results."""

from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.cases.making import Cases
from opsreg.conformance.cases.shrinking import shrink
from opsreg.conformance.checks import examine
from opsreg.conformance.constraints import DeclarationCheck
from opsreg.conformance.references.comparison import Accuracy, Finding
from opsreg.conformance.references.reference import Reference
from opsreg.conformance.reports.results import DECLARATION, Failure, Result
from opsreg.conformance.reports.snippets import snippet
from opsreg.conformance.subjects import Subject
from opsreg.core.dtypes import FLOATS, DType, as_dtypes
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import OpDef
from opsreg.core.registry import Registry

_MAJOR_DTYPES = FLOATS + as_dtypes(["int32", "uint8", "bool", "object"])


@attrs.frozen
class Settings:
    registry: Registry
    light: bool = False
    seed: int = 0
    tails: bool = True


@attrs.define
class Tally:
    """What one subject has done so far, in one op and dtype."""

    subject: Subject
    tails: bool
    cases: int = 0
    checks: set[str] = attrs.field(factory=set)
    accuracy: Accuracy = attrs.field(factory=Accuracy)
    first_findings: dict[str, tuple[Case, Finding]] = attrs.field(factory=dict)

    def add(self, reference: Reference) -> None:
        outcome = examine(self.subject, reference, self.accuracy)
        self.cases += bool(outcome.checks)
        self.checks |= outcome.checks - (set() if self.tails else {"tails"})
        for finding in outcome.findings:
            if self.tails or finding.check != "tails":
                self.first_findings.setdefault(finding.check, (reference.case, finding))

    def result(self, op: OpDef, dtype: str) -> Result:
        accuracy = self.accuracy
        return Result(
            op.name,
            dtype,
            self.subject.name,
            self.subject.device.kind,
            self.cases,
            tuple(sorted(self.checks)),
            tuple(self._failure(*pair) for pair in self.first_findings.values()),
            max_ulp=float(accuracy.profile.max()) if accuracy.count else None,
            within_one_ulp=accuracy.within_one_ulp / accuracy.count if accuracy.count else None,
            profile=tuple(accuracy.profile.tolist()) if accuracy.count else (),
        )

    def _failure(self, case: Case, finding: Finding) -> Failure:
        check = finding.check

        def fails(candidate: Case) -> Finding | None:
            findings = examine(self.subject, Reference(candidate, self.subject.registry)).findings
            return next((each for each in findings if each.check == check), None)

        case, finding = shrink(case, finding, fails)
        return Failure(
            check,
            finding.message,
            case.inputs,
            case.attributes,
            finding.expected,
            finding.actual,
            snippet(case, self.subject),
        )


@np.errstate(all="ignore")
def run_cases(
    op: OpDef, dtype: str, cases: Iterable[Case], subjects: Sequence[Subject], settings: Settings
) -> list[Result]:
    tallies = [Tally(subject, settings.tails) for subject in subjects]
    for case in cases:
        reference = Reference(case, settings.registry)
        for tally in tallies:
            tally.add(reference)
    return [tally.result(op, dtype) for tally in tallies]


def run_dtype(
    op: OpDef, dtype: DType, subjects: Sequence[Subject], settings: Settings
) -> list[Result]:
    # opsreg's portable kernels are array expressions. They have no chunks or vector loops to get
    # wrong, and treat one integer or narrow float much like another.
    are_portable = all(subject.is_own and subject.name == PORTABLE for subject in subjects)
    is_minor = dtype not in _MAJOR_DTYPES
    cases = Cases(op, dtype, settings.registry, settings.seed).generate(
        light=settings.light or (is_minor and all(subject.is_own for subject in subjects)),
        large=not are_portable,
        mixed_dtypes=all(subject.is_own for subject in subjects),
    )
    return run_cases(op, dtype.name, cases, subjects, settings)


@np.errstate(all="ignore")
def run_declaration(op: OpDef, registry: Registry) -> list[Result]:
    """No result for an op that has neither samples nor constraints."""
    declaration = DeclarationCheck(op, registry)
    failures = tuple(Failure(each.check, each.message) for each in declaration.findings())
    checks = ("constraints", "samples")
    result = Result(op.name, "", DECLARATION, "cpu", declaration.count, checks, failures)
    return [result] if op.samples or op.constraints else []
