"""Describes a call's strided arrays to walk.cuh, for the kernels of maps and of lines."""

import math
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, DType
from opsreg.core.kernel import Device
from opsreg.formula.expr import Extent, walk

from ..common.addressing import LARGEST_32_BIT, divisor_words
from ..common.elementwise import Elementwise, within
from ..common.layout import Loop, dense_in_order, loops_over
from ..common.stages import Slot, Stage
from .nvrtc import c_type, function, program, struct

Launch: TypeAlias = Callable[[MutableMapping[Hashable, Array]], None]
"""Takes the arrays by slot, and adds the temporaries that it fills."""

PACK_BYTES = 16
USUAL_LOOPS = 5
"""Any number of loops up to this takes the same compiled kernel."""


@attrs.frozen
class Walks:
    """Loops over some arrays, innermost first, with strides in elements."""

    loops: list[Loop]
    dtypes: list[DType]
    aligned: Sequence[bool]
    """Whether each array starts at a multiple of PACK_BYTES."""

    def is_dense(self, position: int) -> bool:
        """Whether an array's offset is the flat index."""
        extent = 1
        for loop in self.loops:
            if loop.strides[position] != extent:
                return False
            extent *= loop.size
        return self.aligned[position]

    def has_packed_rows(self, position: int, pack: int) -> bool:
        """Whether each run of `pack` indices in the innermost loop is one aligned piece."""
        inner, *outer = (loop.strides[position] for loop in self.loops)
        return self.aligned[position] and inner == 1 and all(s % pack == 0 for s in outer)

    def macros(self, inputs: int, packed: Sequence[bool], overshoot: int = 0) -> dict[str, object]:
        """What walk.cuh needs defined. `packed` covers the inputs and the outputs to store."""
        entries = [
            f"F({position}, {c_type(self.dtypes[position])}, {int(flag)})"
            for position, flag in enumerate(packed)
        ]
        offsets = (
            sum(abs(loop.strides[position]) * (loop.size - 1) for loop in self.loops)
            for position in range(len(self.dtypes))
        )
        reach = max(math.prod(loop.size for loop in self.loops), *offsets) + overshoot
        return {
            "ARRAYS": len(self.dtypes),
            "EACH_INPUT(F)": " ".join(entries[:inputs]),
            "EACH_OUTPUT(F)": " ".join(entries[inputs:]),
            "MOST_LOOPS": max(USUAL_LOOPS, len(self.loops)),
            "NEEDS_64_BITS": int(reach > LARGEST_32_BIT),
        }

    def argument(self, loops: Sequence[Loop]) -> Array:
        """The `Walk` struct for some of its loops."""
        words = [math.prod(loop.size for loop in loops), max(1, len(loops))]
        spare = max(USUAL_LOOPS, len(self.loops)) - len(loops)
        for loop in [*loops, *[Loop(1, (0,) * len(self.dtypes))] * spare]:
            words += [loop.size, *divisor_words(loop.size), *loop.strides]
        return struct(words)


@attrs.frozen
class Setting:
    """A call on arrays whose strides are known."""

    task: Elementwise
    slots: Sequence[Slot]
    views: Sequence[Array]
    """For each slot, its shape and strides."""
    aligned: Sequence[bool]
    order: Sequence[int]
    device: Device

    def size(self, extent: Extent) -> int:
        return math.prod(within(self.task.shape, extent))

    def is_temporary(self, slot: int) -> bool:
        return slot >= len(self.task.inputs) + len(self.task.outputs)

    @property
    def rounds_to_16_bits(self) -> bool:
        return all(y.dtype in FLOATS and y.dtype.itemsize == 2 for y in self.task.outputs)

    @property
    def scalars(self) -> Array:
        values = np.array([*self.task.scalars, 0], np.float64)  # C++ has no empty arrays
        return values.view(f"V{values.nbytes}")

    def walks(
        self, swept: Extent, used: Sequence[int], kept: Extent = frozenset()
    ) -> tuple[Walks, list[bool]]:
        """The loops over some slots, and whether each loop is along `kept` axes."""
        marks = [
            dense_in_order(within(self.task.shape, each), self.order, 1) for each in (swept, kept)
        ]
        loops = loops_over(marks[0].shape, [*marks, *(self.views[slot] for slot in used)], 0)
        dtypes = [self.slots[slot].dtype for slot in used]
        in_elements = [
            Loop(size, tuple(s // x.itemsize for s, x in zip(strides, dtypes, strict=True)))
            for size, (_, _, *strides) in loops
        ]
        walks = Walks(in_elements, dtypes, [self.aligned[slot] for slot in used])
        return walks, [bool(loop.strides[1]) for loop in loops]

    def pack(self, swept: Extent, used: Sequence[int]) -> int:
        """As many elements as fit in one load of the widest array that is not broadcast."""
        whole = [slot for slot in used if self.slots[slot].extent == swept] or used
        return PACK_BYTES // max(self.slots[slot].dtype.itemsize for slot in whole)

    def kernel(
        self,
        name: str,
        stages: Sequence[Stage],
        walks: Walks,
        macros: Mapping[str, object],
        body: str,
    ) -> Any:
        steps = walk(expr for stage in stages for expr in stage.expressions)
        dtypes = {*walks.dtypes, *(step.dtype for step in steps)}
        defined = {"SCALARS": len(self.task.scalars) + 1, **macros}
        source = program(["walk.cuh", f"{name}.cuh"], dtypes, defined, body)
        return function(source, f"opsreg_{name}", self.device.index)
