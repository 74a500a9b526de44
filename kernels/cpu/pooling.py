"""Float32 max and average pooling in one or two axes, over the unfolded image."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of

from ..common.lines import c_ordered, copied_into
from ..portable.nn.pooling import divisors
from .blocks import Memory, blocks
from .code import POINTER, Code, Variable
from .jit import kernel_address
from .pool import Job, chunk_units
from .product import is_tuned
from .tiles import ITEM
from .unfolding import Unfolding, can_unfold, places

MOST_TAPS = 32
"""A larger window is better pooled one axis at a time, and its sum needs more digits."""


def _emit(code: Code, is_maximum: bool) -> None:
    arrays, parameters, start, stop = code.arguments
    unfolded, offsets, y = (arrays.word(i, POINTER) for i in range(3))
    plane_bytes, count, taps = (parameters.word(i) for i in range(3))
    for plane in code.range(start, stop):
        image = unfolded.offset(plane * plane_bytes)
        for block in blocks(code, count, FLOAT32):
            result = Variable(block.load(Memory(image.offset(offsets.word(0)), FLOAT32)))
            for tap in code.range(1, taps):
                x, so_far = (
                    block.load(Memory(image.offset(offsets.word(tap)), FLOAT32)),
                    result.value,
                )
                result.value = (
                    x.differs(x).select(x, so_far.at_least(x)) if is_maximum else so_far + x
                )
            if not is_maximum:
                result.value /= block.load(Memory(arrays.word(3, POINTER), FLOAT32))
            block.store(Memory(y.offset(plane * count * ITEM), FLOAT32), result.value)


def _bind(call: Call, device: Device) -> Runner | None:
    batch, channels, *image = sizes_of(call.inputs[0])
    kernel, is_maximum = call.attributes["kernel_shape"], call.op.name == "max_pool"
    windows, taps = Sliding.of(call.attributes).over(image, kernel), math.prod(kernel)
    if not (is_tuned(call) and can_unfold(windows) and taps <= MOST_TAPS):
        return None
    planes, count, shape = batch * channels, places(windows), sizes_of(call.outputs[0])
    unfold = Unfolding(planes, windows, fill=-math.inf if is_maximum else 0)
    extra = []
    if not is_maximum:
        extra = [divisors(np, windows, call.attributes["count_include_pad"], FLOAT32)]
    work = planes * count * taps
    address = kernel_address(_emit, is_maximum)
    job = Job(address, planes, chunk_units(planes, work), [unfold.plane_bytes, count, taps], work)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        out = outs[0] if outs else None
        y = c_ordered(np, out, shape, FLOAT32)
        job.run((unfold(inputs[0]), unfold.tap_offsets, y, *extra))
        return (copied_into(y, out),)

    return run


for _op in ("max_pool", "average_pool"):
    builtin_kernel(_op, Kernel("cpu", ("cpu",), _bind))
