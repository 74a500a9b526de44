"""Ops that work on each line along some axes, such as softmax, in the terms their kernels need."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opsreg.core.dtypes import Array, DType
from opsreg.core.kernel import Call
from opsreg.core.spec import sizes_of


class Lines(NamedTuple):
    """A C-ordered array seen as (outer, length, inner), with the lines along the middle axis."""

    outer: int
    length: int
    inner: int

    @classmethod
    def along(cls, shape: Sequence[int], axes: Sequence[int]) -> "Lines | None":
        """None if the array is empty or the axes are not next to each other."""
        ordered = sorted(axis % len(shape) for axis in axes)
        first, end = ordered[0], ordered[-1] + 1
        if end - first != len(ordered) or 0 in shape:
            return None
        return cls(math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:]))


class LineParameter(NamedTuple):
    """A gain or a bias that is the same for every line."""

    aligned: tuple[int, ...]
    line: tuple[int, ...]

    def spread(self, xp: Any, array: Array) -> Array:
        """One value for each place in a line, as a dense vector."""
        return xp.ascontiguousarray(self.as_vector(xp, array))

    def as_vector(self, xp: Any, array: Array) -> Array:
        """The same with any stride, which seldom takes a copy."""
        if self.aligned != self.line:
            array = xp.broadcast_to(array.reshape(self.aligned), self.line)
        return array if array.ndim == 1 else array.reshape(-1)


def layer_norm_parameters(call: Call) -> list[LineParameter] | None:
    """The gain and any bias, or None if one of them differs between lines."""
    shape = sizes_of(call.inputs[0])
    axes = sorted(axis % len(shape) for axis in call.attributes["axes"])
    parameters = []
    for spec in filter(None, call.inputs[1:3]):
        before = 1 if call.attributes["channels_first"] else len(shape) - spec.rank
        padded = (1,) * before + sizes_of(spec) + (1,) * (len(shape) - spec.rank - before)
        aligned = tuple(padded[axis] for axis in axes)
        if math.prod(aligned) != spec.size:
            return None
        parameters.append(LineParameter(aligned, tuple(shape[axis] for axis in axes)))
    return parameters


def c_ordered(xp: Any, out: Array | None, shape: tuple[int, ...], dtype: DType) -> Array:
    """`out` if a kernel can write straight into it, else a new array."""
    return out if out is not None and out.flags.c_contiguous else xp.ndarray(shape, dtype)


def copied_into(result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    out[...] = result
    return out
