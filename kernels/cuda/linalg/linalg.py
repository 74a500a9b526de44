"""The usual `matmul`, straight from its arrays to cuBLAS. A model has hundreds in each run."""

from collections.abc import Sequence

import cupy

from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel

from ...portable.linalg.products import factor_dtype


def _bind(call: Call, device: Device) -> Runner | None:
    (z,), given = call.outputs, call.attributes
    with cupy.cuda.Device(device.index):
        dtype, alpha = factor_dtype(cupy, z.dtype), given["alpha"]
    is_usual = all(x.rank > 1 and x.size and x.dtype == dtype for x in call.inputs)
    if not is_usual or not alpha or given["beta"] or given["transpose_z"]:
        return None
    try:
        from ..blas import gemm
    except ImportError:  # the portable kernel says which library is missing
        return None
    shape, transposes_x, transposes_y = z.shape, given["transpose_x"], given["transpose_y"]

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, y = inputs
        out = outs[0] if outs else cupy.ndarray(shape, dtype)
        gemm(x.mT if transposes_x else x, y.mT if transposes_y else y, out, alpha)
        return (out,)

    return run


builtin_kernel("matmul", Kernel("cuda", ("cuda",), _bind))
