"""Runs a call without a plan, for sizes and float attributes that may never come again.

The whole call, from its checks to its launches, runs once on symbols for a class of shapes. What is
left of it evaluates sizes, allocates the outputs, and fills in and runs the jobs.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opsreg.core import buffers, limits
from opsreg.core.any_size import current, effect, for_any_size
from opsreg.core.caches import remember
from opsreg.core.dtypes import Array, DType
from opsreg.core.kernel import CPU
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, Registry
from opsreg.dispatch.plan import SMALL_CALL, kernels_state, make_plan
from opsreg.dispatch.validation import resolve

CALLS_BEFORE_A_PLAN = 3
"""A plan costs what so many calls without one do."""
LARGEST_CALL = 2**19
"""In elements of an input. Beside more a plan costs little, and a failed guard much."""
COUNTED_SIGNATURES = 4096

_counts: dict[int, int] = {}
"""By a signature's hash, which keeps no op alive."""


def run_unplanned(
    op: OpDef,
    arrays: Sequence[Array | None],
    specs: Sequence[Any],
    attributes: Mapping[str, Any],
    registry: Registry,
    signature: Hashable,
) -> tuple[Array, ...] | None:
    """The results of a call on the CPU that has no host input. None if it is to have a plan."""
    is_compiled = op.formula or op.runs_as_definition
    # The op keeps the recordings, which must not keep another registry alive.
    if not is_compiled or registry not in (GLOBAL, op.home) or buffers.recorder():
        return None
    present = [x for x in arrays if x is not None]
    if not SMALL_CALL < max([0, *[x.size for x in present]]) <= LARGEST_CALL or current.recording:
        return None
    if (count := _counts.get(key := hash(signature), 0)) >= CALLS_BEFORE_A_PLAN:
        return None
    remember(_counts, key, count + 1, COUNTED_SIGNATURES)
    state = kernels_state(op, registry)
    return _run(op, specs, attributes, registry, state, limits.current.limit, arrays=present)


@for_any_size
def _run(
    op: OpDef, specs: Any, attributes: Any, registry: Registry, *_: Any, arrays: Sequence[Array]
) -> tuple[Array, ...] | None:
    if not current.recording:
        return None
    plan, given = make_plan(resolve(op, specs, attributes), CPU, registry), iter(arrays)
    inputs = [spec and next(given) for spec in specs]
    return buffers.using(_Effects(), plan.run, inputs, None)


class _Effects(buffers.Buffers):
    """Makes each allocation and each launch a step of the recording, with or without a symbol."""

    def __init__(self) -> None:
        super().__init__()
        self._outer = buffers.current.buffers

    @property
    def is_recorder(self) -> bool:  # type: ignore[override]
        return current.recording is not None

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        return buffers.using(self._outer, effect, buffers.empty, shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Any:
        return buffers.using(self._outer, effect, buffers.empty_like, x, dtype)

    def note(self, job: Any, arrays: Sequence[Array]) -> bool:
        effect(job.run, arrays)
        return True
