"""Varies the sizes of a call. Which of them must change together is found by asking the op."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from opsreg.conformance.cases.recipes import Recipe, index_arrays
from opsreg.core.dtypes import Array
from opsreg.core.opdef import OpDef

Axis: TypeAlias = tuple[int, int]
"""The position of an input, and one of its axes."""

_MOST_GUESSES = 40


class Group(NamedTuple):
    """Axes whose lengths stay in proportion. Each is a multiple of `unit`."""

    axes: frozenset[Axis]
    unit: int


@attrs.frozen(eq=False, slots=False)
class Sizes:
    op: OpDef
    start: Recipe
    is_valid: Callable[[Recipe], bool]
    """Whether the declaration accepts a call."""
    runs: Callable[[Recipe], bool]
    """Whether its data are accepted too, and cannot make an output larger."""

    @cached_property
    def _lengths(self) -> dict[Axis, int]:
        return {
            (index, axis): length
            for index, (part, x) in enumerate(self.start.by_slot(self.op))
            if x is not None and not part.host
            for axis, length in enumerate(x if isinstance(x, tuple) else x.shape)
            if length
        }

    @cached_property
    def groups(self) -> list[Group]:
        found: list[Group] = []
        for axis in self._lengths:
            if not any(axis in group.axes for group in found):
                taken = frozenset().union(*(group.axes for group in found))
                guesses = (self._group(axes) for axes in self._guesses(axis, taken))
                valid = (x for x in guesses if self.is_valid(self._stretched({x: 7 * x.unit})))
                found.extend(itertools.islice(valid, 1))
        return found

    def _group(self, axes: Sequence[Axis]) -> Group:
        return Group(frozenset(axes), math.gcd(*(self._lengths[axis] for axis in axes)))

    def _guesses(self, axis: Axis, taken: frozenset[Axis]) -> Iterator[Sequence[Axis]]:
        """Sets of axes that this one may belong with, the smallest first."""
        length = self._lengths[axis]
        others = {each: n for each, n in self._lengths.items() if each not in {axis, *taken}}
        equal = [each for each, n in others.items() if n == length]
        unequal = {each: n for each, n in others.items() if n != length and min(n, length) > 1}
        related = equal + [each for each, n in unequal.items() if not (n % length and length % n)]
        few = (each for count in range(5) for each in itertools.combinations(related, count))
        nearly_all = (
            each
            for pool in (equal, related)
            for spare in (2, 1, 0)
            for each in itertools.combinations(pool, max(len(pool) - spare, 0))
        )
        guesses = (*itertools.islice(few, _MOST_GUESSES), *itertools.islice(nearly_all, 99))
        return ((axis, *each) for each in dict.fromkeys(guesses))

    @cached_property
    def indexed(self) -> dict[Group, list[int]]:
        """For each group, the inputs that seem to hold indices into it."""

        def points_into(index: int, group: Group) -> bool:
            values, longer = self.start.inputs[index], 5 * group.unit + 3
            if abs(values).max() > group.unit or any(index == at for at, _ in group.axes):
                return False
            recipe = self._stretched({group: longer})
            return self.runs(recipe.with_input(index, _spread_out(values, group.unit, longer)))

        candidates = index_arrays(self.op, self.start)
        return {x: [index for index in candidates if points_into(index, x)] for x in self.groups}

    def resized(self, units: Mapping[Group, int]) -> Recipe:
        """With these groups at new lengths, and the indices into them spread over those."""
        recipe, done = self._stretched(units), set[int]()
        for group, unit in units.items():
            for index in set(self.indexed[group]) - done:
                done.add(index)
                indices = _spread_out(recipe.inputs[index], group.unit, unit)
                recipe = recipe.with_input(index, indices)
        return recipe

    def fitted(self, group: Group, unit: int) -> int | None:
        """`unit`, or the next multiple of the present one if the op needs that."""
        candidates = dict.fromkeys([unit, -(-unit // group.unit) * group.unit])
        return next((n for n in candidates if self.is_valid(self._stretched({group: n}))), None)

    def _stretched(self, units: Mapping[Group, int]) -> Recipe:
        inputs = list(self.start.inputs)
        for group, unit in units.items():
            for index, axis in group.axes:
                length = self._lengths[index, axis] // group.unit * unit
                inputs[index] = _with_length(inputs[index], axis, length)
        return attrs.evolve(self.start, inputs=tuple(inputs))


def _with_length(x: Any, axis: int, length: int) -> Any:
    """A given array keeps its values, which may have to be positive or in order."""
    if isinstance(x, tuple):
        return (*x[:axis], length, *x[axis + 1 :])
    chosen = np.random.default_rng(length).integers(x.shape[axis], size=length)
    is_ordered = x.dtype.kind in "iu" and (np.sort(x, axis) == x).all()
    return x.take(np.sort(chosen) if is_ordered else chosen, axis)


def _spread_out(values: Array, old: int, new: int) -> Array:
    """Indices, or lengths, in the same order over an axis of another length."""
    wide, are_lengths = values.astype(np.int64), values.max() == old
    upwards = wide * new // old if are_lengths else wide * (new - 1) // max(old - 1, 1)
    return np.where(wide < 0, wide * new // old, upwards).astype(values.dtype)
