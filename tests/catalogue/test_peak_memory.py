"""Every op's peak memory stays under four times its inputs and outputs, plus 64 MiB."""

import numpy as np
import pytest

import opsreg
from opsreg import OpError, TensorSpec
from opsreg.core.opdef import as_tuple
from tests.memory import with_peak
from tests.sample_calls import forward_calls, upstream

pytestmark = pytest.mark.slow

MIB = 2**20
FIRST_BYTES, MOST_BYTES = MIB // 2, 64 * MIB
SLOW = {
    "conv": MIB,
    "attention": 4 * MIB,
    "determinant": 2 * MIB,
    "betainc": MIB,
    "igamma": MIB,
    "dilate": MIB,
    "least_squares": MIB,
    "non_max": MIB // 16,
    "tfidf": MIB // 4,
}
"""Smaller calls for the ops with these words in their names, whose time outgrows their size."""


def _bytes(op, arrays, shapes, attributes):
    """What the inputs and outputs would take with these shapes, or 0 if the op refuses them."""
    specs = [TensorSpec(shapes[i], x.dtype) if i in shapes else x for i, x in enumerate(arrays)]
    try:
        outputs = as_tuple(opsreg.infer(op, *specs, **attributes))
    except OpError:
        return 0
    return sum(
        (s.size or 0) * s.dtype.itemsize for s in (*specs, *outputs) if type(s) is TensorSpec
    )


def _axes_that_may_grow_together(shapes):
    """Sets of (input, axis): those of one size, of one size and position, and each by itself."""
    sizes = {(i, axis): n for i, shape in shapes.items() for axis, n in enumerate(shape)}
    for key in (lambda at: sizes[at], lambda at: (sizes[at], at[1]), lambda at: at):
        for value in dict.fromkeys(map(key, sizes)):
            yield {at for at in sizes if key(at) == value}


def enlarged(op, arrays, attributes, target):
    """The inputs, repeated along every axis that the op allows, in turn, up to `target` bytes."""
    slots = enumerate(zip(op.input_slots(len(arrays)), arrays, strict=True))
    shapes = {i: x.shape for i, (part, x) in slots if x is not None and not part.host}
    groups = list(_axes_that_may_grow_together(shapes))
    size, before = _bytes(op, arrays, shapes, attributes), None
    while size != before:
        before, grown = size, set()
        for group in groups:
            if size < target and not group & grown:
                trial = {
                    i: tuple(n * 2 if (i, axis) in group else n for axis, n in enumerate(shape))
                    for i, shape in shapes.items()
                }
                if (larger := _bytes(op, arrays, trial, attributes)) > size:
                    shapes, size, grown = trial, larger, grown | group
    return [
        np.tile(x, [n // (m or 1) or 1 for n, m in zip(shapes[i], x.shape, strict=True)])
        if i in shapes
        else x
        for i, x in enumerate(arrays)
    ]


def measure(op, arrays, attributes, dtype, target):
    """The peak of a call enlarged to about `target` bytes, and its operands' bytes."""
    forward = opsreg.get_op(op.gradient_of or op.name)
    arrays = enlarged(forward, arrays, attributes, target)
    if op.gradient_of:
        arrays += upstream(forward, arrays, attributes, dtype)
    results, peak = with_peak(lambda: opsreg.execute(op, *arrays, **attributes))
    return peak, sum(np.asarray(x).nbytes for x in (*arrays, *as_tuple(results)) if x is not None)


def check(op, arrays, attributes, dtype):
    """Doubles the call for as long as its scratch memory outgrows four times its operands."""
    most = next((size for word, size in SLOW.items() if word in op.name), MOST_BYTES)
    target, before = min(FIRST_BYTES, most), 0
    while target <= most:
        peak, size = measure(op, arrays, attributes, dtype, target)
        excess = peak - 4 * size
        assert excess <= 64 * MIB, f"{peak / size:.1f} times {size:,} bytes, with {attributes}"
        if excess <= 1.25 * before or size < target:
            return
        # A first call's peak may be that of imports and compiling, so it is not compared with.
        before = excess if target > FIRST_BYTES else 0
        target *= 2


@pytest.mark.parametrize("op", opsreg.list_ops(), ids=lambda op: op.name)
def test_peak_memory(op):
    for arrays, attributes in forward_calls(opsreg.get_op(op.gradient_of or op.name), "float32"):
        if not any(x is not None and x.dtype.hasobject for x in arrays):  # strings have no nbytes
            try:
                check(op, arrays, attributes, "float32")
            except OpError as error:  # a repeated matrix is singular, for instance
                pytest.skip(f"not audited, since it refuses its sample enlarged: {error}")
