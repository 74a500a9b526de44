"""The float32 matrix product, on opsreg's own threads, which then never compete with a BLAS.

That, weights kept in panels and epilogues pay in a graph. For one call alone the BLAS is quicker.
"""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.core import buffers, threads
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import fill, function_kernel
from opsreg.core.kernel import CPU, Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.core.weights import may_copy, prepared
from opsreg.formula.expr import attribute_at, input_at

from ..common.elementwise import Elementwise
from ..common.layout import Layouts, Strided
from ..common.results import c_ordered, copied_into
from ..portable.linalg.linalg import matmul_bp
from .copying import copied, dense
from .epilogue import Epilogue, Tail
from .few_rows import FEW_ROWS
from .half import also_in_half
from .pool import Job
from .product import NO_TABLE, in_panels, is_tuned, product_job
from .product_units import Form, Source
from .scratch import ITEM

NARROWEST = 8
"""With fewer columns than this, most of a panel would be padding."""
MANY_ROWS, WIDE = 768, 128
"""With so many rows and columns, any matrix is worth putting in panels for the one call."""


def _panels_of_transpose(weights: Array) -> Array:
    return in_panels(weights.T)


class _Matmul:
    def __init__(self, call: Call) -> None:
        self._transpose_x = call.attributes["transpose_x"]
        self._transpose_y = call.attributes["transpose_y"]
        self._shape = sizes_of(call.outputs[0])
        # Against a single matrix, a stack of matrices is one tall one.
        self._is_tall = call.inputs[1].rank == 2 and not self._transpose_x
        *leading, columns = self._shape
        self.product_shape = (math.prod(leading), columns) if self._is_tall else self._shape
        self.epilogue: Epilogue | None = None
        self._jobs: Layouts[Job] = Layouts()

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        a, b, *operands = inputs
        if self._transpose_x:
            a = a.swapaxes(-1, -2)
        if self._is_tall:
            a = a.reshape(-1, a.shape[-1])
        if a.strides[-1] != ITEM:
            a = copied(a)
        panels = None
        if b.ndim == 2 and a.shape[-2] > FEW_ROWS and may_copy(b):
            panels = prepared(b, _panels_of_transpose if self._transpose_y else in_panels)
        if self._transpose_y:
            b = b.swapaxes(-1, -2)
        if panels is None and b.ndim == 2 and a.shape[-2] >= MANY_ROWS and b.shape[1] >= WIDE:
            panels = in_panels(b, allocate=buffers.empty)
        layout = (a.strides, b.strides, b.dtype, panels is None, threads.count)
        job = self._jobs.get(layout) or self._jobs.add(layout, self._job(a, b, panels is not None))
        out = outs[0] if outs else None
        c = c_ordered(out, self._shape, FLOAT32)
        job.run((a, b if panels is None else panels, NO_TABLE, c, *map(dense, operands)))
        return (copied_into(c, out),)

    def _job(self, a: Array, b: Array, is_in_panels: bool) -> Job:
        down, across = (stride == b.itemsize for stride in b.strides[-2:])
        source = Source.ROWS if across else Source.COLUMNS if down else Source.STRIDED
        form = Form(Source.PANELS if is_in_panels else source, b.dtype)
        return product_job(a, b, Strided.dense(self.product_shape, ITEM), form, self.epilogue)


def _matmul(call: Call) -> _Matmul | None:
    x, y = call.inputs
    is_plain = not call.attributes["transpose_z"] and call.attributes["beta"] == 0
    if not (is_tuned(call) and is_plain and x.rank > 1 and y.rank > 1):
        return None
    return _Matmul(call) if y.rank > 2 or sizes_of(call.outputs[0])[-1] >= NARROWEST else None


def _bind(call: Call, device: Device) -> Runner | None:
    matmul, alpha = _matmul(call), call.attributes["alpha"]
    if matmul is not None and alpha != 1:
        matmul.epilogue = Epilogue(Tail(input_at(0) * attribute_at(0), (), 1), (alpha,), [])
    return matmul.run if matmul else None


def _bind_fused(call: Call, formula: Call, device: Device) -> Runner | None:
    matmul = _matmul(call)
    if matmul is None or call.attributes["alpha"] != 1:
        return None
    groups = [(size,) for size in matmul.product_shape]
    matmul.epilogue = Epilogue.of(Elementwise.of(formula), groups)
    return matmul.run if matmul.epilogue and matmul.epilogue.is_float32 else None


def _product_of(
    call: Call, a: Sequence[int], b: Sequence[int], flags: Sequence[bool]
) -> Runner | None:
    """The kernel for other factors, with the call's alpha. The flags transpose each."""
    attributes = {**call.attributes, "transpose_x": flags[0], "transpose_y": flags[1]}
    specs = [TensorSpec(shape, FLOAT32) for shape in (a, b)]
    result = TensorSpec((*a[:-2], a[-1 if flags[0] else -2], b[-2 if flags[1] else -1]), FLOAT32)
    return _bind(Call(call.op, tuple(specs), attributes, (result,)), CPU)


def _bind_gradient(call: Call, device: Device) -> Runner | None:
    """As two products, where neither has to be summed over a broadcast."""
    (x, y, g), flags = map(sizes_of, call.inputs), call.attributes
    if len(y) == 2 and len(x) > 2:
        x, g = ((math.prod(shape[:-1]), shape[-1]) for shape in (x, g))
    is_plain = not flags["transpose_x"] and min(len(x), len(y)) > 1 and x[:-2] == y[:-2]
    of_x = of_y = None
    if is_plain and is_tuned(call):
        of_x = _product_of(call, g, y, (False, not flags["transpose_y"]))
        of_y = _product_of(call, *((g, x) if flags["transpose_y"] else (x, g)), (True, False))
    if of_x is None or of_y is None:
        return function_kernel("cpu", matmul_bp, usable=is_tuned, rounds=True).bind(call, device)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        rows, upstream = inputs[0].reshape(x), inputs[2].reshape(g)
        (dx,) = of_x((upstream, inputs[1]), None)
        (dy,) = of_y((upstream, rows) if flags["transpose_y"] else (rows, upstream), None)
        results = dx.reshape(inputs[0].shape), dy
        return fill(np, outs, results) if outs else results

    return run


builtin_kernel("matmul_bp", Kernel("cpu", ("cpu",), also_in_half(_bind_gradient), for_graphs=True))
# 16-bit weights stay so in their panels, which halves what a short product has to read.
_bind_any = also_in_half(_bind, untouched=1)
builtin_kernel(
    "matmul", Kernel("cpu", ("cpu",), _bind_any, bind_fused=_bind_fused, for_graphs=True)
)
