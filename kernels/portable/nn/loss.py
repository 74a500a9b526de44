"""The check of a loss's labels, and the element that each picks."""

from functools import partial

import numpy as np

from opsreg.core.dtypes import as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula import where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed


@indexed()
def _checked_classes(
    program: Program, labels: Table, count: int, ignore_index: int | None
) -> Table:
    def checked(*place: Expr) -> Expr:
        label = labels[place]
        is_fine = is_kept = (label >= 0) & (label < program.number(count))
        if ignore_index is not None:
            is_ignored = label == program.number(np.int64(ignore_index))
            is_fine, is_kept = is_fine | is_ignored, is_kept & ~is_ignored
        error = partial(Mismatch, "labels", f"classes from 0 to {count - 1}")
        return where(program.check(is_fine, label, error) & is_kept, label, -1)

    return program.computed(labels.shape, as_dtype("int32"), checked)


@indexed()
def _at_class(
    program: Program, x: Table, classes: Table, axes: tuple[int], outputs: tuple[TensorSpec]
) -> Table:
    """It reads one class of each line, where the op's formula would sweep them all."""

    def element(*place: Expr) -> Expr:
        own = [0 if n == 1 else at for at, n in zip(place[-x.rank :], x.shape, strict=True)]
        return x[*own[: axes[0]], classes[place], *own[axes[0] :][1:]]

    return program.computed(sizes_of(outputs[0]), outputs[0].dtype, element)
