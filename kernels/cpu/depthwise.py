"""Windows within each channel of a channels-last image: depthwise convolution and pooling.

A vector holds neighbouring channels, so a tap is either inside the image for all lanes or for none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, FLOATS, Array, DType

from .blocks import Block, Memory, blocks
from .channels_last import FEWEST_CHANNELS, by_pixel, to_first, to_last
from .code import F32, I32, Code, Value, Variable
from .copying import dense
from .epilogue import Epilogue, Finisher, Tail
from .jit import kernel_address
from .moving import pointers, segments
from .patches import is_below, read_words
from .pool import Job, chunk_units
from .tiles import ITEM, scratch

BLOCK_CHANNELS = 1024
MOST_TAPS = 81
"""Their sum is in float32, in which that of so many products of bytes is exact too."""

Slide = Callable[[Array, Array, Array, Sequence[Array]], Array]
"""Takes x, float32 weights of shape (taps, channels), x's zero point and the epilogue's operands.

The image and the result are (batch, channels, *spatial).
"""


class _Axis(NamedTuple):
    size: Any
    kernel: Any
    count_: Any
    stride: Any
    dilation: Any
    before: Any

    def taps(self, window: Value) -> Any:
        """Each tap that is inside the image, with its position."""
        code, start = window.code, window * self.stride - self.before
        for tap in code.range(0, self.kernel):
            with code.when(is_below(position := start + tap * self.dilation, self.size)):
                yield tap, position


def depthwise(
    shape: Sequence[int],
    windows: Windows,
    dtype: DType,
    epilogue: Epilogue,
    is_maximum: bool = False,
) -> Slide | None:
    """For a result of this shape from an x of this dtype. Sums of integers are int32."""
    (batch, channels, *image), taps = shape, math.prod(axis.kernel for axis in windows)
    seen = by_pixel(epilogue, shape)
    if seen is None or len(windows) > 2 or taps > MOST_TAPS or channels < FEWEST_CHANNELS:
        return None
    epilogue, arranged = seen
    axes = (WindowAxis(1, 1, 1), *windows)[-2:]
    words = [n for a in axes for n in (a.size, a.kernel, a.count, a.stride, a.dilation, a.before)]
    pixels, jobs = batch * math.prod(image), list[Job]()

    def slide(x: Array, weights: Array, zero_point: Array, operands: Sequence[Array]) -> Array:
        if not jobs:  # a graph binds a convolution both with and without its epilogue
            address, work = (
                kernel_address(_emit, dtype, is_maximum, epilogue.tail),
                2 * pixels * channels,
            )
            parameters = [*words, channels, *epilogue.words()]
            jobs.append(Job(address, pixels, chunk_units(pixels, work), parameters, work))
        y = buffers.empty((batch, *image, channels), epilogue.tail.dtypes[-1])
        jobs[0].run((dense(to_last(x)), weights, zero_point, y, *arranged(operands)))
        return to_first(y)

    return slide


def _emit(code: Code, dtype: DType, is_maximum: bool, tail: Tail) -> None:
    """A unit is a pixel of the result."""
    (x, weights, zero_point, *outputs), words = (
        pointers(code, 4 + len(tail.steps)),
        code.arguments[1],
    )
    down, across = (read_words(_Axis, words.offset(first * 8)) for first in (0, 6))
    channels, sums = words.word(12), Memory(scratch(code, BLOCK_CHANNELS), tail.dtypes[0])
    finisher = Finisher(tail, words.offset(13 * 8), outputs, channels)
    zero = None if dtype in FLOATS else _as_float(Memory(zero_point, dtype).first(), dtype)

    def total(block: Block, image: Value, row: Value, column: Value, first: Value) -> Value:
        result = Variable(code.constant(-math.inf if is_maximum else 0, F32).splat(block.lanes))
        for i, y in down.taps(row):
            for j, at in across.taps(column):
                pixel = (image * down.size + y) * across.size + at
                term = block.load(Memory(x, dtype).moved(pixel * channels + first))
                if is_maximum:
                    result.value = term.differs(term).select(term, result.value.at_least(term))
                    continue
                term = term if zero is None else _as_float(term, dtype) - zero
                tap = weights.offset(((i * across.kernel + j) * channels + first) * ITEM)
                result.value = code.math(
                    "fma", term, block.load(Memory(tap, FLOAT32)), result.value
                )
        return result.value if zero is None else result.value.cast("fptosi", I32)

    for line, start, stop in segments(code, across.count_):
        image, row = line // down.count_, line % down.count_
        for column in code.range(start, stop):
            for first in code.range(0, channels, BLOCK_CHANNELS):
                count = (channels - first).at_most(BLOCK_CHANNELS)
                for block in blocks(code, count, FLOAT32):
                    block.store(sums, total(block, image, row, column, first))
                finisher.write(sums.pointer, line * across.count_ + column, first, count)


def _as_float(codes: Value, dtype: DType) -> Value:
    return codes.cast("sitofp" if dtype.kind == "i" else "uitofp", F32)
