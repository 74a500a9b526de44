"""Max and average pooling and their gradients, in float32, as depthwise convolutions."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, WindowAxis
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Runner
from opsreg.core.spec import sizes_of
from opsreg.formula.expr import attribute_at, input_at

from ...common.results import c_ordered, copied_into
from ...portable.nn.windows import overlap
from ..arrays.half_precision import also_in_half
from ..conv.channels_last import is_channels_last
from ..conv.depthwise import depthwise
from ..conv.direct import MOST_OVERLAP, Layer, direct_conv
from ..conv.max_pool_gradient import max_pool_gradient
from ..fusion.epilogue import NO_EPILOGUE, Epilogue
from ..product.float_gemm import NO_TABLE, is_tuned

MANY_TAPS = 64
FEW_COLUMNS = 8
KEPT_DIVISORS = 4096
"""A plan keeps no larger array of divisors, since there may be a plan for each size of image."""

Fill = Callable[..., None]
"""Takes the inputs, and then the result in C order."""


def _counted(axis: WindowAxis, call: Call) -> tuple[int, int]:
    """Where the part of the padded axis that counts in an average starts and ends."""
    end = axis.before + axis.size
    return (0, end + axis.after) if call.attributes["count_include_pad"] else (axis.before, end)


def _divisors(layer: Layer, call: Call) -> Callable[[], Array]:
    def compute() -> Array:
        counts = np.ones((), FLOAT32)
        for axis in layer.windows:
            starts, edges = np.arange(axis.count) * axis.stride, np.vstack(_counted(axis, call))
            first, stop = np.clip(-((starts - edges) // axis.dilation), 0, axis.kernel)
            counts = counts[..., None] * (stop - first).astype(FLOAT32)
        return counts

    is_small = math.prod(layer.shape[2:]) <= KEPT_DIVISORS
    return cache(compute) if is_small else compute


def _by_whole_window(layer: Layer, call: Call) -> Epilogue | None:
    """The division by a window's size, if every tap of every window counts."""
    for axis in layer.windows:
        start, end = _counted(axis, call)
        if start > 0 or axis.reach > end:
            return None
    return Epilogue.over(input_at(0) / attribute_at(0), scalars=(float(layer.taps),))


def _max_pool(layer: Layer, call: Call) -> Fill | None:
    pool = direct_conv(layer, shares_weights=True, is_maximum=True)
    return None if pool is None else lambda x, y: pool(x, NO_TABLE, y, ())


def _max_pool_bp(layer: Layer, call: Call) -> Fill | None:
    return max_pool_gradient(layer.batch * layer.groups, layer.windows)


def _average_pool(layer: Layer, call: Call) -> Fill | None:
    uniform, counted = _by_whole_window(layer, call), _divisors(layer, call)
    plane, ones = (1, 1, math.prod(layer.shape[2:])), np.ones(layer.taps, FLOAT32)
    epilogue = uniform or Epilogue.over(input_at(0) / input_at(1), [plane])
    pool = direct_conv(layer, epilogue, shares_weights=True)
    return None if pool is None else lambda x, y: pool(x, ones, y, () if uniform else (counted(),))


def _average_pool_bp(layer: Layer, call: Call) -> Fill | None:
    uniform, counted = _by_whole_window(layer, call), _divisors(layer, call)
    spread = direct_conv(layer, uniform or NO_EPILOGUE, transposed=True, shares_weights=True)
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
    if call.op.name.endswith("_bp"):
        return None
    is_maximum = call.op.name == "max_pool"
    epilogue = NO_EPILOGUE if is_maximum else _by_whole_window(layer, call)
    slide = depthwise(layer, FLOAT32, epilogue, is_maximum) if epilogue else None
    if slide is None:
        return None
    ones = NO_TABLE if is_maximum else np.ones((layer.taps, layer.groups), FLOAT32)
    return lambda x: slide(x, ones, NO_TABLE, ())


_FILLS = {
    "max_pool": _max_pool,
    "max_pool_bp": _max_pool_bp,
    "average_pool": _average_pool,
    "average_pool_bp": _average_pool_bp,
}


@also_in_half(*_FILLS)
def _prepare(call: Call) -> Runner | None:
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
