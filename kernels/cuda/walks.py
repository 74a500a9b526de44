"""Describes strided arrays to walk.cuh."""

import math
from collections.abc import Sequence

import attrs

from opsreg.core.dtypes import Array, DType

from ..common.addressing import divisor_words
from ..common.layout import Loop
from .nvrtc import c_type, struct

PACK_BYTES = 16
USUAL_LOOPS = 5
"""Any number of loops up to this takes the same compiled kernel."""
LARGEST_32_BIT = 2**31 - 2**24
"""With room for a block to overshoot the end."""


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

    @property
    def reach(self) -> int:
        """The largest index or offset."""
        extents = (
            sum(abs(loop.strides[position]) * (loop.size - 1) for loop in self.loops)
            for position in range(len(self.dtypes))
        )
        return max(math.prod(loop.size for loop in self.loops), *extents)

    def macros(
        self, inputs: int, packed: Sequence[bool], most_loops: int, reach: int
    ) -> dict[str, object]:
        """What walk.cuh needs defined. `packed` covers the inputs and the outputs to store."""
        entries = [
            f"F({position}, {c_type(self.dtypes[position])}, {int(flag)})"
            for position, flag in enumerate(packed)
        ]
        return {
            "ARRAYS": len(self.dtypes),
            "EACH_INPUT(F)": " ".join(entries[:inputs]),
            "EACH_OUTPUT(F)": " ".join(entries[inputs:]),
            "MOST_LOOPS": most_loops,
            "NEEDS_64_BITS": int(reach > LARGEST_32_BIT),
        }


def walk_argument(loops: Sequence[Loop], arrays: int, most_loops: int) -> Array:
    """The `Walk` struct for these loops. Strides that are left out are 0."""
    words = [math.prod(loop.size for loop in loops), max(1, len(loops))]
    for loop in [*loops, *[Loop(1, ())] * (most_loops - len(loops))]:
        multiplier, shift = divisor_words(loop.size)
        words += [loop.size, multiplier, shift, *loop.strides, *[0] * (arrays - len(loop.strides))]
    return struct(words)
