"""What an op's patterns are before any call: their variants, and calls that fit them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import OpDef, Sample
from opsreg.core.patterns import Pattern, dims_of
from opsreg.core.spec import Shape
from opsreg.declaring.shapes import RANK, Patterns, names_of, patterns_at

_MOST_VARIANTS = 16
_ROUNDS = (
    (1, (3, 5, 2, 7, 4, 6)),
    (2, (2, 4, 6, 8)),
    (0, (12, 4, 2)),
    (1, (4,)),
    (1, (1,)),
)
"""How many axes a starred name gets, and the sizes to deal out. Unequal ones expose a mix-up."""


def variants(op: OpDef) -> list[tuple[dict[str, Any], Patterns]]:
    """The patterns for each flag and choice that they depend on, and usual values of the rest."""
    if op.shapes is None:
        return []
    names = op.shapes.needs or ()
    found = []
    for values in itertools.product(*(_values_to_try(op, name) for name in names)):
        settings = dict(zip(names, values, strict=True))
        with contextlib.suppress(Mismatch, IndexError):  # such as an axis that this rank lacks
            found.append((settings, patterns_at(op, tuple(settings.items()))))
        if len(found) == _MOST_VARIANTS:
            break
    return found


def shown_patterns(op: OpDef) -> list[tuple[dict[str, Any], dict[str, tuple[Pattern, ...]]]]:
    """The variants, for a schema or a page. A gradient op has those of what it differentiates."""
    forward = op.declared_with.get(op.gradient_of or "", op)
    models = {part.name: part.name for part in op.inputs} | {x.name: x.name for x in op.outputs}
    if forward is not op:
        upstream = zip(op.inputs[-op.upstream :], forward.differentiable, strict=True)
        models |= {g.name: forward.outputs[position].name for g, position in upstream}
        models |= {part.name: part.name.removeprefix("d") for part in op.outputs}
    shown = []
    for settings, patterns in variants(forward):
        known = patterns.inputs | patterns.outputs
        renamed = {
            name + key.removeprefix(model): known[key]
            for name, model in models.items()
            for key in names_of(model, known)
        }
        shown.append((settings, renamed))
    return shown


def _values_to_try(op: OpDef, name: str) -> Sequence[Any]:
    samples = [sample for sample in op.samples if sample.violates is None]
    attribute = next((each for each in op.attributes if each.name == name), None)
    if attribute is None:
        at = op.argument_names.index(name.removesuffix(RANK))
        given = [x for sample in samples for x in sample.inputs[at : at + 1] if x is not None]
        ranks = {len(x) if isinstance(x, tuple | list) else np.ndim(x) for x in given}
        absent = [None] * (op.inputs[at].optional and len(given) < len(samples))
        return [*absent, *sorted(ranks)] or (2, 3, 4, 1)
    others = (False, True) if attribute.kind == "bool" else attribute.choices
    sampled = [attribute.convert(x.attributes[name]) for x in samples if name in x.attributes]
    return list(dict.fromkeys([_usual_value(attribute), *(others or sampled)]))


def _usual_value(attribute: Attribute) -> Any:
    if not attribute.required:
        return attribute.default
    within = [attribute.range.inner_value()] if attribute.range else []
    number = 0 if attribute.kind in ("axis", "axes") else 2
    for value in (*attribute.choices, number, *within, False, "float32"):
        with contextlib.suppress(Mismatch):
            return attribute.convert(value)
    return None


def fitting_samples(op: OpDef) -> list[Sample]:
    """Calls made to fit the patterns. The op's other constraints may still refuse some."""
    samples = {}
    for settings, patterns in variants(op):
        attributes = {
            each.name: settings.get(each.name, _usual_value(each)) for each in op.attributes
        }
        for turn in range(len(_ROUNDS)):
            shapes = tuple(_shapes(op, patterns, {**settings, **attributes}, turn))
            if all(isinstance(n, int) and n >= 0 for shape in shapes for n in shape or ()):
                samples[shapes, *attributes.values()] = Sample(*shapes, **attributes)
    return list(samples.values())


def _shapes(
    op: OpDef, patterns: Patterns, settings: Mapping[str, Any], turn: int
) -> Iterator[Shape | None]:
    """Turns go through the alternatives. The second broadcasts, and the third omits what it may."""
    length, pool = _ROUNDS[turn]
    deal = itertools.cycle(pool)
    chosen = {name: each[turn % len(each)] for name, each in patterns.inputs.items()}
    sizes = patterns.attribute_sizes(settings)
    for name, pattern in chosen.items():
        rank = settings.get(name + RANK)
        count = length if rank is None else max(rank - len(pattern.axes) + 1, 0)
        for axis in pattern.axes:
            if axis.arithmetic is None and (key := axis.key or axis.text) not in sizes:
                sizes[key] = tuple(itertools.islice(deal, count if axis.is_variadic else 1))
    usual: Shape = pool[:1] * 2
    for position, part in enumerate(op.inputs):
        if part.name in chosen:
            usual = _filled(chosen[part.name], sizes, broadcast=turn == 1 and position > 0)
        if part.variadic:
            own = [name for name in names_of(part.name, chosen) if name != part.name]
            arrays = [_filled(chosen[name], sizes, broadcast=False) for name in own]
            yield from arrays or [usual] * 2
        else:  # an input without a pattern is like the one before it
            yield None if part.optional and turn == 2 else usual


def _filled(pattern: Pattern, sizes: Mapping[str, Shape], *, broadcast: bool) -> Shape:
    shape: Shape = ()
    for axis in pattern.axes:
        dims = dims_of(axis, sizes) if axis.key else sizes[axis.text]
        dims = (None,) if dims is None else dims
        shape += (1,) * len(dims) if broadcast and axis.broadcasts else dims
    return shape
