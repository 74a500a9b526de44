"""Float32 convolution in one or two axes, as a product of the weights and the unfolded image."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.core.weights import prepared
from opsreg.formula.expr import Expr, input_at, rewrite

from ..common.elementwise import Elementwise
from ..common.layout import Strided
from ..common.lines import c_ordered, copied_into
from ..portable.nn.windows import fold
from .product import Epilogue, is_tuned, product_job
from .rows import Step
from .tiles import ITEM, Source, Tail
from .unfolding import Unfolding, can_unfold, places

FEW_FILTERS = 2


def _with_bias(epilogue: Epilogue | None, group: int, filters: int) -> Epilogue:
    """The epilogue that adds a bias first, and takes it as its first further operand."""
    tail, scalars, operands = epilogue or Epilogue(Tail(input_at(0), (), 0), (), [])

    def shifted(leaf: Expr) -> Expr | None:
        if leaf.kind != "input":
            return None
        return input_at(leaf.value + 1) if leaf.value else leaf + input_at(1)

    (expression,) = rewrite([tail.expression], shifted)
    return Epilogue(
        Tail(expression, (Step.BROADCAST, *tail.steps), tail.scalar_count),
        scalars,
        [Strided.dense((group, filters, 1), ITEM), *operands],
    )


def _bind_fused(call: Call, formula: Call | None, device: Device) -> Runner | None:
    if not is_tuned(call):
        return None
    (batch, channels, *image), (outputs, taken, *kernel) = map(sizes_of, call.inputs[:2])
    windows, group = Sliding.of(call.attributes).over(image, kernel), call.attributes["group"]
    filters, columns = outputs // group, places(windows)
    groups = [(batch,), (group, filters), (columns,)]
    epilogue = Epilogue.of(Elementwise.of(formula), groups) if formula else None
    if not can_unfold(windows) or (formula and not epilogue):
        return None
    unfold = Unfolding(batch * channels, windows, fill=0)
    plane = unfold.plane_bytes
    table = np.add.outer(np.arange(taken) * plane, unfold.tap_offsets)
    job = product_job(
        Strided.dense((group, filters, table.size), ITEM),
        Strided(
            (batch, group, table.size, columns), (channels * plane, taken * plane, 0, ITEM), ITEM
        ),
        Strided.dense((batch, group, filters, columns), ITEM),
        Source.ROWS,
        _with_bias(epilogue, group, filters) if call.inputs[2] else epilogue,
        few_rows=filters <= FEW_FILTERS,
    )
    shape = sizes_of(call.outputs[0])

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        weights, *operands = [np.ascontiguousarray(x) for x in inputs[1:] if x is not None]
        out = outs[0] if outs else None
        y = c_ordered(np, out, shape, FLOAT32)
        job.run((weights, unfold(inputs[0]), table, y, *operands))
        return (copied_into(y, out),)

    return run


def _bind(call: Call, device: Device) -> Runner | None:
    return _bind_fused(call, None, device)


def _channels_last(weights: Array) -> Array:
    return weights.reshape(len(weights), -1).T.copy()


def _bind_transposed(call: Call, device: Device) -> Runner | None:
    """A product gives every tap of every window, and those are then added into the image."""
    if not is_tuned(call):
        return None
    (batch, channels, *counts), (_, made, *kernel) = map(sizes_of, call.inputs[:2])
    windows, group = Sliding.of(call.attributes).onto(counts, kernel), call.attributes["group"]
    rows, depth, columns = made * math.prod(kernel), channels // group, math.prod(counts)
    table = np.arange(depth) * (columns * ITEM)
    job = product_job(
        Strided((group, rows, depth), (depth * ITEM, channels * ITEM, ITEM), ITEM),
        Strided.dense((batch, group, depth, columns), ITEM),
        Strided.dense((batch, group, rows, columns), ITEM),
        Source.ROWS,
    )

    def compute(x: Array, weights: Array, bias: Array | None) -> Array:
        filters = prepared(weights, _channels_last)
        terms = np.empty((batch, group * made, *kernel, *counts), FLOAT32)
        a = _channels_last(weights) if filters is None else filters
        job.run((a, np.ascontiguousarray(x), table, terms))
        y = fold(np, terms, windows)
        if bias is not None:
            y = y + bias.reshape((-1,) + (1,) * len(kernel))
        return np.ascontiguousarray(y, FLOAT32)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        return (copied_into(QUIET.copy().run(compute, *inputs), outs[0] if outs else None),)

    return run


builtin_kernel("conv", Kernel("cpu", ("cpu",), _bind, bind_fused=_bind_fused))
builtin_kernel("conv_transpose", Kernel("cpu", ("cpu",), _bind_transposed))
