"""What the two kinds of generated kernel, for maps and for lines, have in common."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.kernel import Device
from opsreg.formula.expr import Extent, walk

from ..common.elementwise import Elementwise, within
from ..common.layout import Loop, dense_in_order, loops_over
from ..common.stages import Slot, Stage
from .nvrtc import function, program
from .walks import PACK_BYTES, Walks

Launch: TypeAlias = Callable[[MutableMapping[Hashable, Array]], None]
"""Takes the arrays by slot, and adds the temporaries that it fills."""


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
        return int(np.prod(within(self.task.shape, extent), dtype=object))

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
