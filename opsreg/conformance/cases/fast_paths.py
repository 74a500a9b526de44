"""The sizes and attributes at which tuned kernels change their ways, alone and in combination."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import LAYOUTS, PERIOD_OF_LARGE, is_builtin
from opsreg.conformance.cases.recipes import Recipe, attribute_values, is_plain_formula
from opsreg.conformance.cases.sizes import Group, Sizes
from opsreg.conformance.references.evaluation import takes_extremes
from opsreg.core.attributes import Attribute

MILLION = 2**20
_WIDTHS = (8, 16, 32, 64, 128, 256)
"""Of vectors and tiles."""
LENGTHS = (2, 3, 4, 5, *(n + side for n in _WIDTHS for side in (-1, 0, 1)))
_LONG = (513, 1031, 4096, 8209, 2**16 + 4465)
"""Past the usual blocks, and past what an index of 16 bits reaches."""
_COMBINATIONS = 20
_MOST_IN_A_COMBINATION = 2**13
_MOST_WORK = 2**26
_ROOMY_DATA = ("negative", "large", "nan", "half_masked", "offset", "coarse", "overflowing")
_STEPWISE = ("recurrent", "streaming", "detection", "strings")
"""These loop in Python, or feed their results back until rounding decides them."""


def fast_paths(starts: Sequence[Sizes], rng: np.random.Generator) -> Iterator[Recipe]:
    """`starts` has the richest first."""
    op = starts[0].op
    if is_plain_formula(op):
        yield from _of_a_formula(starts[0].start)
        return
    swept = sorted(starts[:3], key=lambda each: -len(each.groups))[0]
    for group in swept.groups:
        yield from _sweep(swept, group)
    if is_builtin(op) and op.family in _STEPWISE:
        return
    roomy = _grown(swept, swept.groups, 2500)
    yield from (attrs.evolve(roomy, data=data) for data in _ROOMY_DATA)
    for sizes in itertools.islice(itertools.cycle(starts[:8]), _COMBINATIONS):
        yield from itertools.islice(filter(sizes.is_valid, _combinations(sizes, rng)), 1)


def _sweep(sizes: Sizes, group: Group) -> Iterator[Recipe]:
    """One group at each length. The others are as short as they can be while it is long."""
    short: dict[Group, int] = {}
    for other in (each for each in sizes.groups if each != group):
        least = 2 if len(short) < 2 else 1
        if other.unit > least and sizes.is_valid(sizes.resized({**short, other: least})):
            short[other] = least
    for length in (*LENGTHS, *_LONG):
        if length <= _longest(sizes, group) and (unit := sizes.fitted(group, length)):
            recipe = sizes.resized({**(short if length in _LONG else {}), group: unit})
            if recipe.size <= MILLION // 2:
                yield recipe


def _of_a_formula(start: Recipe) -> Iterator[Recipe]:
    count = len(start.shapes)
    for length in (*LENGTHS, 513, 1031):
        yield start.reshaped([(length,)] * count)
    for width in _WIDTHS if count > 1 else ():
        yield start.reshaped([(5, width + 1), *[(width + 1,)] * (count - 1)])
        yield start.reshaped([(width + 1, 1), *[(width + 1, width)] * (count - 1)])


def _longest(sizes: Sizes, group: Group) -> int:
    """An op that the kit does not know may do work that is quadratic in an axis."""
    op = sizes.op
    if is_builtin(op) and op.family in _STEPWISE:
        return 65
    repeats = max(sum(index == at for at, _ in group.axes) for index, _ in group.axes)
    if repeats > 1:
        return 65 if repeats == 2 else 17
    if takes_extremes(op) or op.formula or op.along is not None or sizes.indexed[group]:
        return MILLION
    return 4096 if sizes.start.rank <= 2 else 1031


def _grown(sizes: Sizes, groups: Sequence[Group], size: int) -> Recipe:
    """With the groups taking turns to grow, until an input has `size` elements."""
    units, recipe = {group: group.unit for group in groups}, sizes.start
    growing = list(groups)
    while growing and recipe.size < size:
        group = min(growing, key=units.__getitem__)
        needed = math.ceil(units[group] * size / max(1, recipe.size))
        unit = sizes.fitted(group, min(3 * units[group], needed) | 1) or 0
        longer = {**units, group: unit}
        fits = units[group] < unit <= _longest(sizes, group)
        is_cheap = math.prod(longer.values()) <= _MOST_WORK
        if fits and is_cheap and sizes.is_valid(candidate := sizes.resized(longer)):
            units, recipe = longer, candidate
        else:
            growing.remove(group)
    return recipe


def past_a_million(sizes: Sizes) -> Iterator[Recipe]:
    op, start = sizes.op, sizes.start
    if is_plain_formula(op):
        shapes = [(257 * PERIOD_OF_LARGE,)] * len(start.shapes)
        yield attrs.evolve(start.reshaped(shapes), data="periodic")
    elif sizes.groups:
        first = min(index for group in sizes.groups for index, _ in group.axes)
        groups = [x for x in sizes.groups if any(index == first for index, _ in x.axes)]
        yield _grown(sizes, groups, MILLION + 1)


def _combinations(sizes: Sizes, rng: np.random.Generator) -> Iterator[Recipe]:
    """Guesses at a call in which several lengths and attributes differ from the start's."""
    for attempt in range(8):
        units: dict[Group, int] = {}
        for position in rng.permutation(len(sizes.groups)):
            group = sizes.groups[position]
            room = _MOST_IN_A_COMBINATION // max(1, sizes.resized(units).size) * group.unit
            choices = [n for n in (1, *LENGTHS) if n <= min(room, _longest(sizes, group))]
            unit = sizes.fitted(group, int(rng.choice(choices or [1])))
            if unit and math.prod(units.values()) * unit <= _MOST_WORK // 16:
                units[group] = unit
        recipe = sizes.resized(units)
        for attribute in sizes.op.attributes:
            values = _usual_values(attribute, recipe)
            if values and rng.random() < 1 / (2 + attempt):
                value = values[int(rng.integers(len(values)))]
                recipe = recipe.with_attribute(attribute.name, value)
        yield attrs.evolve(recipe, layout=str(rng.choice([*LAYOUTS[:-1], *["C"] * 10])))


def _usual_values(attribute: Attribute, recipe: Recipe) -> Sequence[Any]:
    """A float has its extremes tried alone, since together they only make an op ill-conditioned."""
    if attribute.choices or attribute.kind in ("bool", "axis", "axes", "ints"):
        return attribute_values(attribute, recipe.rank, recipe.attributes.get(attribute.name))
    return (1, 2, 3, 4, 8) if attribute.kind == "int" else ()
