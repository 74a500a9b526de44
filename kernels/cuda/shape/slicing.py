"""A join of a few arrays in one launch, where CuPy would copy each in turn."""

from collections.abc import Sequence
from itertools import accumulate

from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.expr import Expr, Operand
from opsreg.formula.indexed import Program, Table

from ...common.indexed import bind_indexed
from ..indexed import compiled

MOST_PARTS = 8
"""Each element tests every part. CuPy has a kernel of its own for more."""


def _joined(
    program: Program, xs: Sequence[Table], axis: int, outputs: Sequence[TensorSpec]
) -> Table:
    starts = program.numbers(*accumulate((x.shape[axis] for x in xs[:-1]), initial=0))

    def element(*place: Expr) -> Operand:
        found: Operand = 0
        for x, start in zip(xs, starts, strict=True):
            own = list(place)
            own[axis] -= start
            found = x.get(own, found)
        return found

    return program.computed(sizes_of(outputs[0]), xs[0].dtype, element)


def _bind(call: Call, device: Device) -> Runner | None:
    is_plain = all(x.dtype == call.outputs[0].dtype for x in call.inputs)
    if not is_plain or len(call.inputs) > MOST_PARTS:
        return None
    return bind_indexed(compiled, _joined, call, device)


builtin_kernel("concat", Kernel("cuda", ("cuda",), _bind))
