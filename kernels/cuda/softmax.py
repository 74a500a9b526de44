"""Softmax, its logarithm and their gradients, each in one launch."""

from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ..common.lines import Lines
from .lines import LineKernel

OPS = ("softmax", "log_softmax", "softmax_bp", "log_softmax_bp")


def _bind(call: Call, device: Device) -> Runner | None:
    lines = Lines.along(sizes_of(call.outputs[0]), [call.attributes["axis"]])
    if lines is None:
        return None
    dtypes = [spec.dtype for spec in (*call.inputs, *call.outputs)]
    chosen = {f"IS_{op.upper()}": int(op == call.op.name) for op in OPS}
    return LineKernel(call.op.name, "softmax.cuh", lines, dtypes, dtypes[-1], device, chosen).run


for _op in OPS:
    builtin_kernel(_op, Kernel("cuda", ("cuda",), _bind))
