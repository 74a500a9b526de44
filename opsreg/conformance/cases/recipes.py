"""What to try for an op, whatever the dtype: its samples, and variations of them.

Nothing here knows whether a variation is valid. The op's own constraints decide that.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import LAYOUTS, zero_cancels
from opsreg.conformance.references.evaluation import takes_extremes
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS
from opsreg.core.opdef import Input, OpDef, Sample
from opsreg.declaring.examples import fitting_samples
from opsreg.dispatch.binding import arrange_inputs

LARGE = 2 * 16384 + 2311
"""Elements enough for several threads' chunks, the last of them ragged."""
_LONGEST_OF_MANY_AXES = 1031
_VECTORS = tuple((length,) for length in (0, 1, 7, 8, 33, 64))
_SHAPES = ((3, 37), (), *_VECTORS, (2, 0, 3), (2, 3, 5), (2, 1, 3, 2, 2, 3))
_BROADCASTS = (((3, 37), (37,)), ((5, 1), (1, 9)), ((2, 3, 9), (3, 1)), ((), (35,)), ((0, 3), (1,)))
_FORMULA_DATA = ("kinks", "extreme", "nan", "infinite", "coarse", "sweep")
_OTHER_DATA = (
    *("coarse", "nan", "large", "infinite", "masked"),
    *("tiny", "huge", "offset", "negative", "overflowing"),
)
_VALUES: dict[str, tuple[Any, ...]] = {
    "float": (0.3, 0.0, -0.7, 1.7, 2.5),
    "int": (2, 0, -1, 1, 3),
    "bool": (True, False),
    "dtype": ("float32", "float64", "int32"),
}


@attrs.frozen(eq=False)
class Recipe:
    inputs: tuple[Any, ...]
    """For each arranged input: a shape to fill, an array, or None."""
    attributes: Mapping[str, Any]
    data: str = "ordinary"
    layout: str = "C"
    """One of LAYOUTS, or "mixed" for a different one for each input."""
    mixed_dtypes: bool = False
    upstream: str = "upstream"
    """The kind of data in a gradient op's g, or "first" to leave out every optional one."""
    may_be_invalid: bool = False

    @classmethod
    def of(cls, op: OpDef, sample: Sample) -> "Recipe":
        given = [tuple(x) if isinstance(x, list) else x for x in sample.inputs]
        inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in given]
        return cls(arrange_inputs(op, inputs), sample.attributes)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [x for x in self.inputs if isinstance(x, tuple)]

    @property
    def size(self) -> int:
        given = (math.prod(x) if isinstance(x, tuple) else np.size(x) for x in self.inputs)
        return max(given, default=0)

    @property
    def rank(self) -> int:
        ranks = (len(x) if isinstance(x, tuple) else np.ndim(x) for x in self.inputs)
        return max(ranks, default=0)

    def by_slot(self, op: OpDef) -> list[tuple[Input, Any]]:
        return list(zip(op.input_slots(len(self.inputs)), self.inputs, strict=True))

    def reshaped(self, shapes: Sequence[tuple[int, ...]]) -> "Recipe":
        remaining = iter(shapes)
        inputs = tuple(next(remaining) if isinstance(x, tuple) else x for x in self.inputs)
        return attrs.evolve(self, inputs=inputs)

    def resized(self, old: int, new: int) -> "Recipe":
        """Axes of equal length are taken to belong together."""
        return self.reshaped([tuple(new if n == old else n for n in s) for s in self.shapes])

    def grown(self, old: int, size: int) -> "Recipe":
        """With the axes of length `old` long enough for about `size` elements."""
        having = (each for each in self.shapes if old in each)
        shape = max(having, key=lambda each: (each.count(old), math.prod(each)))
        rest = math.prod(n for n in shape if n != old)
        new = math.ceil((size / max(1, rest)) ** (1 / shape.count(old))) | 1
        # An op on many axes may do work that is quadratic in one of them.
        return self.resized(old, new if len(shape) <= 2 else min(new, _LONGEST_OF_MANY_AXES))

    @property
    def lengths(self) -> list[int]:
        return list(dict.fromkeys(n for shape in self.shapes for n in shape if n))

    def with_input(self, index: int, x: Any) -> "Recipe":
        return attrs.evolve(self, inputs=(*self.inputs[:index], x, *self.inputs[index + 1 :]))

    def with_attribute(self, name: str, value: Any) -> "Recipe":
        return attrs.evolve(self, attributes={**self.attributes, name: value})


def is_plain_formula(op: OpDef) -> bool:
    """Whether its inputs need only broadcast, so that its cases need no search for valid sizes."""
    return op.formula is not None and op.align is None


def starting_points(op: OpDef) -> list[Recipe]:
    """The valid samples. Without any, calls that fit the patterns, or else common shapes."""
    samples = [Recipe.of(op, sample) for sample in op.samples if sample.violates is None]
    if op.shapes and (op.formula or not samples):
        samples += [Recipe.of(op, sample) for sample in fitting_samples(op)]
    if samples and not is_plain_formula(op):
        return samples
    count = len(op.inputs) + any(part.variadic for part in op.inputs)
    shapes = [(shape,) * count for shape in _SHAPES]
    for a, b in _BROADCASTS if count > 1 else ():
        shapes += [(a, *[b] * (count - 1)), (b, *[a] * (count - 1))]
    choices = {x.name: attribute_values(x, rank=1) for x in op.attributes if x.required}
    required = {name: next(iter(values), ()) for name, values in choices.items()}
    required.update({name: samples[0].attributes[name] for name in required} if samples else {})
    return [Recipe(inputs, required) for inputs in shapes] + samples


def attribute_values(attribute: Attribute, rank: int, given: Any = None) -> Sequence[Any]:
    """Values to try, in a call of this rank that may have given one."""
    if attribute.choices:
        return attribute.choices
    if attribute.kind == "ints":  # such as a window, its strides or its padding
        given = attribute.default if given is None and not attribute.required else given
        counts = [np.size(given)] if np.any(given) else [rank - 2, 2 * (rank - 2)]
        return [(n,) * count for count in counts if 0 < count <= 6 for n in (1, 2, 3)]
    if attribute.kind == "axis":
        return range(-rank, rank)
    if attribute.kind == "axes":
        return [*((axis,) for axis in range(-rank, rank)), tuple(range(rank)), (-1, 0)]
    return _VALUES.get(attribute.kind, ())


def leading_input(op: OpDef) -> Input:
    """The input that takes the dtype under test. Integers after floats are indices or counts."""

    def takes_floats(part: Input) -> bool:
        return any(name in FLOATS for name in part.dtypes.names)

    is_of_floats = takes_floats(op.inputs[0]) and not op.inputs[0].host
    candidates = filter(takes_floats, op.inputs) if is_of_floats else op.inputs
    return max(candidates, key=lambda part: (not part.host, not part.optional, len(part.dtypes)))


def index_arrays(op: OpDef, recipe: Recipe) -> list[int]:
    """The positions of the given arrays that may hold indices, labels or lengths."""
    return [
        index
        for index, (part, x) in enumerate(recipe.by_slot(op))
        if isinstance(x, np.ndarray) and x.size and x.dtype in (np.int32, np.int64)
        if not (part.host or op.formula or op.along == () or part is leading_input(op))
    ]


def richest_first(starts: Sequence[Recipe]) -> list[Recipe]:
    def richness(recipe: Recipe) -> tuple[int, int]:
        return min(recipe.rank, 2), min(max(map(math.prod, recipe.shapes), default=0), 24)

    ordered = sorted(starts, key=richness, reverse=True)
    return [each for each in ordered if each.size > 1] or ordered


def variations(op: OpDef, starts: Sequence[Recipe]) -> Iterator[Recipe]:
    """`starts` are known to be valid."""
    yield from starts
    rich = richest_first(starts)
    highest = max(rich, key=lambda each: each.rank)
    rotation = itertools.cycle(rich)
    for layout in (*LAYOUTS[1:], "mixed"):
        yield attrs.evolve(highest, layout=layout)
        yield attrs.evolve(rich[0] if is_plain_formula(op) else next(rotation), layout=layout)
    yield attrs.evolve(rich[0], mixed_dtypes=True)
    yield from _data_and_attributes(op, rich, highest)
    yield from _other_upstreams(op, rich[0])
    for start in () if is_plain_formula(op) else starts[:3]:
        yield from _other_shapes(start)
        yield from _stray_indices(op, start)
    if op.formula:
        yield from _large(op, rich[0], highest)


def light_variations(op: OpDef, starts: Sequence[Recipe]) -> Iterator[Recipe]:
    richest = richest_first(starts)[0]
    yield from [*starts[:3], *starts[len(_SHAPES) :][:2]] if is_plain_formula(op) else starts
    yield attrs.evolve(richest, layout="stepped", data="coarse")
    yield attrs.evolve(richest, layout="reversed", data="nan")
    yield attrs.evolve(richest, data="extreme" if op.formula else "large")
    if op.formula:
        yield attrs.evolve(richest, data="kinks")
    for length in richest.lengths[:1]:
        yield richest.resized(length, 0)
    if len(op.differentiable) > 1:
        yield attrs.evolve(richest, upstream="first")


def _other_upstreams(op: OpDef, start: Recipe) -> Iterator[Recipe]:
    if len(op.differentiable) > 1:
        yield attrs.evolve(start, upstream="first")
    yield attrs.evolve(start, upstream="shifted")
    yield attrs.evolve(start, upstream="sparse")
    for data in ("coarse", "nan", "infinite") if zero_cancels(op) else ():
        yield from (attrs.evolve(start, data=data, upstream=g) for g in ("sparse", "zero"))


def _stray_indices(op: OpDef, start: Recipe) -> Iterator[Recipe]:
    """With one index just outside an axis, or so far outside that its low bits are valid."""
    for index in index_arrays(op, start):
        given = start.inputs[index]
        beyond = sorted(n for n in start.lengths if n > given.max())
        far = [2**32] if takes_extremes(op) and given.dtype == np.int64 else []
        for value in (*beyond[:3], -max(start.lengths, default=0) - 1, *far):
            stray = given.copy()
            stray.flat[-1] = value
            yield attrs.evolve(start.with_input(index, stray), may_be_invalid=True)


def _data_and_attributes(op: OpDef, rich: Sequence[Recipe], highest: Recipe) -> Iterator[Recipe]:
    first = rich[0]
    if op.formula is None:
        rotation = itertools.cycle(rich)
        for data in _OTHER_DATA:
            yield attrs.evolve(first, data=data)
            yield attrs.evolve(next(rotation), data=data)
        yield from (attrs.evolve(each, data="coarse") for each in rich[1:])
    else:
        roomy = first.grown(first.lengths[0], 600) if first.lengths else first
        for data in _FORMULA_DATA:
            yield from (attrs.evolve(each, data=data) for each in (first, roomy))
    for attribute in op.attributes:
        start = highest if attribute.kind in ("axis", "axes") else first
        for value in attribute_values(attribute, start.rank, start.attributes.get(attribute.name)):
            varied = start.with_attribute(attribute.name, value)
            for data in ("ordinary", "kinks", "extreme", "sweep") if op.formula else ("ordinary",):
                yield attrs.evolve(varied, data=data)


def _other_shapes(start: Recipe) -> Iterator[Recipe]:
    for length in start.lengths[:4]:
        yield from (start.resized(length, new) for new in (0, 1, 33) if new != length)
    if start.shapes:
        first, *others = start.shapes
        yield start.reshaped([(2, *first), *others])
        yield start.reshaped([shape[1:] for shape in start.shapes])


def _large(op: OpDef, first: Recipe, highest: Recipe) -> Iterator[Recipe]:
    for length, layout in zip(first.lengths[::-1], ("C", "fortran"), strict=False):
        yield attrs.evolve(first.grown(length, LARGE), data="sweep", layout=layout)
    for length in highest.lengths[:1] if op.align or len(op.inputs) > 1 else ():
        yield highest.grown(length, LARGE)
    if len(first.shapes) > 1 and not op.align:
        rest = len(first.shapes) - 1
        yield first.reshaped([(LARGE // 37, 37), *[(37,)] * rest])
        yield first.reshaped([(3, LARGE // 3), *[(3, 1)] * rest])
