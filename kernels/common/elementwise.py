"""A formula's call, in the terms that every backend needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from opsreg.core.any_size import applied, for_any_size
from opsreg.core.caches import Opaque
from opsreg.core.dtypes import Array, DType
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.expr import Expr, Extent, input_at
from opsreg.formula.specialising import resolved, spelt_out
from opsreg.formula.tracing import formula_of

Sizes = tuple[int, ...]


class Operand(NamedTuple):
    dtype: DType
    shape: Sizes
    """The shape that the caller sees."""
    aligned: Sizes
    """The same elements in a shape that broadcasts to that of the loop, and has its rank."""
    extent: Extent
    is_regrouped: bool
    """Whether the two shapes differ by more than axes of size 1, so that no view may do."""

    @classmethod
    def of(cls, spec: TensorSpec, aligned: Sizes) -> "Operand":
        extent = frozenset(axis for axis in range(-len(aligned), 0) if aligned[axis] != 1)
        is_regrouped = [n for n in spec.shape if n != 1] != [n for n in aligned if n != 1]
        return cls(spec.dtype, sizes_of(spec), aligned, extent, is_regrouped)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@attrs.frozen(eq=False)
class Elementwise(Opaque):
    """Typed expressions, which may hold reductions, over arrays that broadcast to `shape`."""

    expressions: tuple[Expr, ...]
    """One for each output, in that output's dtype."""
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    """What the attribute leaves stand for."""
    shape: Sizes

    @classmethod
    def of(cls, call: Call, *, in_float64: bool = False) -> "Elementwise":
        return _task(call.op, (*call.inputs, *call.outputs), call.attributes, in_float64)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def align(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            array if operand.shape == operand.aligned else array.reshape(operand.aligned)
            for array, operand in zip(arrays, self.inputs, strict=True)
        ]


@for_any_size
def _task(
    op: OpDef, specs: Sequence[TensorSpec], attributes: Mapping[str, Any], in_float64: bool
) -> Elementwise:
    formula, operands, results = formula_of(op), specs[: len(op.inputs)], specs[len(op.inputs) :]
    views = op.align({**op.by_input_name(operands), **attributes}) if op.align else {}
    shapes = [tuple(views.get(p.name, x.shape)) for p, x in zip(op.inputs, operands, strict=True)]
    axes, sizes = _loop_around(shapes)
    inputs = tuple(map(Operand.of, operands, (_placed(each, axes, sizes) for each in shapes)))
    given, wanted = (tuple(x.dtype for x in each) for each in (operands, results))
    roots = spelt_out(op, formula.trace(attributes), given, wanted)
    leaves = tuple(input_at(i, each.dtype, each.extent) for i, each in enumerate(inputs))
    scalars = [0.0 if x is None else x for x in map(attributes.get, formula.scalars)]
    expressions, extents = resolved(roots, leaves, wanted, axes, len(scalars), in_float64)
    if any("count" in root.kinds for root in roots):
        scalars += [applied(float, size) for size in sizes]
    outputs = tuple(map(Operand.of, results, (within(sizes, each) for each in extents)))
    return Elementwise(expressions, inputs, outputs, tuple(scalars), sizes)


def _distinct(sizes: Sequence[int]) -> list[int]:
    """Those other than 1, once each."""
    return [size for at, size in enumerate(sizes) if size != 1 and size not in sizes[:at]]


def within(shape: Sizes, extent: Extent) -> Sizes:
    """`shape` with 1 on every axis outside `extent`."""
    return tuple(shape[axis] if axis in extent else 1 for axis in range(-len(shape), 0))


def _loop_around(shapes: Sequence[Sizes]) -> tuple[Sizes, Sizes]:
    """For each axis that a call runs over: the inputs' axis, counted from the right, and its size.

    Inputs of a fused op that never meet may differ in size on one axis. Each size then gets an axis
    of the loop to itself.
    """
    pairs = [
        (axis, size)
        for axis in range(-max(map(len, shapes)), 0)
        for size in _distinct([s[axis] for s in shapes if len(s) >= -axis]) or [1]
    ]
    return tuple(axis for axis, _ in pairs), tuple(size for _, size in pairs)


def _placed(shape: Sizes, axes: Sizes, sizes: Sizes) -> Sizes:
    pairs = zip(axes, sizes, strict=True)
    return tuple(size if len(shape) >= -axis and shape[axis] == size else 1 for axis, size in pairs)
