"""Joining arrays of any strides in one launch."""

from collections.abc import Sequence
from itertools import accumulate

from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.indexed import Program, Table

from ...portable.pieces import pieces
from ..indexed import kernel_for

MOST_PARTS = 32


def concat(
    program: Program, xs: Sequence[Table], axis: int, outputs: Sequence[TensorSpec]
) -> Table:
    """A thread moves the element at its place in every part that has one."""
    y, parts = program.empty(sizes_of(outputs[0]), outputs[0].dtype), [x for x in xs if x.size]
    starts = list(accumulate((x.shape[axis] for x in parts), initial=0))
    for some in pieces(len(parts), MOST_PARTS):
        place, stores = program.axes(*max(x.shape for x in parts[some])), []
        for x, start in zip(parts[some], starts[some], strict=True):
            target = list(place)
            target[axis] += program.number(start)
            stores.append(y.put(target, x[place], when=x.has(place)))
        program.step(*stores)
    return y


builtin_kernel("concat", kernel_for(concat))
