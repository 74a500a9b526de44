"""Runs a call into arrays that the caller gave as `out`."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import CPU
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import common_device, device_of, in_native_order, view_of
from opsreg.dispatch.dlpack import announce_write
from opsreg.dispatch.memory import overlap, overlaps_itself, same_view
from opsreg.dispatch.plan import CallPlan


def run_into(plan: CallPlan, inputs: Sequence[Array], out: Any) -> Any:
    if _is_plain(plan, out):
        plan.run(_safe_from([out], plan, inputs), [out])
        return out
    given = tuple(out) if isinstance(out, tuple | list) else (out,)
    try:
        outs = _checked(plan, inputs, given)
    except Mismatch as mismatch:
        raise mismatch.within(plan.call.op.name, "out") from None
    native = [in_native_order(each) for each in outs]
    try:
        plan.run(_safe_from(outs, plan, inputs), native)
    finally:  # a kernel that fails may have written some of it
        for each in given:
            announce_write(each)
    for each, written in zip(outs, native, strict=True):
        if written is not each:
            each[...] = written
    return given[0] if plan.returns_one else given


def _is_plain(plan: CallPlan, out: Any) -> bool:
    """A quick test for the usual case: one dense NumPy array that passes every check."""
    if type(out) is not np.ndarray or not plan.returns_one or plan.device is not CPU:
        return False
    spec = plan.call.outputs[0]
    return bool(out.flags.carray and out.shape == spec.shape and out.dtype == spec.dtype)


def _checked(plan: CallPlan, inputs: Sequence[Array], given: Sequence[Any]) -> list[Array]:
    specs = plan.call.outputs
    if len(given) != len(specs):
        raise Mismatch("out", f"{len(specs)} arrays, one for each output", len(given))
    outs = list(map(_writable, given, specs))
    if any(overlap(a, b) for a, b in combinations(outs, 2)):
        raise Mismatch("out", "arrays that do not overlap each other", "arrays that do")
    for out in outs:
        if device_of(out) != plan.device:
            slots = zip(plan.slots, inputs, strict=True)
            named = [(part.name, x) for part, x in slots if x is not None and not part.host]
            common_device(plan.call.op.name, [*named, ("out", out)])
            raise Mismatch("out", f"an array on {plan.device}", f"one on {device_of(out)}")
    return outs


def _writable(value: Any, spec: TensorSpec) -> Array:
    out = view_of("out", value)
    if out is None:
        raise Mismatch("out", "an array", type(value).__name__)
    if out.shape != spec.shape and shapes_differ(out.shape, spec.shape):
        raise Mismatch("out", f"shape {spec.shape}", f"shape {out.shape}")
    if as_dtype(out.dtype) != spec.dtype:
        raise Mismatch("out", f"dtype {spec.dtype}", out.dtype)
    if overlaps_itself(out):
        actual = f"a broadcast or overlapping view with strides {out.strides}"
        raise Mismatch("out", "a place for each element", actual)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise Mismatch("out", "a writeable array", "a read-only one")
    return out


def _safe_from(outs: Sequence[Array], plan: CallPlan, inputs: Sequence[Array]) -> list[Array]:
    """The inputs, copied where writing an output could change one before it has been read."""
    safe = list(inputs)
    declared = plan.call.op.outputs
    for position, out in enumerate(outs):
        overwrites = declared[position].overwrites if position < len(declared) else ()
        for index, array in enumerate(safe):
            if array is None or (array is not out and not overlap(array, out)):
                continue
            if not (plan.slots[index].name in overwrites and same_view(array, out)):
                safe[index] = array.copy()
    return safe
