"""Float32 convolution with a graph's weights, which are rearranged once, and channels last."""

import math
from collections.abc import Callable, Sequence

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.weights import prepared

from ...common.layout import Strided
from ..fusion.epilogue import Epilogue
from ..jit.vectors import ITEM
from ..product.float_gemm import NO_TABLE, in_panels, padded_to_blocks, product_job
from ..product.float_loops import BLOCK_DEPTH
from ..product.im2col import Unfolding, can_unfold, padder
from ..product.work_units import Form, Source
from .channels_last import FEWEST_CHANNELS, as_matrix, by_pixel, to_first, to_last
from .depthwise import depthwise
from .direct import Layer

SHORTEST_RUN = 8
"""With shorter runs of a window in memory, the loops around them would take most of the time."""

Convolved = Callable[[Array, Array, Sequence[Array]], Array]
"""Takes x, weights that never change, and the epilogue's operands."""


def packed_convolution(layer: Layer, epilogue: Epilogue) -> Convolved | None:
    """None for the layers that are better left with their channels first."""
    batch, groups, channels, filters, windows = layer
    is_wide = filters > FEWEST_CHANNELS or (groups == 1 and channels >= FEWEST_CHANNELS)
    if is_wide and can_unfold(batch, windows, groups * channels):
        return _as_product(layer, epilogue)
    if channels == filters == 1 and (slide := depthwise(layer, FLOAT32, epilogue)):
        return lambda x, weights, rest: slide(x, prepared(weights, as_matrix), NO_TABLE, rest)
    return None


def _in_panels(weights: Array, groups: int, run: int) -> Array:
    matrices = as_matrix(weights).reshape(-1, groups, len(weights) // groups)
    return in_panels(matrices.swapaxes(0, 1), run)


def _by_group(matrix: Strided, groups: int) -> Strided:
    """A dense matrix as a batch of them, each with a part of its columns, if it has several."""
    (rows, columns), down = matrix.shape, matrix.strides[0]
    parts = groups if columns > 1 else 1
    return Strided((parts, rows, columns // parts), (down // parts, down, ITEM), ITEM)


def _as_product(layer: Layer, epilogue: Epilogue) -> Convolved | None:
    (batch, groups, channels, filters, windows), shape = layer, layer.shape
    rows, depth = batch * math.prod(shape[2:]), channels * layer.taps
    unfolding = None
    if not all(axis.is_pointwise for axis in windows):
        unfolding = Unfolding.of_image(batch, windows, channels, ITEM, BLOCK_DEPTH, groups)
    seen = by_pixel(epilogue, shape)
    if seen is None or (unfolding and unfolding.run < SHORTEST_RUN):
        return None
    run, table = (unfolding.run, unfolding.table) if unfolding else (1, NO_TABLE)
    (finish, arranged), padded = seen, padder(windows)
    finish = finish._replace(operands=[_by_group(each, groups) for each in finish.operands])
    pixel = 0 if unfolding else groups * channels * ITEM
    a = Strided((groups, rows, depth), (channels * ITEM, pixel, ITEM), ITEM)
    b = Strided.dense((groups, *padded_to_blocks(depth, filters, run)), ITEM)
    c = _by_group(Strided.dense((rows, groups * filters), ITEM), groups)
    job = product_job(a, b, c, Form(Source.PANELS), finish, unfolding)

    def convolved(x: Array, weights: Array, operands: Sequence[Array]) -> Array:
        image, panels = padded(to_last(x), 0), prepared(weights, _in_panels, groups, run)
        y = buffers.empty((batch, *shape[2:], groups * filters), FLOAT32)
        job.run((image, panels, table, y, *arranged(operands)))
        return to_first(y)

    return convolved
