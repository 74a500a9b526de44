"""Tiling in one launch."""

from collections.abc import Sequence

from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import kernel_for


def tile(program: Program, x: Table, outputs: Sequence[TensorSpec]) -> Table:
    def element(*place: Expr) -> Expr:
        return x[[at % size for at, size in zip(place, x.sizes, strict=True)]]

    return program.computed(sizes_of(outputs[0]), x.dtype, element)


builtin_kernel("tile", kernel_for(tile))
