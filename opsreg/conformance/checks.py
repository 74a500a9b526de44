"""Runs one case on one subject, and applies every check to what happens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import (
    PERIOD_OF_LARGE,
    Placed,
    download,
    identical,
    is_builtin,
    place,
    zero_cancels,
)
from opsreg.conformance.gradients import FullReference
from opsreg.conformance.references.choices import is_open_to_others, with_our_choices
from opsreg.conformance.references.comparison import MOST_MEASURED, Accuracy, compare, compare_zeros
from opsreg.conformance.references.evaluation import previous_contents
from opsreg.conformance.references.reference import Reference
from opsreg.conformance.references.table import Refused, Unspecified
from opsreg.conformance.reports.results import DIFFERENCES, INDEPENDENT, SELF_CONSISTENT, Failure
from opsreg.conformance.subjects import Crash, Subject
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.rules import shapes_differ
from opsreg.dispatch.memory import overlap, overlaps_itself


class _Raised(Exception):
    """The subject raised an exception."""

    def __init__(self, error: BaseException, when: str) -> None:
        super().__init__(f"raised {type(error).__name__}{when}: {error}")
        self.constraint = error.constraint if isinstance(error, OpError) else None


class Examination:
    def __init__(
        self, subject: Subject, reference: FullReference, accuracy: Accuracy | None = None
    ) -> None:
        self.checks: set[str] = set()
        """Those that were applied. None were if the case is not one for this subject."""
        self.compared_with: str | None = None
        """The kind of reference, if the values were compared with one."""
        self.is_unsupported = False
        """Whether the subject declined the case, by raising NotImplementedError."""
        self._subject = subject
        self._reference = reference
        self._accuracy = accuracy
        self._case = reference.case
        self._xp = subject.device.xp

    def failures(self) -> Iterator[Failure]:
        try:
            yield from self._every_check()
        except _Raised as raised:
            if isinstance(raised.__cause__, NotImplementedError) and not self.checks:
                self.is_unsupported = True
                return
            check = "crash" if isinstance(raised.__cause__, Crash) else "exception"
            self.checks.add(check)
            yield Failure(check, str(raised))

    def _every_check(self) -> Iterator[Failure]:
        if not self._subject.can_hold(self._case):
            return
        error = None if self._reference.one_period else self._reference.error
        if error is not None:
            yield from self._without_reference(error)
            return
        inputs = self._placed_inputs()
        before = [each and download(each.block).copy() for each in inputs]
        try:
            results = self._run(inputs)
        except _Raised as raised:
            if self._subject.function is None and raised.constraint == "kernel":
                return  # a tuned kernel may give way
            raise
        self.checks.update(("exception", "shape", "dtype", "inputs_unchanged"))
        faults = [*self._declared_results(results), *self._inputs_unchanged(inputs, before)]
        yield from faults
        if faults:
            return
        first = [download(result).copy() for result in results]
        yield from self._aliasing(inputs, results)
        if not self._case.op.random:
            yield from self._values(first, self._accuracy)
            yield from self._gradients(first)
            yield from self._repeatable(inputs, results, first)
            is_small = self._case.size <= MOST_MEASURED
            if self._subject.takes_out and is_small and not self._case.reads_out:
                yield from self._into_strided_out(inputs, first)
                yield from self._in_place(first)

    def _without_reference(self, error: Exception) -> Iterator[Failure]:
        """Data that the reference refuses, the subject must refuse. No kernel may crash."""
        if isinstance(error, Unspecified):
            return
        is_refusal = isinstance(error, IndexError | Refused)
        is_refusal |= isinstance(error, OpError) and error.constraint in ("data", None)
        is_refusal |= self._case.may_be_invalid and not isinstance(error, OpError)
        is_kernel = self._subject.function is None
        # A result that is empty whatever the data reads none of them.
        is_read = all(x.size for x in self._case.arrays) and not isinstance(error, Refused)
        if not is_kernel and not (is_refusal and is_read):
            return
        try:
            self._run(self._placed_inputs())
        except _Raised as raised:
            is_clean = raised.constraint not in (None, "kernel_result")
            is_unruly = isinstance(raised.__cause__, Crash | NotImplementedError)
            if not is_clean and (self._subject.is_own or is_unruly or not is_refusal):
                raise
            if is_refusal and raised.constraint != "kernel":
                self.checks.add("refusal")
        else:
            has_results = any(spec.size != 0 for spec in self._case.outputs)
            if is_refusal and (is_read or self._subject.is_own) and has_results:
                self.checks.add("refusal")
                yield Failure("refusal", f"expected an error, as from the reference: {error}")
            elif not is_refusal and not isinstance(error, OpError) and is_builtin(self._case.op):
                yield Failure("reference", f"the reference raised {type(error).__name__}: {error}")

    def _placed_inputs(self) -> list[Any]:
        case = self._case
        return [
            None if x is None else place(x, layout, np if part.host else self._xp)
            for part, x, layout in zip(case.slots, case.inputs, case.layouts, strict=True)
        ]

    def _run(self, inputs: Sequence[Any], outs: Sequence[Array] = (), when: str = "") -> list[Any]:
        if self._case.reads_out:
            outs = [self._xp.asarray(each) for each in previous_contents(self._case)]
        try:
            return self._subject.run(self._case, [each and each.view for each in inputs], outs)
        except (Exception, SystemExit) as error:
            raise _Raised(error, when) from error

    def _declared_results(self, results: Sequence[Any]) -> Iterator[Failure]:
        specs = self._case.outputs
        if len(results) != len(specs):
            yield Failure("shape", f"expected {len(specs)} outputs, got {len(results)}")
            return
        for index, (result, spec) in enumerate(zip(results, specs, strict=True)):
            name = self._case.output_name(index)
            if not isinstance(result, self._xp.ndarray):
                expected = f"a {self._xp.__name__} array"
                yield Failure("dtype", f"{name}: expected {expected}, got {type(result).__name__}")
                continue
            if shapes_differ(result.shape, spec.shape):
                yield Failure("shape", f"{name}: expected shape {spec.shape}, got {result.shape}")
            if result.dtype != spec.dtype:
                yield Failure("dtype", f"{name}: expected {spec.dtype}, got {result.dtype}")

    def _inputs_unchanged(self, inputs: Sequence[Any], before: Sequence[Any]) -> Iterator[Failure]:
        case = self._case
        for part, x, placed, block in zip(case.slots, case.inputs, inputs, before, strict=True):
            if placed and not (
                identical(download(placed.block), block) and placed.view.shape == x.shape
            ):
                message = f"{part.name}, or the memory between its elements, was changed"
                yield Failure("inputs_unchanged", message, x, download(placed.view))

    def _aliasing(self, inputs: Sequence[Any], results: Sequence[Array]) -> Iterator[Failure]:
        self.checks.add("aliasing")
        others = [
            (part.name, x.block) for part, x in zip(self._case.slots, inputs, strict=True) if x
        ]
        for index, result in enumerate(results):
            name = self._case.output_name(index)
            shared = [other for other, array in others if overlap(result, array)]
            if shared or overlaps_itself(result):
                yield Failure("aliasing", f"{name} shares memory with {(*shared, 'itself')[0]}")
            others.append((name, result))

    def _values(self, results: Sequence[Array], accuracy: Accuracy | None) -> Iterator[Failure]:
        case, is_own = self._case, self._subject.is_own
        if not is_own and is_open_to_others(case):
            return
        self.checks.update(("values", "special_values", *["tails"] * bool(case.op.formula)))
        reference, upstream = self._reference, case.upstream.values()
        if reference.one_period and self._each_period_is_right(results, reference.one_period):
            return
        owes_zeros = upstream and zero_cancels(case.op) and not any(g.any() for g in upstream)
        self.compared_with = INDEPENDENT if reference.is_independent else SELF_CONSISTENT
        expectations = reference.expectations
        if not is_own:
            results = with_our_choices(case, results, [each.value for each in expectations])
        for index, expected in enumerate(expectations):
            name = case.output_name(index)
            result = results[index] if is_own else self._excused(results[index], expected.value)
            measure = accuracy if reference.is_independent else None
            for failure in compare(name, result, expected, is_own, measure):
                overflows = not reference.is_formula and case.has_overflowing_squares
                yield attrs.evolve(failure, check="overflow") if overflows else failure
            if is_own and owes_zeros and results[index].any():
                message = f"{name}: expected 0 where the upstream gradient is 0"
                yield Failure("special_values", message, np.zeros_like(result), result)
            if is_own and not case.op.gradient_of:
                yield from compare_zeros(name, results[index], expected)

    def _each_period_is_right(self, results: Sequence[Array], period: Reference) -> bool:
        """Right answers form a range, so the least and the greatest at each phase speak for all."""
        for result, expected in zip(results, period.expectations, strict=True):
            rows = result.reshape(-1, PERIOD_OF_LARGE).astype(np.float64)
            for ends in (np.fmin.reduce(rows), np.fmax.reduce(rows), rows.max(axis=0)):
                if any(compare("", ends.astype(result.dtype), expected, self._subject.is_own)):
                    return False
        return True

    def _excused(self, result: Array, expected: Array) -> Array:
        """Outside its op's domain a gradient means nothing. Only ours lets a 0 in g cancel NaN."""
        case = self._case
        if not case.upstream or result.shape != expected.shape:
            return result
        is_excused = np.isnan(expected)
        if not all(g.all() for g in case.upstream.values()):
            may_be_steep = not all(np.isfinite(x).all() and x.all() for x in case.operands)
            is_excused = is_excused | (np.isnan(result) & (may_be_steep or bool(case.op.formula)))
        return np.where(is_excused, expected.astype(np.float64).astype(result.dtype), result)

    def _gradients(self, results: Sequence[Array]) -> Iterator[Failure]:
        differences = self._reference.differences
        if differences is not None:
            self.checks.add("gradient")
            if differences.is_independent and self.compared_with != INDEPENDENT:
                self.compared_with = DIFFERENCES
            yield from differences.compare(results, self._subject.is_own)
            if self._subject.function is None and differences.second_order is not None:
                self.checks.add("second_derivative")
                yield from differences.second_order

    def _repeatable(
        self, inputs: Sequence[Any], results: Sequence[Array], first: Sequence[Array]
    ) -> Iterator[Failure]:
        self.checks.add("repeatable")
        again = self._run(inputs, when=" on a second call")
        if any(self._declared_results(again)):
            yield Failure("repeatable", "a second call gave another shape or dtype")
            return
        for index, (result, repeated) in enumerate(zip(results, again, strict=True)):
            name = self._case.output_name(index)
            if overlap(result, repeated):
                yield Failure("aliasing", f"{name} shares memory with the result of another call")
            if not identical(first[index], download(repeated)):
                message = f"{name} differs between two calls with the same inputs"
                yield Failure("repeatable", message, first[index], download(repeated))

    def _into_strided_out(self, inputs: Sequence[Any], first: Sequence[Array]) -> Iterator[Failure]:
        if "stepped" not in self._case.layouts and "fortran" not in self._case.layouts:
            return  # each new mix of layouts costs a compiled kernel a compilation
        self.checks.add("out")
        outs = [place(_unlike(result), "stepped", self._xp) for result in first]
        gaps = [_gaps(out) for out in outs]
        self._run(inputs, [out.view for out in outs], " when given out")
        if not all(map(identical, gaps, map(_gaps, outs))):
            yield Failure("out", "it wrote between the elements of a stepped out")
        yield from self._same_again("out", "with a stepped out", outs, first)

    def _in_place(self, first: Sequence[Array]) -> Iterator[Failure]:
        case = self._case
        for index, (part, x) in enumerate(zip(case.slots, case.inputs, strict=True)):
            fits = x is not None and (x.shape, x.dtype) == (first[0].shape, first[0].dtype)
            if fits and part.name in case.op.outputs[0].overwrites:
                if case.layouts[index] == "broadcast":
                    continue
                self.checks.add("in_place")
                inputs = self._placed_inputs()
                outs = [inputs[index], *(place(_unlike(y), "C", self._xp) for y in first[1:])]
                self._run(inputs, [out.view for out in outs], f" when out is {part.name}")
                yield from self._same_again("in_place", f"written over {part.name}", outs, first)

    def _same_again(
        self, check: str, how: str, outs: Sequence[Placed], first: Sequence[Array]
    ) -> Iterator[Failure]:
        """Another layout may sum in another order, so other bits are fine if they are right too."""
        results = [download(out.view) for out in outs]
        if not all(map(identical, results, first)):
            known = {failure.check for failure in self._values(first, None)}
            new = (each for each in self._values(results, None) if each.check not in known)
            for failure in itertools.islice(new, 1):
                yield attrs.evolve(failure, check=check, message=f"{how}, {failure.message}")


def _unlike(result: Array) -> Array:
    """What an output holds beforehand, so that an element left unwritten shows."""
    return np.where(result == result.dtype.type(1), 0, 1).astype(result.dtype)


def _gaps(out: Placed) -> Array:
    block = download(out.block)
    return block[..., ::2].copy() if block.ndim else np.empty(0)
