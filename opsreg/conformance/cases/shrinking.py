"""Cuts a failing case down to a small one that fails the same check."""

from collections.abc import Callable, Iterator

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case, identical
from opsreg.conformance.reports.results import Failure
from opsreg.conformance.reports.snippets import MOST_LISTED, PERIOD
from opsreg.core.dtypes import Array

_MOST_TRIES = 200
_MOST_ELEMENTS = 3 * 2**20
"""In all the tries together."""


def shrink(
    case: Case, failure: Failure, fails: Callable[[Case], Failure | None]
) -> tuple[Case, Failure]:
    tries = elements = 0
    for simpler in (_plainer, _smaller, _plainer, _periodic):
        candidates = simpler(case)
        while (candidate := next(candidates, None)) and (
            (tries < _MOST_TRIES and elements < _MOST_ELEMENTS) or simpler is not _smaller
        ):
            if candidate.is_refused():
                continue
            tries, elements = tries + 1, elements + candidate.size
            if (found := fails(candidate)) is not None:
                case, failure = candidate, found
                candidates = simpler(case)
    return case, failure


def _plainer(case: Case) -> Iterator[Case]:
    """With dense inputs or default attributes, so that whatever remains is part of the cause."""
    for index, layout in enumerate(case.layouts):
        if layout != "C":
            layouts = (*case.layouts[:index], "C", *case.layouts[index + 1 :])
            yield attrs.evolve(case, layouts=layouts)
    for each in case.op.attributes:
        value = case.attributes[each.name]
        if not each.required and (value is None, value) != (each.default is None, each.default):
            yield case.with_attribute(each.name, each.default)


def _smaller(case: Case) -> Iterator[Case]:
    """Without a leading axis of 1, or with part of an axis cut off: the largest cuts first."""
    data = case.data
    leading = {index: x[0, ...] for index, x in data.items() if x.ndim > 1 and len(x) == 1}
    if leading:
        yield case.with_inputs(leading)
    lengths = sorted({n for x in data.values() for n in x.shape if n > 1}, reverse=True)
    for halvings in range(1, max(lengths, default=0).bit_length()):
        for length in lengths:
            if cut := length >> halvings:
                for kept in (slice(length - cut), slice(cut, None)):
                    yield from _sliced(case, length, kept)


def _sliced(case: Case, length: int, kept: slice) -> Iterator[Case]:
    """Cuts every axis of this length, or else those at one position from the right."""
    data = case.data
    positions = {a for x in data.values() for a in range(-x.ndim, 0) if x.shape[a] == length}
    for chosen in [positions, *({each} for each in sorted(positions) if len(positions) > 1)]:

        def cut(x: Array, chosen: set[int] = chosen) -> Array:
            axes = range(-x.ndim, 0)
            index = (kept if a in chosen and x.shape[a] == length else slice(None) for a in axes)
            return x[(*index, ...)]

        yield case.with_inputs({index: cut(x) for index, x in data.items()})


def _periodic(case: Case) -> Iterator[Case]:
    """A fault of size alone survives this, and the large array can then be written in a line."""
    large = {index: x for index, x in case.data.items() if x.size > MOST_LISTED}
    repeated = {index: np.resize(x.ravel()[:PERIOD], x.shape) for index, x in large.items()}
    changed = {index: x for index, x in repeated.items() if not identical(x, large[index])}
    if len(changed) > 1:
        yield case.with_inputs(changed)
    yield from (case.with_inputs({index: x}) for index, x in changed.items())
