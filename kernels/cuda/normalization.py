"""Layer normalisation in one launch."""

from collections.abc import Sequence

import cupy
import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ..common.lines import Lines, layer_norm_parameters
from .lines import LineKernel


def _bind(call: Call, device: Device) -> Runner | None:
    x, gain, bias = call.inputs
    lines = Lines.along(sizes_of(x), call.attributes["axes"])
    parameters = layer_norm_parameters(call)
    if lines is None or parameters is None:
        return None
    (y,) = call.outputs
    dtypes = [spec.dtype for spec in (x, y, gain, bias or gain)]
    macros = {"HAS_BIAS": int(bias is not None)}
    kernel = LineKernel("layer_norm", "layer_norm.cuh", lines, dtypes, y.dtype, device, macros)
    scalars = (np.float64(call.attributes["epsilon"]), np.float64(1 / lines.length))

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        vectors = [each.as_vector(cupy, inputs[i]) for i, each in enumerate(parameters, 1)]
        return kernel.run(inputs[:1], outs, (vectors[0], vectors[-1]), scalars)

    return run


builtin_kernel("layer_norm", Kernel("cuda", ("cuda",), _bind))
