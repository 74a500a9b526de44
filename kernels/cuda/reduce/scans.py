"""Running sums and products in one launch, or two where lines are few and long."""

from collections.abc import Sequence

import cupy
import numpy as np

from opsreg.catalogue.host_inputs import scanned_axis
from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ...portable.positions import around
from ..lines import TILES_A_SHARE, WARP, power_of_two
from ..nvrtc import c_type, function, program, struct

THREADS = 256
ITEMS = 7
"""For each thread in a tile. An odd number spreads them over the banks of shared memory."""
ENOUGH_BLOCKS = 1024
STATE_BYTES = 16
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
        "THREADS": THREADS,
        "ITEMS": ITEMS,
    }
    types = {"FACTOR": c_type(factors), "TERM": c_type(x), "RESULT": c_type(y)}
    return program(["scan.cuh"], [factors, x, y], macros | types)


def _bind(call: Call, device: Device) -> Runner | None:
    given, (y,) = call.arguments, call.outputs
    if not y.size:
        return None
    scanned, shape = int("terms" in given), sizes_of(y)
    outer, length, inner = around(shape, scanned_axis(y, given["axis"], given.get("axis_input")))
    width = power_of_two(inner, WARP)
    team = power_of_two(-(-length // ITEMS), THREADS // width)
    blocks, tiles = -(-outer * inner * team // THREADS), -(-length // (team * ITEMS))
    share = max(TILES_A_SHARE, -(-tiles // max(1, ENOUGH_BLOCKS // blocks))) * team * ITEMS
    shares = -(-length // share)
    flags = given.get("reverse", False), given.get("exclusive", False)
    scan = struct([outer * inner, length, inner, width, team, share, *flags])
    kernel = function(_source(call, scanned), "opsreg_scan", device.index)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        dense = [cupy.ascontiguousarray(x) for x in inputs[: scanned + 1]]
        result = totals = cupy.ndarray(shape, y.dtype)
        if shares > 1:
            totals = cupy.ndarray(shares * outer * inner * STATE_BYTES, np.uint8)
        for only_totals in (np.True_, np.False_)[shares == 1 :]:
            arguments = dense[0], dense[scanned], result, totals, scan, only_totals
            kernel((blocks, shares), (THREADS,), arguments)
        return (result,) if outs is None else fill(cupy, outs, [result])

    return run


for _op in _STATES:
    builtin_kernel(_op, Kernel("cuda", ("cuda",), _bind))
