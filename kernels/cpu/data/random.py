"""Random numbers. A seeded dropout runs NumPy's Mersenne Twister, a vector at a time."""

import math

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import Array

from ...portable.data.random import Draws
from ..indexed import compiled
from ..jit.code import I8, I32, Code, Value, Variable
from ..jit.compiler import host_is_supported, native_kernel
from ..threads.pool import Job

LANES = 16
STATE_WORDS, MIDDLE = 624, 397
"""A word of the stream comes from those STATE_WORDS, and STATE_WORDS - MIDDLE, before it."""
BATCH = 1024
"""Elements whose words are drawn together, before the last of them are moved to the front."""
_WORDS = ir.VectorType(I32, LANES)


def _shifted_down(x: Value, bits: int) -> Value:
    shifted: Value = (x >> bits) & ((1 << 32 - bits) - 1)
    return shifted


def _seed(words: Value, seed: Value) -> None:
    code, word = words.code, Variable(seed)
    for at in code.range(0, code.constant(STATE_WORDS)):
        words.offset(at * 4).store(word.value)
        mixed = word.value ^ _shifted_down(word.value, 30)
        word.value = mixed * 1812433253 + (at + 1).cast("trunc", I32)


def _twist(words: Value, count: int) -> None:
    """Continue the stream for so many words past the state."""
    code = words.code
    for at in code.range(0, code.constant(count), LANES):
        first, second, middle = (words.offset((at + i) * 4).load(_WORDS) for i in (0, 1, MIDDLE))
        joined = (first & 1 << 31) | (second & (1 << 31) - 1)
        odd = (0 - (second & 1)) & 0x9908B0DF
        words.offset((at + STATE_WORDS) * 4).store(middle ^ _shifted_down(joined, 1) ^ odd)


def _tempered(x: Value) -> Value:
    x ^= _shifted_down(x, 11)
    x ^= (x << 7) & 0x9D2C5680
    x ^= (x << 15) & 0xEFC60000
    x ^= _shifted_down(x, 18)
    return x


def _is_kept(words: Value, threshold: Value) -> Value:
    """A uniform number is 27 bits of one word and 26 of the next, over 2**53."""
    high, low = (part.cast("trunc", I32) for part in (threshold >> 26, threshold & (1 << 26) - 1))
    pairs = _tempered(words.load(ir.VectorType(I32, 2 * LANES)))
    first, second = (_shifted_down(pairs.pick(range(i, 2 * LANES, 2)), 5 + i) for i in (0, 1))
    kept: Value = (first > high) | (first.equals(high) & (second >= low))
    return kept


def _emit(code: Code) -> None:
    """A unit is an element of the mask, which has room for a last whole vector."""
    (mask,), (threshold, seed), (start, stop) = code.pointers(1), code.words(2), code.arguments[2:]
    words = code.array(I32, STATE_WORDS + 2 * BATCH)
    _seed(words, seed.cast("trunc", I32))
    for first in code.range(start, stop, BATCH):
        _twist(words, 2 * BATCH)
        for at in code.range(first, stop.at_most(first + BATCH), LANES):
            own = words.offset((STATE_WORDS + (at - first) * 2) * 4)
            mask.offset(at).store(_is_kept(own, threshold).cast("zext", I8))
        words.copy_from(words.offset(2 * BATCH * 4), code.constant(STATE_WORDS * 4))


class _VectorDraws(Draws):
    def seeded_mask(self, size: int, dropped: float, seed: int) -> Array:
        mask, parameters = np.empty(size + LANES, bool), [math.ceil(dropped * 2**53), seed % 2**32]
        Job(native_kernel(_emit), size, size, parameters, size).run((mask,))
        return mask[:size]


if host_is_supported():
    _VectorDraws.register("cpu", ("cpu",), compiled)
