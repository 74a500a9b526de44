"""The float32 matrix product, on opsreg's own threads, which then never compete with a BLAS."""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from opsreg.core import buffers, threads
from opsreg.core.caches import remember
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import Call, Runner
from opsreg.core.spec import sizes_of
from opsreg.core.weights import is_weight, may_copy, prepared
from opsreg.formula.expr import attribute_at, input_at

from ...common.layout import Strided
from ...common.results import c_ordered, copied_into
from ..arrays.half_precision import also_in_half
from ..arrays.strided_copy import copied, dense
from ..fusion.epilogue import NO_EPILOGUE, Epilogue
from ..jit.vectors import ITEM
from ..product.few_rows import FEW_ROWS
from ..product.float_gemm import NARROWEST, NO_TABLE, in_panels, is_tuned, product_job, source_of
from ..product.work_units import Form, Source
from ..threads.pool import Job

SMALL_FACTOR = 4096
"""With so few elements on the left, a panel's padding costs less than a step in Python."""
MANY_ROWS, WIDE = 768, 128
"""With so many rows and columns, any matrix is worth putting in panels for the one call."""


def _panels_of_transpose(weights: Array) -> Array:
    return in_panels(weights.T)


def _in_temporary_panels(is_transposed: bool, b: Array) -> Array:
    return in_panels(b.T if is_transposed else b, allocate=buffers.empty)


class _Route(NamedTuple):
    """How to multiply arrays with certain strides. A kernel needs only their addresses."""

    job: Job
    copies_a: bool
    panels_of: Callable[[Array], Array] | None


class _Matmul:
    def __init__(self, call: Call) -> None:
        self._transpose_x = call.attributes["transpose_x"]
        self._transpose_y = call.attributes["transpose_y"]
        self._shape = sizes_of(call.outputs[0])
        # Against a single matrix, a stack of matrices is one tall one.
        self._is_tall = call.inputs[1].rank == 2 and not self._transpose_x
        *leading, columns = self._shape
        self.product_shape = (math.prod(leading), columns) if self._is_tall else self._shape
        self.epilogue = NO_EPILOGUE
        self._routes: dict[Hashable, _Route] = {}

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        a, b, *operands = inputs
        count = threads.get_num_threads()
        layout = (a.strides, b.strides, b.dtype, is_weight(b), may_copy(b), count)
        route = self._routes.get(layout) or remember(self._routes, layout, self._route(a, b))
        job, copies_a, panels_of = route
        if copies_a:
            a = copied(a.swapaxes(-1, -2) if self._transpose_x else a)
        out = outs[0] if outs else None
        c = c_ordered(out, self._shape, FLOAT32)
        job.run((a, panels_of(b) if panels_of else b, NO_TABLE, c, *map(dense, operands)))
        return (copied_into(c, out),)

    def _route(self, a: Array, b: Array) -> _Route:
        left, copies_a = self._rows_of(a)
        rows, panels_of = left.shape[-2], None
        # Weights in panels serve two rows as well, with no further kernel to compile.
        streams = rows == 1 or (rows <= FEW_ROWS and is_weight(b) and not may_copy(b))
        if b.ndim == 2 and may_copy(b) and not streams:
            panels_of = partial(
                prepared, prepare=_panels_of_transpose if self._transpose_y else in_panels
            )
        elif b.ndim == 2 and rows >= MANY_ROWS and self._shape[-1] >= WIDE:
            panels_of = partial(_in_temporary_panels, self._transpose_y)
        right = b.swapaxes(-1, -2) if self._transpose_y else b
        form = Form(Source.PANELS if panels_of else source_of(right), b.dtype)
        c = Strided.dense(self.product_shape, ITEM)
        job = product_job(left, right, c, form, self.epilogue, streams=streams)
        return _Route(job, copies_a, panels_of)

    def _rows_of(self, a: Array) -> tuple[Array, bool]:
        """A as the kernel will see it, and whether it must first be copied into C order."""
        a = a.swapaxes(-1, -2) if self._transpose_x else a
        shape = (self.product_shape[0], a.shape[-1]) if self._is_tall else a.shape
        with contextlib.suppress(ValueError):
            if (view := a.reshape(shape, copy=False)).strides[-1] == ITEM:
                return view, False
        return Strided.dense(shape, ITEM), True


# 16-bit weights stay so in their panels, which halves what a short product has to read.
@also_in_half("matmul", fuses=True, untouched=1)
def _prepare(call: Call, formula: Call | None = None) -> Runner | None:
    (x, y), alpha = call.inputs, call.attributes["alpha"]
    is_plain = not call.attributes["transpose_z"] and call.attributes["beta"] == 0
    if not (is_tuned(call) and is_plain and x.rank > 1 and y.rank > 1):
        return None
    is_narrow = sizes_of(call.outputs[0])[-1] < (NARROWEST if y.rank == 2 else 2)
    if (is_narrow and x.size > SMALL_FACTOR) or (formula and alpha != 1):
        return None
    matmul = _Matmul(call)
    if alpha != 1:
        matmul.epilogue = Epilogue.over(input_at(0) * attribute_at(0), scalars=(alpha,))
    elif formula:
        if (epilogue := Epilogue.of(formula, matmul.product_shape)) is None:
            return None
        matmul.epilogue = epilogue
    return matmul.run
