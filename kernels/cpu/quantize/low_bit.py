"""The float32 product with packed weights, which are decoded a block at a time, in cache."""

import math
from collections.abc import Sequence

from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import Call, Runner
from opsreg.core.spec import sizes_of

from ...common.layout import Strided
from ...common.results import c_ordered, copied_into
from ..arrays.half_precision import also_in_half
from ..arrays.strided_copy import dense
from ..fusion.epilogue import Epilogue
from ..jit.compiler import host_is_supported
from ..jit.vectors import ITEM
from ..product.float_gemm import NO_TABLE, product_job
from ..product.work_units import Form, Source


@also_in_half("matmul_low_bit", fuses=True)
def _prepare(call: Call, formula: Call | None = None) -> Runner | None:
    x, codes, scales, zero_points = call.inputs
    columns, groups, size = sizes_of(codes)
    is_single = x.dtype == scales.dtype == FLOAT32
    is_single &= not zero_points or zero_points.dtype.itemsize < 8
    if not (is_single and x.size and columns and size % 4 == 0 and host_is_supported()):
        return None
    shape, (*batch, depth), bits = sizes_of(call.outputs[0]), sizes_of(x), call.attributes["bits"]
    rows = math.prod(batch)
    if (epilogue := Epilogue.of(formula, (rows, columns))) is None:
        return None
    job = product_job(
        Strided.dense((rows, depth), ITEM),
        Strided((depth, columns), (0, groups * size), 1),
        Strided.dense((rows, columns), ITEM),
        Form(Source.CODES, FLOAT32, bits, zero_points.dtype if zero_points else None),
        epilogue,
        b_words=(size * 8 // bits, groups),
    )

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, codes, scales, zeros, *operands = (
            NO_TABLE if each is None else dense(each) for each in inputs
        )
        out = outs[0] if outs else None
        y = c_ordered(out, shape, FLOAT32)
        job.run((x, codes, NO_TABLE, y, *operands, scales, zeros))
        return (copied_into(y, out),)

    return run
