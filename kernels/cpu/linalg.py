"""The float32 matrix product, on opsreg's own threads, which then never compete with a BLAS.

That, weights kept in panels and epilogues pay in a graph. For one call alone the BLAS is quicker.
"""

import math
from collections.abc import Sequence

from opsreg.core import threads
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.core.weights import may_copy, prepared
from opsreg.formula.expr import attribute_at, input_at

from ..common.elementwise import Elementwise
from ..common.layout import Layouts, Strided
from ..common.results import c_ordered, copied_into
from ..portable.linalg.linalg import matmul_bp
from .copying import dense
from .epilogue import Epilogue, Tail
from .few_rows import FEW_ROWS
from .half import also_in_half, is_half
from .pool import Job
from .product import NO_TABLE, in_panels, is_tuned, product_job
from .product_units import Form, Source
from .scratch import ITEM

NARROWEST = 8
"""With fewer columns than this, most of a panel would be padding."""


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
            a = a.copy()
        panels = None
        if b.ndim == 2 and a.shape[-2] > FEW_ROWS and may_copy(b):
            panels = prepared(b, _panels_of_transpose if self._transpose_y else in_panels)
        if self._transpose_y:
            b = b.swapaxes(-1, -2)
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


def _bind_gradient(call: Call, device: Device) -> Runner | None:
    """The BLAS multiplies, but NumPy would take longer than that to convert 16-bit floats."""
    if not any(is_half(spec.dtype) for spec in call.inputs):
        return None
    blas = function_kernel("cpu", matmul_bp, usable=is_tuned, rounds=True)
    return also_in_half(blas.bind)(call, device)


builtin_kernel("matmul_bp", Kernel("cpu", ("cpu",), _bind_gradient))
# 16-bit weights stay so in their panels, which halves what a short product has to read.
_bind_any = also_in_half(_bind, untouched=1)
builtin_kernel(
    "matmul", Kernel("cpu", ("cpu",), _bind_any, bind_fused=_bind_fused, for_graphs=True)
)
