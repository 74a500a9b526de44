"""Windows within each channel of a channels-last image: depthwise convolution and pooling.

A vector holds neighbouring channels. A tile is some neighbouring windows, which share their loads.
It reads pixels through a table of pointers, in which those outside the image lead to padding.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from opsreg.catalogue.nn.windows import WindowAxis
from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, FLOATS, Array, DType

from ..arrays.launching import segments
from ..arrays.strided_copy import dense
from ..fusion.epilogue import Epilogue, EpilogueWriter, PostOp
from ..jit.code import F32, I32, I64, POINTER, Code, Value, Variable
from ..jit.compiler import native_kernel
from ..jit.vectors import ITEM, Block, Memory, held_as
from ..product.float_gemm import even_share, vector_lanes
from ..product.matrix import Matrix
from ..threads.pool import Job, chunk_units
from .channels_last import FEWEST_CHANNELS, by_pixel, to_first, to_last
from .direct import Layer
from .direct_loops import larger

TILE_WINDOWS = 8
BLOCK_CHANNELS = 1024
MOST_TAPS = 81
"""Their sum is in float32, in which that of so many products of bytes is exact too."""
MOST_PLACES = 128
"""Each pixel of a tile's row has code of its own. With more, compiling would take seconds."""

Slide = Callable[[Array, Array, Array, Sequence[Array]], Array]
"""Takes x, float32 weights of shape (taps, channels), x's zero point and the epilogue's operands.

The image and the result are (batch, channels, *spatial). For integers, one more row of weights
holds the sum of the others.
"""


class _Sizes(NamedTuple):
    """The first parameters. The epilogue's follow."""

    channels: Any
    block_channels: Any
    height: Any
    width: Any
    rows: Any
    columns: Any
    """Those two are the result's."""
    lines: Any
    """The rows of a window."""
    stride: Any
    dilation: Any
    top: Any
    left: Any


class _Form(NamedTuple):
    """What is compiled in. The last three are a window's, along the width."""

    dtype: DType
    is_maximum: bool
    lanes: int
    taps: int
    stride: int
    dilation: int

    def place(self, window: int, tap: int) -> int:
        return window * self.stride + tap * self.dilation

    @property
    def places(self) -> list[int]:
        """The pixels that a tile reads in each row, counted from its first."""
        return sorted({self.place(i, j) for i in range(TILE_WINDOWS) for j in range(self.taps)})


def depthwise(
    layer: Layer, dtype: DType, epilogue: Epilogue, is_maximum: bool = False
) -> Slide | None:
    """For a layer with a group for each channel, and an x of this dtype. Integers sum to int32."""
    batch, channels, *image = shape = layer.shape
    seen = by_pixel(epilogue, shape)
    if seen is None or len(image) > 2 or layer.taps > MOST_TAPS or channels < FEWEST_CHANNELS:
        return None
    down, across = (WindowAxis(1, 1, 1), *layer.windows)[-2:]
    lanes = vector_lanes() if channels >= vector_lanes() else FEWEST_CHANNELS
    form = _Form(dtype, is_maximum, lanes, across.kernel, across.stride, across.dilation)
    if len(form.places) > MOST_PLACES:
        return None
    finish, arranged = seen
    sizes = _Sizes(
        *(channels, even_share(channels, BLOCK_CHANNELS), down.size, across.size),
        *(down.count, across.count, down.kernel, down.stride, down.dilation),
        *(down.before, across.before),
    )
    tiles, result = batch * down.count * -(-across.count // TILE_WINDOWS), finish.post_op.dtypes[-1]

    @cache
    def job() -> Job:
        """On the first run, since the arrays' layout may choose another kernel."""
        kernel, work = native_kernel(_emit, form, finish.post_op), 2 * math.prod(shape)
        return Job(kernel, tiles, chunk_units(tiles, work), [*sizes, *finish.words()], work)

    def slide(x: Array, weights: Array, zero_point: Array, operands: Sequence[Array]) -> Array:
        y = buffers.empty((batch, *image, channels), result)
        job().run((dense(to_last(x)), weights, zero_point, y, *arranged(operands)))
        return to_first(y)

    return slide


def _emit(code: Code, form: _Form, post_op: PostOp) -> None:
    """A unit is a tile."""
    kernel, sizes, lanes = _Kernel(code, form), code.arguments[1].fields(_Sizes), form.lanes
    outputs, words = code.pointers(4 + len(post_op.steps))[3:], code.arguments[1]
    stride = sizes.channels * post_op.dtypes[-1].itemsize
    writer = EpilogueWriter(post_op, words.offset(len(sizes) * 8), outputs, stride)
    sums = Matrix(code.array(F32, TILE_WINDOWS * lanes), lanes * ITEM)
    for line, start, stop in segments(code, (sizes.columns + TILE_WINDOWS - 1) // TILE_WINDOWS):
        image, row = line // sizes.rows, line % sizes.rows
        for column in code.range(start * TILE_WINDOWS, stop * TILE_WINDOWS, TILE_WINDOWS):
            windows = (sizes.columns - column).at_most(TILE_WINDOWS)
            for done in code.range(0, sizes.channels, sizes.block_channels):
                # The last block and its last vector move back to fit, and do some channels again.
                end = sizes.channels.at_most(done + sizes.block_channels)
                first = done.at_most(end - lanes)
                kernel.find_pixels(image, row, column, first)
                for channel in code.range(first, end, lanes):
                    block = Block(code, channel.at_most(end - lanes), lanes, None)
                    for i, total in enumerate(kernel.totals(block)):
                        sums.at(i).store(total)
                    totals = sums.vectors(lanes, held_as(post_op.dtypes[0]))
                    writer.write(block, line * sizes.columns + column, windows, totals)


class _Kernel:
    def __init__(self, code: Code, form: _Form) -> None:
        x, weights, zero_point = code.pointers(3)
        self.form, self.sizes = form, code.arguments[1].fields(_Sizes)
        self.x, self.weights = Memory(x, form.dtype), Memory(weights, FLOAT32)
        self.pixels = Matrix(code.array(I64, MOST_TAPS * len(form.places)), len(form.places) * 8, 8)
        self.start = code.constant(-math.inf if form.is_maximum else 0, F32)
        self.fill = self.start if form.dtype in FLOATS else Memory(zero_point, form.dtype).first()
        self.padding = Memory(code.array(F32, BLOCK_CHANNELS), form.dtype)
        for channel in code.range(0, self.sizes.block_channels, form.lanes):
            Block(code, channel, form.lanes, None).store(self.padding, self.fill)

    def find_pixels(self, image: Value, row: Value, column: Value, channel: Value) -> None:
        """Fill the table for the tile that starts at a row and a column of the result."""
        sizes, left = self.sizes, column * self.form.stride - self.sizes.left
        padding = self.padding.moved(0 - channel).pointer
        for line in row.code.range(0, sizes.lines):
            y = row * sizes.stride + line * sizes.dilation - sizes.top
            width = y.is_below(sizes.height).select(sizes.width, 0)
            start = self.x.moved(((image * sizes.height + y) * sizes.width + left) * sizes.channels)
            for i, place in enumerate(self.form.places):
                pixel = start.moved(place * sizes.channels).pointer
                self.pixels.at(line, i).store((left + place).is_below(width).select(pixel, padding))

    def totals(self, block: Block) -> list[Value]:
        code, form, start = block.code, self.form, self.start.splat(block.lanes)
        if form.dtype not in FLOATS:  # the zero point comes off once
            start = self._weights(block, self.sizes.lines * form.taps) * -self._as_float(self.fill)
        totals = [Variable(start) for _ in range(TILE_WINDOWS)]
        for line in code.range(0, self.sizes.lines):
            pixels = (self.pixels.at(line, i).load(POINTER) for i in range(len(form.places)))
            loaded = (self._as_float(block.load(Memory(at, form.dtype))) for at in pixels)
            terms = dict(zip(form.places, loaded, strict=True))
            for tap in range(form.taps):
                weights = None if form.is_maximum else self._weights(block, line * form.taps + tap)
                for window, total in enumerate(totals):
                    term = terms[form.place(window, tap)]
                    if weights is None:
                        total.value = larger(total.value, term)
                    else:
                        total.value = code.math("fma", term, weights, total.value)
        return [t.value if form.dtype in FLOATS else t.value.cast("fptosi", I32) for t in totals]

    def _weights(self, block: Block, tap: Value) -> Value:
        return block.load(self.weights.moved(tap * self.sizes.channels))

    def _as_float(self, x: Value) -> Value:
        if x.is_float:
            return x
        return x.cast("sitofp" if self.form.dtype.kind == "i" else "uitofp", F32)
