"""Max and average pooling and their gradients, in float32, as depthwise convolutions."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.formula.expr import attribute_at, input_at

from ...common.layout import Strided
from ...common.results import c_ordered, copied_into
from ...portable.nn.windows import overlap
from ..arrays.half_precision import also_in_half
from ..conv.channels_last import is_channels_last
from ..conv.depthwise import depthwise
from ..conv.direct import MOST_OVERLAP, Layer, direct_conv
from ..conv.max_pool_gradient import max_pool_gradient
from ..fusion.epilogue import Epilogue, PostOp
from ..fusion.rows import Step
from ..jit.vectors import ITEM
from ..product.float_gemm import NO_TABLE, is_tuned

MANY_TAPS = 64
FEW_COLUMNS = 8
KEPT_DIVISORS = 4096
"""A plan keeps no larger array of divisors, since there may be a plan for each size of image."""

Fill = Callable[..., None]
"""Takes the inputs, and then the result in C order."""


def _divisors(layer: Layer, call: Call) -> Callable[[], Array]:
    def compute() -> Array:
        counts = np.ones((), FLOAT32)
        for axis in layer.windows:
            starts, end = np.arange(axis.count) * axis.stride, axis.before + axis.size
            edges = (
                (0, end + axis.after)
                if call.attributes["count_include_pad"]
                else (axis.before, end)
            )
            first, stop = (
                np.clip(-((starts - at) // axis.dilation), 0, axis.kernel) for at in edges
            )
            counts = counts[..., None] * (stop - first).astype(FLOAT32)
        return counts

    is_small = math.prod(axis.count for axis in layer.windows) <= KEPT_DIVISORS
    return cache(compute) if is_small else compute


def _by_whole_window(layer: Layer, call: Call) -> Epilogue | None:
    """The division by a window's size, if every tap of every window counts."""
    for axis in layer.windows:
        before, after = (
            (axis.before, axis.after) if call.attributes["count_include_pad"] else (0, 0)
        )
        if axis.before > before or axis.reach > axis.before + axis.size + after:
            return None
    return Epilogue(PostOp(input_at(0) / attribute_at(0), (), 1), (float(layer.taps),), [])


def _max_pool(layer: Layer, call: Call) -> Fill | None:
    pool = direct_conv(layer, shares_weights=True, is_maximum=True)
    return None if pool is None else lambda x, y: pool(x, NO_TABLE, y, ())


def _max_pool_bp(layer: Layer, call: Call) -> Fill | None:
    return max_pool_gradient(layer.batch * layer.groups, layer.windows)


def _average_pool(layer: Layer, call: Call) -> Fill | None:
    uniform, counted = _by_whole_window(layer, call), _divisors(layer, call)
    plane = Strided.dense((1, 1, math.prod(axis.count for axis in layer.windows)), ITEM)
    epilogue = uniform or Epilogue(
        PostOp(input_at(0) / input_at(1), (Step.ADJACENT,), 0), (), [plane]
    )
    pool = direct_conv(layer, epilogue, shares_weights=True)
    if pool is None:
        return None
    ones = np.ones(layer.taps, FLOAT32)
    return lambda x, y: pool(x, ones, y, () if uniform else (counted(),))


def _average_pool_bp(layer: Layer, call: Call) -> Fill | None:
    uniform, counted = _by_whole_window(layer, call), _divisors(layer, call)
    spread = direct_conv(layer, uniform, transposed=True, shares_weights=True)
    if spread is None:
        return None
    ones = np.ones(layer.taps, FLOAT32)

    def fill(x: Array, g: Array, dx: Array) -> None:
        spread(g if uniform else QUIET.copy().run(np.divide, g, counted()), ones, dx, ())

    return fill


def _suits(layer: Layer, op: str) -> bool:
    """Windows that overlap a great deal, or are large and few, are better pooled axis by axis."""
    last = layer.windows[-1]
    is_sparse = layer.taps > MANY_TAPS and (last.stride > 2 or last.count < FEW_COLUMNS)
    return overlap(layer.windows) <= MOST_OVERLAP and (op == "max_pool_bp" or not is_sparse)


def _channels_last(layer: Layer, call: Call) -> Callable[[Array], Array] | None:
    shape, op = sizes_of(call.outputs[0]), call.op.name
    if op.endswith("_bp"):
        return None
    is_maximum = op == "max_pool"
    epilogue = Epilogue.none() if is_maximum else _by_whole_window(layer, call)
    if epilogue is None:
        return None
    slide = depthwise(shape, layer.windows, FLOAT32, epilogue, is_maximum)
    if slide is None:
        return None
    ones = NO_TABLE if is_maximum else np.ones((layer.taps, layer.groups), FLOAT32)
    return lambda x: slide(x, ones, NO_TABLE, ())


def _bind(call: Call, device: Device) -> Runner | None:
    batch, channels, *image = sizes_of(call.inputs[0])
    windows = Sliding.of(call.attributes).over(image, call.attributes["kernel_shape"])
    layer, op = Layer(batch, channels, 1, 1, windows), call.op.name
    fill = _FILLS[op](layer, call) if is_tuned(call) and _suits(layer, op) else None
    if fill is None:
        return None
    shape, across_channels = sizes_of(call.outputs[0]), cache(lambda: _channels_last(layer, call))

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        if outs is None and is_channels_last(inputs[0]) and (pooled := across_channels()):
            return (pooled(inputs[0]),)
        out = outs[0] if outs else None
        result = c_ordered(out, shape, FLOAT32)
        fill(*inputs, result)
        return (copied_into(result, out),)

    return run


_FILLS = {
    "max_pool": _max_pool,
    "max_pool_bp": _max_pool_bp,
    "average_pool": _average_pool,
    "average_pool_bp": _average_pool_bp,
}
for _op in _FILLS:
    builtin_kernel(_op, Kernel("cpu", ("cpu",), also_in_half(_bind)))
