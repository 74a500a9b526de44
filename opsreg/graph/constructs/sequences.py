"""Sequences and optionals. A sequence is a list of arrays, and an empty optional is None.

No list is changed once it is made.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import attrs
import numpy as np

from opsreg.core.dtypes import BOOL, INT64, INTEGERS, Array, DType
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import CPU
from opsreg.core.limits import require_size
from opsreg.core.rules import normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import device_of
from opsreg.graph.ir import Construct, OptionalSpec, Run, SequenceSpec, Spec
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.placement import moved

MOST_PARTS = 1 << 20


def as_tensor(argument: str, value: Any) -> Array:
    if value is None or isinstance(value, list):
        raise Mismatch(argument, "a tensor", "an empty optional" if value is None else "a sequence")
    return value


def as_sequence(argument: str, value: Any) -> list[Array]:
    if not isinstance(value, list):
        raise Mismatch(argument, "a sequence", "an empty optional" if value is None else "a tensor")
    return value


def as_scalar(argument: str, value: Any, kind: type) -> Any:
    """The one bool or int that a tensor holds."""
    array = as_tensor(argument, value)
    if array.size != 1 or not (array.dtype == BOOL if kind is bool else array.dtype in INTEGERS):
        raise Mismatch(argument, f"one {kind.__name__}", f"{array.dtype} of shape {array.shape}")
    return array.item()


def joined(runtime: Runtime, parts: Sequence[Array], axis: int, *, new_axis: bool) -> Array:
    """The arrays concatenated along an axis, or stacked along a new one."""
    _require_one_dtype(parts)
    first = parts[0]
    axis = normal_axis(axis, first.ndim + new_axis)
    rest = first.shape[:axis] + first.shape[axis + (not new_axis) :]
    for part in parts:
        kept = part.shape[:axis] + part.shape[axis + (not new_axis) :]
        if part.ndim != first.ndim or kept != rest:
            raise OpError(f"cannot join shapes {first.shape} and {part.shape} along axis {axis}")
    length = len(parts) if new_axis else sum(part.shape[axis] for part in parts)
    require_size((*rest[:axis], length, *rest[axis:]), first.dtype, runtime.max_tensor_bytes)
    placed = moved(list(parts), runtime.device)
    xp = device_of(placed[0]).xp
    with placed[0].device if xp is not np else np.errstate():
        return (xp.stack if new_axis else xp.concatenate)(placed, axis)


def _require_one_dtype(parts: Sequence[Array]) -> None:
    for part in parts:
        if as_tensor("element", part).dtype != parts[0].dtype:
            raise Mismatch("element", f"dtype {parts[0].dtype}, like the others", part.dtype)


def _position(given: Array, sequence: Sequence[Array], *, past_end: bool = False) -> int:
    position: int = as_scalar("position", given, int)
    if not -len(sequence) <= position < len(sequence) + past_end:
        raise Mismatch("position", f"a place in a sequence of {len(sequence)}", position)
    return position + len(sequence) if position < 0 else position


@attrs.frozen
class Operation(Construct):
    """A construct with one output. Its class and its fields have the names that ONNX uses."""

    result: ClassVar[Spec] = SequenceSpec()
    compute: ClassVar[Any]
    """`compute(runtime, *inputs)`."""

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [self.result]

    def bind(self, runtime: Runtime) -> Run:
        compute = partial(self.compute, runtime)
        return lambda inputs: (compute(*inputs),)


@attrs.frozen
class SequenceEmpty(Operation):
    dtype: DType

    def compute(self, runtime: Runtime) -> list[Array]:
        return []


class SequenceConstruct(Operation):
    def compute(self, runtime: Runtime, *elements: Array) -> list[Array]:
        _require_one_dtype(elements)
        return list(elements)


class SequenceInsert(Operation):
    def compute(self, runtime: Runtime, given: Any, element: Any, position: Any) -> list[Array]:
        sequence = as_sequence("input_sequence", given)
        _require_one_dtype([*sequence[:1], element])
        at = len(sequence) if position is None else _position(position, sequence, past_end=True)
        return [*sequence[:at], element, *sequence[at:]]


class SequenceErase(Operation):
    def compute(self, runtime: Runtime, given: Any, position: Any) -> list[Array]:
        sequence = as_sequence("input_sequence", given)
        at = _position(np.array(-1) if position is None else position, sequence)
        return sequence[:at] + sequence[at + 1 :]


class SequenceAt(Operation):
    result = None

    def compute(self, runtime: Runtime, given: Any, position: Any) -> Array:
        sequence = as_sequence("input_sequence", given)
        return sequence[_position(position, sequence)]


class SequenceLength(Operation):
    result = TensorSpec((), INT64)

    def compute(self, runtime: Runtime, given: Any) -> Array:
        return np.array(len(as_sequence("input_sequence", given)), INT64)


@attrs.frozen
class ConcatFromSequence(Operation):
    axis: int
    new_axis: int
    result = None

    def compute(self, runtime: Runtime, given: Any) -> Array:
        sequence = as_sequence("input_sequence", given)
        if not sequence:
            raise Mismatch("input_sequence", "something to join", "an empty sequence")
        return joined(runtime, sequence, self.axis, new_axis=bool(self.new_axis))


@attrs.frozen
class SplitToSequence(Operation):
    axis: int
    keepdims: int

    def compute(self, runtime: Runtime, given: Any, split: Any) -> list[Array]:
        x = as_tensor("input", given)
        axis = normal_axis(self.axis, x.ndim)
        before = (slice(None),) * axis
        sizes = _part_sizes(x.shape[axis], np.array(1) if split is None else moved(split, CPU))
        if split is None and not self.keepdims:
            return [x[(*before, index, ...)] for index in range(len(sizes))]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [x[(*before, slice(start, end))] for start, end in bounds]


def _part_sizes(whole: int, split: Array) -> list[int]:
    if as_tensor("split", split).ndim == 0:
        size = as_scalar("split", split, int)
        if size < 1 or whole > size * MOST_PARTS:
            raise Mismatch("split", f"a size that makes at most {MOST_PARTS} parts", size)
        return [min(size, whole - start) for start in range(0, whole, size)]
    sizes: list[int] = split.tolist()
    if split.ndim > 1 or split.dtype not in INTEGERS or sum(sizes) != whole or (split < 0).any():
        raise Mismatch("split", f"sizes that add up to {whole}", split)
    return sizes


@attrs.frozen
class Optional(Operation):
    type: Spec = None
    result = OptionalSpec()

    def compute(self, runtime: Runtime, element: Any) -> Any:
        return element


class OptionalHasElement(Operation):
    result = TensorSpec((), BOOL)

    def compute(self, runtime: Runtime, optional: Any) -> Array:
        return np.array(optional is not None)


class OptionalGetElement(Operation):
    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [spec.element if isinstance(spec, OptionalSpec) else spec for spec in specs]

    def compute(self, runtime: Runtime, optional: Any) -> Any:
        if optional is None:
            raise Mismatch("input", "an element", "an empty optional")
        return optional
