"""The positions of extremes, in one pass."""

from collections.abc import Sequence

import cupy

from opsreg.core.dtypes import INT64, Array
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.formula.reducing import neutral

from ...portable.axes import around
from ..nvrtc import c_type, function, program
from ..printer import held_type, literal
from ..teams import MACROS, team_launcher


def _bind(call: Call, device: Device) -> Runner | None:
    (x,), (y,), axis = call.inputs, call.outputs, call.attributes["axis"]
    if not x.size:
        return None
    outer, length, inner = (1, x.size, 1) if axis is None else around(sizes_of(x), axis)
    extreme = call.op.name.removeprefix("arg")
    worst = extreme == "min" if x.dtype == bool else neutral(extreme, x.dtype)
    macros = {
        "ITEM": c_type(x.dtype),
        "HELD": held_type(x.dtype),
        "BEATS": ">" if extreme == "max" else "<",
        "WORST": literal(worst, x.dtype),
    }
    source = program(["teams.cuh", "search.cuh"], [x.dtype], MACROS | macros)
    kernel = function(source, "opsreg_search", device.index)
    is_reversed = call.attributes["last"]
    launch = team_launcher(kernel, outer, length, inner, is_reversed, writes_lines=False)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        result = cupy.ndarray(y.shape, INT64)
        launch(cupy.ascontiguousarray(inputs[0]), result)
        return (result,) if outs is None else fill(cupy, outs, [result])

    return run


for _op in ("argmax", "argmin"):
    builtin_kernel(_op, Kernel("cuda", ("cuda",), _bind))
