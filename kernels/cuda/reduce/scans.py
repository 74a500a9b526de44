"""Running sums and products in one launch, or two where lines are few and long."""

from collections.abc import Sequence

import cupy

from opsreg.catalogue.host_inputs import scanned_axis
from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ...portable.axes import around
from ..nvrtc import c_type, function, program
from ..teams import MACROS, team_launcher

_STATES = {
    "cumsum": "Sum",
    "cumprod": "Product",
    "logcumsumexp": "LogSumExp",
    "_recurrence": "Recurrence",
}


def _source(call: Call, scanned: int) -> str:
    factors, x, y = (spec.dtype for spec in (call.inputs[0], call.inputs[scanned], *call.outputs))
    state = _STATES[call.op.name]
    macros = {
        "STATE": "FloatProduct" if state == "Product" and y in FLOATS else state,
        "WIDE": "double" if y in FLOATS else "unsigned long long",
        "EXCLUSIVE": int(call.attributes.get("exclusive", False)),
    }
    types = {"FACTOR": c_type(factors), "TERM": c_type(x), "RESULT": c_type(y)}
    return program(["teams.cuh", "scan.cuh"], [factors, x, y], MACROS | macros | types)


def _bind(call: Call, device: Device) -> Runner | None:
    given, (y,) = call.arguments, call.outputs
    if not y.size:
        return None
    scanned, shape = int("terms" in given), sizes_of(y)
    lines = around(shape, scanned_axis(y, given["axis"], given.get("axis_input")))
    kernel = function(_source(call, scanned), "opsreg_scan", device.index)
    launch = team_launcher(kernel, *lines, given.get("reverse", False), writes_lines=True)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        dense = [cupy.ascontiguousarray(x) for x in inputs[: scanned + 1]]
        result = cupy.ndarray(shape, y.dtype)
        launch(dense[0], dense[scanned], result)
        return (result,) if outs is None else fill(cupy, outs, [result])

    return run


for _op in _STATES:
    builtin_kernel(_op, Kernel("cuda", ("cuda",), _bind))
