"""What a run found."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import attrs

from opsreg.core.dtypes import Array

DECLARATION = "declaration"
"""In place of a kernel's name, for the checks that concern no kernel and no dtype."""


@attrs.frozen(eq=False)
class Failure:
    """A check that failed, with the smallest failing call that was found."""

    check: str
    message: str
    inputs: tuple[Array, ...] = ()
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    expected: Array = None
    actual: Array = None
    snippet: str = ""
    """Python that raises AssertionError for as long as the fault is there."""

    def __str__(self) -> str:
        code = textwrap.indent(self.snippet, "    ")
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

    @property
    def status(self) -> str:
        """ "passed", "failed", or "skipped" if there was no case that the kernel could run."""
        return "failed" if self.failures else "passed" if self.cases else "skipped"

    @property
    def label(self) -> str:
        return self.kernel if self.device == "cpu" else f"{self.kernel} on {self.device}"

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.op, self.dtype, self.label)))

    @property
    def brief(self) -> str:
        """What a cell of a table says."""
        words = [self.status]
        if self.max_ulp is not None:
            words.append(f"{self.max_ulp:.2f}" if self.max_ulp < 100 else f"{self.max_ulp:.3g}")
        if self.failures:
            words.append(f"({', '.join(failure.check for failure in self.failures)})")
        return " ".join(words)

    def __str__(self) -> str:
        heading = f"{self.name}: {self.status} ({self.cases} cases)"
        return "\n".join([heading, *(textwrap.indent(f"{x}\n", "  ") for x in self.failures)])


@attrs.frozen(eq=False, repr=False)
class Report:
    """The results of a run. It is true if it passed."""

    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and every op ran some case on some kernel."""
        return bool(self.results) and not self.failures and not self.untested

    @property
    def failures(self) -> list[Failure]:
        return [failure for result in self.results for failure in result.failures]

    @cached_property
    def untested(self) -> list[str]:
        """The ops for which no kernel ran any case."""
        tested = {each.op for each in self.results if each.cases and each.kernel != DECLARATION}
        return sorted({result.op for result in self.results} - tested)

    @cached_property
    def dtypes(self) -> list[str]:
        return [name for name in grouped(self.results, lambda result: result.dtype) if name]

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        statuses = [result.status for result in self.results]
        counts = ", ".join(f"{statuses.count(x)} {x}" for x in ("passed", "failed", "skipped"))
        cases = sum(result.cases for result in self.results)
        untested = self.untested
        gaps = f". No case ran for {', '.join(untested)}" if untested else ""
        return f"{'PASSED' if self.passed else 'FAILED'}: {counts}; {cases} cases{gaps}"

    def __repr__(self) -> str:
        failed = [str(result) for result in self.results if result.failures]
        return "\n".join([*failed, self.summary])


def grouped(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups
