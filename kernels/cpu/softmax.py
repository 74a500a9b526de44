"""Softmax, its logarithm and their gradients."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.formula import functions

from ..common.lines import Lines, c_ordered, copied_into
from .arithmetic import applied
from .code import Value
from .jit import host_is_supported
from .lines import Body, Frame, Line, Place, line_job


def _exp(shifted: Value) -> Value:
    """exp of a value that is not above 0, which takes fewer steps when that is plain to see."""
    return applied(lambda x: functions.exp(-abs(x)), shifted)


def softmax(line: Line, frame: Frame) -> None:
    x, y = frame.arrays
    top = line.maximum(x)
    y_can_hold_terms = y.dtype == line.dtype

    def term(at: Place) -> list[Value]:
        line.prefetch_next(at, x)
        line.prefetch_next(at, y)
        e = _exp(at[x] - top)
        if y_can_hold_terms:
            at[y] = e
        return [e]

    scale = line.narrowed(1 / line.sums(1, term)[0])
    for at in line:
        at[y] = (at[y] if y_can_hold_terms else _exp(at[x] - top)) * scale


def log_softmax(line: Line, frame: Frame) -> None:
    x, y = frame.arrays
    top = line.maximum(x)

    def terms(at: Place) -> list[Value]:
        """The largest terms are exactly 1. Apart from them, a tiny remainder keeps its digits."""
        shifted = at[x] - top
        is_largest, e = shifted.equals(0), _exp(shifted)
        return [is_largest.select(0, e), is_largest.select(e, 0)]

    others, largest = line.sums(2, terms)
    log_total = applied(functions.log1p, line.narrowed(others + (largest - 1)))
    for at in line:
        at[y] = at[x] - top - log_total


def softmax_bp(line: Line, frame: Frame) -> None:
    x, g, dx = frame.arrays
    top = line.maximum(x)

    def terms(at: Place) -> list[Value]:
        e = _exp(at[x] - top)
        return [e, e * at[g]]

    total, weighted = line.sums(2, terms)
    scale, mean = line.narrowed(1 / total), line.narrowed(weighted / total)
    for at in line:
        at[dx] = _exp(at[x] - top) * scale * (at[g] - mean)


def log_softmax_bp(line: Line, frame: Frame) -> None:
    x, g, dx = frame.arrays
    top = line.maximum(x)
    total, g_total = line.sums(2, lambda at: [_exp(at[x] - top), at[g]])
    scale = line.narrowed(g_total / total)
    for at in line:
        at[dx] = at[g] - _exp(at[x] - top) * scale


def _bind(body: Body, call: Call, device: Device) -> Runner | None:
    shape, dtype = sizes_of(call.outputs[0]), call.outputs[0].dtype
    lines = Lines.along(shape, [call.attributes["axis"]])
    if lines is None or not host_is_supported():
        return None
    dtypes = [spec.dtype for spec in (*call.inputs, *call.outputs)]
    job, _ = line_job(body, lines, dtypes, compute_dtype(*dtypes))

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        out = outs[0] if outs else None
        result = c_ordered(np, out, shape, dtype)
        job.run([*map(np.ascontiguousarray, inputs), result])
        return (copied_into(result, out),)

    return run


for _body in (softmax, log_softmax, softmax_bp, log_softmax_bp):
    builtin_kernel(_body.__name__, Kernel("cpu", ("cpu",), partial(_bind, _body)))
