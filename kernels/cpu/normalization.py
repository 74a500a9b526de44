"""Layer normalisation and its gradient."""

from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core.dtypes import FLOAT64, Array, compute_dtype
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ..common.lines import LineParameter, Lines, c_ordered, copied_into, layer_norm_parameters
from ..portable.support import sum_to_shape
from .blocks import Memory
from .code import F64, Value
from .jit import host_is_supported
from .lines import Frame, Line, Place, line_job
from .pool import MOST_CHUNKS


def _standardizer(line: Line, x: Memory, epsilon: Value) -> tuple[Callable[[Place], Value], Value]:
    """The function that gives (x - mean) * scale at a place, and that scale."""
    count = line.length.cast("sitofp", F64)
    # Moments about a point near the mean do not cancel. For narrower data, float64 has digits to
    # spare and any element is near enough.
    centre = line.first(x).to(F64)
    if line.dtype == FLOAT64:
        centre = line.sums(1, lambda at: [at[x]])[0] / count

    def moments(at: Place) -> list[Value]:
        distance = at[x].to(F64) - centre
        return [distance, distance * distance]

    offset, square = (total / count for total in line.sums(2, moments))
    spread = line.code.math("sqrt", (square - offset * offset).at_least(0) + epsilon)
    scale = line.narrowed(spread.equals(0).select(0, 1 / spread))
    # The mean in two parts, since one rounding of it would shift every small deviation.
    mean = line.narrowed(centre + offset)
    shift = line.narrowed(mean.to(F64) - centre - offset) * scale
    return lambda at: line.code.math("fma", at[x] - mean, scale, shift), scale


def layer_norm(line: Line, frame: Frame) -> None:
    x, gain, *bias, y = frame.arrays
    z, _ = _standardizer(line, x, *frame.scalars)
    for at in line:
        line.prefetch_next(at, x)
        line.prefetch_next(at, y)
        if bias:
            at[y] = line.code.math("fma", z(at), at.shared(gain), at.shared(bias[0]))
        else:
            at[y] = z(at) * at.shared(gain)


def layer_norm_bp(line: Line, frame: Frame) -> None:
    x, gain, g, dx, sums = frame.arrays
    dgain = sums.moved(frame.chunk * 2 * line.length)
    dbias = dgain.moved(line.length)
    z, scale = _standardizer(line, x, *frame.scalars)

    def terms(at: Place) -> list[Value]:
        weighted = at[g] * z(at)
        at.add_to_shared(dgain, weighted)
        at.add_to_shared(dbias, at[g])
        return [at[g] * at.shared(gain), weighted * at.shared(gain)]

    count = line.length.cast("sitofp", F64)
    mean, slope = (line.narrowed(total / count) for total in line.sums(2, terms))
    for at in line:
        at[dx] = scale * (at[g] * at.shared(gain) - mean - z(at) * slope)


def _geometry(call: Call) -> tuple[Lines, list[LineParameter]] | None:
    lines = Lines.along(sizes_of(call.inputs[0]), call.attributes["axes"])
    parameters = layer_norm_parameters(call)
    return (lines, parameters) if lines and parameters and host_is_supported() else None


def _bind_forward(call: Call, device: Device) -> Runner | None:
    if (geometry := _geometry(call)) is None:
        return None
    lines, parameters = geometry
    shape, dtype = sizes_of(call.outputs[0]), call.outputs[0].dtype
    dtypes = [spec.dtype for spec in (*call.inputs, *call.outputs) if spec]
    job, _ = line_job(layer_norm, lines, dtypes, compute_dtype(dtype), [call.attributes["epsilon"]])

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        out = outs[0] if outs else None
        y = c_ordered(np, out, shape, dtype)
        shared = [each.spread(np, inputs[i]) for i, each in enumerate(parameters, 1)]
        job.run((np.ascontiguousarray(inputs[0]), *shared, y))
        return (copied_into(y, out),)

    return run


def _bind_backward(call: Call, device: Device) -> Runner | None:
    if (geometry := _geometry(call)) is None:
        return None
    lines, parameters = geometry
    x, gain, _, g = call.inputs
    job, chunks = line_job(
        layer_norm_bp,
        lines,
        [x.dtype, gain.dtype, g.dtype, x.dtype, FLOAT64],
        compute_dtype(*(spec.dtype for spec in call.inputs if spec)),
        [call.attributes["epsilon"]],
        most_chunks=min(MOST_CHUNKS, lines.outer * lines.inner // 64),
    )

    def parameter_gradients(sums: Array) -> list[Array]:
        return [
            sum_to_shape(total.reshape(each.line), each.aligned)
            .reshape(spec.shape)
            .astype(spec.dtype)
            for total, each, spec in zip(
                sums.sum(axis=0), parameters, call.outputs[1:], strict=False
            )
        ]

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        dx = c_ordered(np, outs[0] if outs else None, x.shape, x.dtype)
        sums = np.zeros((chunks, 2, lines.length))
        data, upstream = np.ascontiguousarray(inputs[0]), np.ascontiguousarray(inputs[3])
        job.run((data, parameters[0].spread(np, inputs[1]), upstream, dx, sums))
        results = (dx, *QUIET.copy().run(parameter_gradients, sums))
        return tuple(map(copied_into, results, outs)) if outs else results

    return run


builtin_kernel("layer_norm", Kernel("cpu", ("cpu",), _bind_forward))
builtin_kernel("layer_norm_bp", Kernel("cpu", ("cpu",), _bind_backward))
