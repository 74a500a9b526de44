"""How a call on large arrays falls apart into calls on blocks, read from its declaration."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TypeAlias

import attrs

from opsreg.core.errors import OpError
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.rules import normal_axes
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.dask.definitions import does_the_same, forward_call, independence
from opsreg.dispatch.validation import resolve

Sizes: TypeAlias = tuple[int, ...]


@attrs.frozen
class Placement:
    """Where an array lies in the shape that the whole call spans."""

    own: Sizes
    """The shape that the op takes or gives it in."""
    spread: Sizes
    """The same elements at the call's rank, with 1 on each axis that they are broadcast along."""

    @property
    def keeps_axes(self) -> bool:
        """Whether the two shapes differ only by axes of size 1."""
        return [n for n in self.own if n != 1] == [n for n in self.spread if n != 1]

    def spread_block(self, block: Sizes) -> Sizes:
        """The shape of this array's part of a block of the call."""
        return tuple(1 if n == 1 else size for n, size in zip(self.spread, block, strict=True))

    def own_block(self, block: Sizes) -> Sizes:
        """That part's shape for the op, which may insist on a rank."""
        if not self.keeps_axes:
            return self.spread_block(block)
        sizes = (size for n, size in zip(self.spread, block, strict=True) if n != 1)
        return tuple(1 if n == 1 else next(sizes) for n in self.own)


@attrs.frozen
class Layout:
    """The placements of a call's arrays. An absent input's is None."""

    shape: Sizes
    inputs: tuple[Placement | None, ...]
    outputs: tuple[Placement, ...]
    mixed: Sizes
    """The axes that must not be cut."""

    def holds(self, call: Call, cut_axes: Sequence[int]) -> bool:
        """Whether the op's own rules accept blocks cut like this, and give blocks in return.

        Each cut axis is tried at a size that no other has, so equal sizes prove nothing by chance.
        """
        unused = max(self.shape, default=0) + 2
        block = tuple(unused + i if i in cut_axes else n for i, n in enumerate(self.shape))
        specs = [
            TensorSpec(place.own_block(block), spec.dtype) if place else None
            for place, spec in zip(self.inputs, call.inputs, strict=True)
        ]
        try:
            outputs = resolve(call.op, specs, call.attributes).outputs
        except OpError:
            return False
        if call.op.along is None and call.op.definition and not does_the_same(call, specs):
            return False
        return [spec.shape for spec in outputs] == [p.own_block(block) for p in self.outputs]


def is_blockwise(op: OpDef) -> bool:
    """Whether the declaration says which elements each result depends on."""
    return (op.formula is not None or op.along is not None) and not op.random


def _mixed_axes(call: Call, rank: int) -> Sizes:
    """An attribute that names none may mean all."""
    if not call.op.along:
        return ()
    named = call.attributes[call.op.along]
    return normal_axes([named] if isinstance(named, int) else named or range(rank), rank)


def layouts(call: Call) -> Iterator[Layout]:
    """The ways in which the arrays might line up, NumPy's first. `Layout.holds` tells which do."""
    op = call.op
    if op.definition is not None and op.along is None:
        yield from _of_definition(call)
        return
    shape = sizes_of(call.inputs[-op.upstream] if op.gradient_of else call.outputs[0])
    slots = op.input_slots(len(call.inputs))
    aligned = op.align(call.arguments) if op.align else {}
    choices = [
        _placements(sizes_of(spec), aligned.get(part.name), shape) if spec else [None]
        for part, spec in zip(slots, call.inputs, strict=True)
    ]
    wanted = differentiable_inputs(op)
    for inputs in product(*choices):
        if op.gradient_of:
            outputs = [p for part, p in zip(slots, inputs, strict=True) if p and part in wanted]
        else:
            outputs = [Placement(shape, shape)] * len(call.outputs)
        yield Layout(shape, inputs, tuple(outputs), _mixed_axes(call, len(shape)))


def _of_definition(call: Call) -> Iterator[Layout]:
    op, forward = call.op, forward_call(call)
    if (found := independence(forward)) is None:
        return

    def placed(spec: TensorSpec, shape: Sizes | None = None) -> Placement:
        shape = sizes_of(spec) if shape is None else shape
        return Placement(sizes_of(spec), (1,) * (len(found.shape) - len(shape)) + shape)

    inputs = [placed(spec) if spec else None for spec in forward.inputs]
    outputs = list(map(placed, forward.outputs, found.outputs))
    if op.gradient_of:
        given = zip(forward.op.differentiable, call.inputs[len(inputs) :], strict=True)
        upstream = [outputs[position] if spec else None for position, spec in given]
        slots = zip(forward.op.input_slots(len(inputs)), inputs, strict=True)
        outputs = [place for part, place in slots if place and part in differentiable_inputs(op)]
        inputs += upstream
    yield Layout(found.shape, tuple(inputs), tuple(outputs), found.mixed)


def _placements(own: Sizes, aligned: Sizes | None, shape: Sizes) -> list[Placement | None]:
    viewed = own if aligned is None else aligned
    spare = len(shape) - len(viewed)
    spreads = ((1,) * (spare - after) + viewed + (1,) * after for after in range(spare + 1))
    return [
        Placement(own, spread)
        for spread in dict.fromkeys(spreads)
        if all(n in (1, size) for n, size in zip(spread, shape, strict=True))
    ]
