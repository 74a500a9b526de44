"""One call to test, and how its arrays are laid out in memory."""

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, compute_dtype
from opsreg.core.errors import OpError
from opsreg.core.opdef import Input, OpDef, as_tuple
from opsreg.core.registry import BUILTINS
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.api import infer
from opsreg.dispatch.arrays import spec_of

LAYOUTS = ("C", "fortran", "stepped", "reversed", "permuted", "broadcast")
NORMS = ("normalization", "channel_norms", "axis_norms")
COARSE_STEP, COARSE_LIMIT = 0.5, 4
PERIOD_OF_LARGE = 4099
"""A prime. A formula's largest case repeats this many values, to keep its reference quick."""


def forward_of(op: OpDef) -> OpDef:
    return op.declared_with[op.gradient_of] if op.gradient_of else op


def is_builtin(op: OpDef) -> bool:
    return op.home is BUILTINS


def zero_cancels(op: OpDef) -> bool:
    """Whether an upstream gradient of 0 gives 0 even where the slope is infinite or NaN."""
    return op.formula is not None or (is_builtin(op) and op.family == "reductions")


@attrs.frozen(eq=False, slots=False)
class Case:
    op: OpDef
    inputs: tuple[Array, ...]
    """NumPy arrays in declared order, with None for an absent one."""
    attributes: Mapping[str, Any]
    layouts: tuple[str, ...] = attrs.Factory(lambda x: ("C",) * len(x.inputs), takes_self=True)
    may_be_invalid: bool = False
    """Whether an index was put out of range on purpose, so that any error is a refusal."""

    @cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return as_tuple(infer(self.op, *self.inputs, **self.attributes))

    @cached_property
    def slots(self) -> list[Input]:
        return self.op.input_slots(len(self.inputs))

    @property
    def arrays(self) -> list[Array]:
        return [array for array in self.inputs if array is not None]

    @property
    def specs(self) -> tuple[TensorSpec | None, ...]:
        return tuple(map(spec_of, self.slots, self.inputs))

    @cached_property
    def data(self) -> dict[int, Array]:
        """The given inputs that need not stay on the host, by position."""
        pairs = enumerate(zip(self.slots, self.inputs, strict=True))
        return {index: x for index, (part, x) in pairs if x is not None and not part.host}

    @cached_property
    def floats(self) -> dict[int, Array]:
        """The inputs that hold measurements rather than sizes or indices, by position."""
        return {index: x for index, x in self.data.items() if x.dtype in FLOATS}

    @cached_property
    def operands(self) -> list[Array]:
        """The float inputs in float64, without a gradient op's upstream gradient."""
        chosen = (x for index, x in self.floats.items() if index < self.forward_count)
        return [x.astype(np.float64) for x in chosen]

    @cached_property
    def forward_count(self) -> int:
        """How many inputs come before the upstream gradients."""
        upstream = self.op.inputs[len(self.op.inputs) - self.op.upstream :]
        return sum(part not in upstream for part in self.slots)

    def forward(self) -> "Case":
        """The call that this is the gradient of."""
        count, op = self.forward_count, forward_of(self.op)
        return Case(op, self.inputs[:count], self.attributes, self.layouts[:count])

    @cached_property
    def upstream(self) -> dict[int, Array]:
        """The upstream gradients that are given, by the position of their forward outputs."""
        given = self.inputs[self.forward_count :]
        is_variadic = any(part.variadic for part in self.slots[self.forward_count :])
        first = self.op.differentiable[0]
        positions = itertools.count(first) if is_variadic else self.op.differentiable
        return {at: g for at, g in zip(positions, given, strict=False) if g is not None}

    @cached_property
    def size(self) -> int:
        """That of the largest input."""
        return max((x.size for x in self.arrays), default=0)

    @cached_property
    def has_overflowing_squares(self) -> bool:
        """Whether the square of a finite operand is too large even for the dtype it computes in."""
        limits = (np.finfo(compute_dtype(x.dtype)).max for x in self.floats.values())
        pairs = zip(self.operands, limits, strict=False)
        return any((np.isfinite(x) & (abs(x) > np.sqrt(limit))).any() for x, limit in pairs)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether the data are small halves, on which ties are exact and not a matter of luck."""
        heads = (x.ravel()[:1024] for x in self.operands)
        return all(((x % COARSE_STEP == 0) & (abs(x) <= COARSE_LIMIT)).all() for x in heads)

    @property
    def reads_out(self) -> bool:
        return bool(self.op.reads_out and self.attributes[self.op.reads_out])

    def is_refused(self) -> bool:
        """Whether the declaration refuses this call. A rule that crashes has not refused it."""
        try:
            return not self.outputs
        except OpError:
            return True
        except Exception:
            return False

    def with_inputs(self, replacements: Mapping[int, Array]) -> "Case":
        inputs = tuple(replacements.get(index, x) for index, x in enumerate(self.inputs))
        return attrs.evolve(self, inputs=inputs)

    def with_attribute(self, name: str, value: Any) -> "Case":
        return attrs.evolve(self, attributes={**self.attributes, name: value})

    def output_name(self, index: int) -> str:
        declared = self.op.outputs
        is_plain = len(self.outputs) == len(declared) or not any(
            part.variadic or part.optional for part in declared[: index + 1]
        )
        return declared[index].name if is_plain else f"output {index}"


class Placed(NamedTuple):
    """An array on a device, as a view of a block that may hold more than the array."""

    view: Array
    block: Array


def place(array: Array, layout: str, xp: Any) -> Placed:
    """A copy of `array` with the given layout. The view is taken after the upload, to keep it."""
    stored, view = _arrangement(array, layout, xp)
    block = xp.asarray(np.array(stored, order="C"))
    return Placed(view(block), block)


def _arrangement(array: Array, layout: str, xp: Any) -> tuple[Array, Callable[[Array], Array]]:
    rank = array.ndim
    if rank == 0 or layout == "C":
        return array, lambda block: block
    if layout == "fortran":
        return array.T, lambda block: block.T
    if layout == "permuted":  # channels last, for an image
        axis = int(rank > 2)
        return np.moveaxis(array, axis, -1), lambda block: xp.moveaxis(block, -1, axis)
    if layout == "reversed":
        backwards = (slice(None, None, -1),) * rank
        return array[backwards], lambda block: block[backwards]
    if layout == "stepped":  # every other element of padded rows, so that no two axes merge
        gapped = np.empty((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
        gapped[...] = np.array(77).astype(array.dtype)
        gapped[..., 1::2] = array
        return gapped, lambda block: block[..., 1::2]
    return _without_repeats(array), lambda block: xp.broadcast_to(block, array.shape)


def _without_repeats(array: Array) -> Array:
    for axis in range(array.ndim if array.size else 0):
        first = array.take([0], axis)
        if identical(np.broadcast_to(first, array.shape), array):
            array = first
    return array


def download(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


def same_values(a: Array, b: Array) -> Array:
    """Where the elements are equal, or both NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def identical(a: Array, b: Array) -> bool:
    """Whether two NumPy arrays have the same shape, dtype and bits."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool(a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())
