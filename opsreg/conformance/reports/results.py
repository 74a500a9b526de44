"""What a run found."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import attrs

from opsreg.core.dtypes import Array

T = TypeVar("T")

DECLARATION = "declaration"
"""In place of a kernel's name, for the checks that concern no kernel and no dtype."""
INDEPENDENT, DIFFERENCES, SELF_CONSISTENT = "independent", "differences", "self-consistent"
_LONGEST_LINE = 2000


@attrs.frozen(eq=False)
class Failure:
    """A check that failed, with the smallest failing call that was found."""

    check: str
    message: str
    expected: Array = None
    actual: Array = None
    inputs: tuple[Array, ...] = ()
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    snippet: str = ""
    """Python that raises AssertionError for as long as the fault is there."""

    def __str__(self) -> str:
        cut = " ... (the rest is in the failure's `snippet`, and in the JSON report)"
        lines = (x if len(x) <= _LONGEST_LINE else x[:80] + cut for x in self.snippet.splitlines())
        code = textwrap.indent("\n".join(lines), "    ")
        return f"[{self.check}] {self.message}" + (f"\n\n{code}" if code else "")


@attrs.frozen(eq=False)
class Result:
    """How one kernel of one op did in one dtype."""

    op: str
    dtype: str
    kernel: str
    device: str
    cases: int
    checks: tuple[str, ...]
    """The names of the checks that were applied."""
    failures: tuple[Failure, ...]
    max_ulp: float | None = None
    within_one_ulp: float | None = None
    """The share of the measured elements."""
    _profile: tuple[float, ...] = attrs.field(default=(), repr=False)
    reference: str | None = None
    """What the values were compared with: "independent", "differences" or "self-consistent"."""
    unreferenced: int = 0
    """How many of the cases had only one of the op's own kernels to be compared with."""
    unsupported: int = 0
    """How many more cases the implementation declined, by raising NotImplementedError."""
    must_run: bool = False
    """Whether the report fails unless some case reaches this kernel."""

    @property
    def status(self) -> str:
        """ "passed" or "failed". If no case ran, "unsupported" or "skipped"."""
        if self.failures or self.cases:
            return "failed" if self.failures else "passed"
        return "unsupported" if self.unsupported else "skipped"

    @property
    def label(self) -> str:
        return self.kernel if self.device == "cpu" else f"{self.kernel} on {self.device}"

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.op, self.dtype, self.label)))

    @property
    def brief(self) -> str:
        """What a cell of a table says."""
        words = [SELF_CONSISTENT if self.is_only_consistent else self.status]
        if self.max_ulp is not None:
            words.append(f"{self.max_ulp:.2f}" if self.max_ulp < 100 else f"{self.max_ulp:.3g}")
        if self.failures:
            words.append(f"({', '.join(failure.check for failure in self.failures)})")
        if self.unsupported and self.cases:
            words.append(f"[{self.unsupported} unsupported]")
        return " ".join(words)

    @property
    def is_only_consistent(self) -> bool:
        return self.status == "passed" and self.reference == SELF_CONSISTENT

    def __str__(self) -> str:
        declined = f", and {self.unsupported} unsupported" if self.unsupported else ""
        verdict = SELF_CONSISTENT if self.is_only_consistent else self.status
        heading = f"{self.name}: {verdict} ({self.cases} cases{declined})"
        return "\n".join([heading, *(textwrap.indent(f"{x}\n", "  ") for x in self.failures)])


@attrs.frozen(eq=False, repr=False)
class Report:
    """The results of a run. It is true if it passed."""

    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and neither an op nor a kernel went without a case."""
        return bool(self.results) and not (self.failures or self.untested or self.unreached)

    @property
    def failures(self) -> list[Failure]:
        return [failure for result in self.results for failure in result.failures]

    @cached_property
    def untested(self) -> list[str]:
        """The ops for which no kernel ran or declined any case."""
        tried = (each for each in self.results if each.cases or each.unsupported)
        tested = {each.op for each in tried if each.kernel != DECLARATION}
        return sorted({result.op for result in self.results} - tested)

    @cached_property
    def unreached(self) -> list[str]:
        """The kernels that ran no case of an op, and what ran no case of any."""
        kernels = grouped((x for x in self.results if x.must_run), lambda x: f"{x.label} of {x.op}")
        others = grouped(self.results, lambda result: result.label)
        declining = {name: xs for name, xs in others.items() if any(x.unsupported for x in xs)}
        return [
            name
            for name, results in (kernels | declining).items()
            if not any(result.cases for result in results)
        ]

    @cached_property
    def dtypes(self) -> list[str]:
        return [name for name in grouped(self.results, lambda result: result.dtype) if name]

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        statuses = [result.status for result in self.results]
        counts = ", ".join(f"{statuses.count(x)} {x}" for x in ("passed", "failed", "skipped"))
        if declined := statuses.count("unsupported"):
            counts += f", {declined} unsupported"
        cases = f"{sum(result.cases for result in self.results)} cases"
        if declined := sum(result.unsupported for result in self.results):
            cases += f" ran and {declined} were unsupported"
        sentences = [f"{'PASSED' if self.passed else 'FAILED'}: {counts}; {cases}"]
        if consistent := sum(result.is_only_consistent for result in self.results):
            sentences.append(f"Only {SELF_CONSISTENT}, for want of a reference: {consistent}")
        if self.untested:
            sentences.append(f"No case ran for {', '.join(self.untested)}")
        if self.unreached:
            sentences.append(f"No case ran on {', '.join(self.unreached)}")
        return ". ".join(sentences)

    def __repr__(self) -> str:
        failed = [str(result) for result in self.results if result.failures]
        return "\n".join([*failed, self.summary])


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
