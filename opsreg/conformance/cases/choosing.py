"""Chooses the cases of one op in one dtype. The same seed gives the same cases."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case, forward_of
from opsreg.conformance.cases.data import limited
from opsreg.conformance.cases.fast_paths import MILLION, fast_paths, past_a_million
from opsreg.conformance.cases.making import Cases, declared_dtypes
from opsreg.conformance.cases.models import calls_in_models
from opsreg.conformance.cases.recipes import (
    Recipe,
    light_variations,
    richest_first,
    starting_points,
    variations,
)
from opsreg.conformance.cases.sizes import Sizes
from opsreg.conformance.references.choices import is_left_open_by_onnx
from opsreg.core.dtypes import DType
from opsreg.core.opdef import OpDef, Sample

_THINNING = 8
_LARGEST_TO_VARY = 1024


@attrs.frozen
class Selection:
    """What a user adds to the cases, and leaves out of them."""

    dtypes: Sequence[DType] | None = None
    samples: Sequence[Sample] = attrs.field(factory=list)
    ranges: Mapping[str, tuple[float, float]] = attrs.field(factory=dict)
    where: Callable[..., Any] | None = None
    for_onnx: bool = False
    """Whether to keep to what ONNX specifies, with float attributes in its float32."""

    def dtypes_of(self, op: OpDef) -> list[DType]:
        return [x for x in declared_dtypes(op) if self.dtypes is None or x in self.dtypes]

    def admits(self, case: Case) -> bool:
        if self.for_onnx and is_left_open_by_onnx(case):
            return False
        return self.where is None or bool(self.where(*case.inputs, **case.attributes))

    def limit(self, case: Case) -> Case:
        if self.for_onnx:
            rounded = {name: _in_float32(value) for name, value in case.attributes.items()}
            case = Case(case.op, case.inputs, rounded, may_be_invalid=case.may_be_invalid)
        for index, (part, x) in enumerate(zip(case.slots, case.inputs, strict=True)):
            if x is not None and part.name in self.ranges:
                case = case.with_inputs({index: limited(x, *self.ranges[part.name])})
        return case


def _in_float32(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_float32, value))
    return float(np.float32(value)) if isinstance(value, float) else value


def chosen_cases(
    cases: Cases, selection: Selection, depth: str, *, mixed_dtypes: bool = False
) -> Iterator[Case]:
    """`depth` is "light", "full", or "thin" for a share of the full cases and no large one."""
    for number, recipe in enumerate(_recipes(cases, selection, depth)):
        needs_gradient = recipe.upstream != "upstream" and not cases.op.gradient_of
        if needs_gradient or (recipe.mixed_dtypes and not mixed_dtypes):
            continue
        made = cases.valid(recipe, number)
        if made and not (case := selection.limit(made)).is_refused() and selection.admits(case):
            yield case


def _recipes(cases: Cases, selection: Selection, depth: str) -> Iterator[Recipe]:
    op = forward_of(cases.op)
    given = [Recipe.of(op, each) for each in selection.samples if each.violates is None]
    yield from given
    small = [each for each in given if each.size <= _LARGEST_TO_VARY]
    starts = [each for each in (*small, *starting_points(op)) if cases.valid(each, 0)]
    if not starts:
        return
    if depth == "light":
        yield from light_variations(op, starts)
        return
    sizes = [Sizes(op, each, cases.is_valid, cases.runs) for each in richest_first(starts)]
    models = [Recipe.of(op, each) for each in calls_in_models(op)]
    rng = np.random.default_rng(cases.seed)
    others = itertools.chain(fast_paths(sizes, rng), _of_models(models))
    yield from variations(op, starts)
    if depth == "thin":
        thinned = itertools.islice(others, cases.dtype.num % _THINNING, None, _THINNING)
        yield from (each for each in thinned if each.size < MILLION // 16)
        return
    yield from others
    if all(each.size <= MILLION for each in models):
        yield from past_a_million(sizes[0])


def _of_models(models: Sequence[Recipe]) -> Iterator[Recipe]:
    """Each as it is, and some with the data and layouts that a fast path may not expect."""
    unusual = itertools.cycle(
        [{"data": "negative"}, {"layout": "permuted"}, {"data": "nan"}, {"data": "large"}] * 2
        + [{"data": "coarse"}]
    )
    for number, recipe in enumerate(models):
        yield recipe
        if (number % 3 == 0 or len(models) < 20) and recipe.size < MILLION // 16:
            yield attrs.evolve(recipe, **next(unusual))  # type: ignore[arg-type]
