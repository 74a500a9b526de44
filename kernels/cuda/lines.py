"""Launches the kernels that are built on lines.cuh."""

from collections.abc import Mapping, Sequence

import cupy

from opsreg.core.dtypes import Array, DType, compute_dtype
from opsreg.core.kernel import Device

from ..common.lines import Lines, c_ordered, copied_into
from .nvrtc import c_type, function, program, struct
from .walks import PACK_BYTES, is_aligned

TILE_BYTES = 64
"""How much of its line each thread holds at a time."""
WARP, SMALL_BLOCK, LARGEST_BLOCK = 32, 128, 512


def _block(lines: Lines, held: int) -> tuple[tuple[int, int], int]:
    """A block's shape, and how many lines it takes."""
    needed = -(-lines.length // held)
    team = 1 << (needed - 1).bit_length()
    if lines.inner > 1:
        team = min(team, LARGEST_BLOCK // WARP)
        across = max(WARP, SMALL_BLOCK // team)
        return (across, team), across
    if team <= WARP:
        return (team, SMALL_BLOCK // team), SMALL_BLOCK // team
    return (min(-(-needed // WARP) * WARP, LARGEST_BLOCK), 1), 1


class LineKernel:
    """A kernel whose one output has the shape of its first input.

    Its parameters are the inputs in C order, the output, the geometry, a pointer and a stride for
    each vector that all lines share, and the scalars. T0, T1 ... are those arrays' types.
    """

    def __init__(
        self,
        op: str,
        file: str,
        lines: Lines,
        dtypes: Sequence[DType],
        result: DType,
        device: Device,
        macros: Mapping[str, object],
    ) -> None:
        pack = PACK_BYTES // max(each.itemsize for each in dtypes)
        held = pack * TILE_BYTES // PACK_BYTES
        defined = {
            **{f"T{position}": c_type(each) for position, each in enumerate(dtypes)},
            "REAL": c_type(compute_dtype(*dtypes)),
            "ROUNDS_TO_16_BITS": int(result.itemsize == 2),
            "ADJACENT": int(lines.inner == 1),
            "HELD": held,
            "LARGEST_BLOCK": LARGEST_BLOCK,
            "PACK": pack,
            "KERNEL_NAME": f"opsreg_{op}",
            **macros,
        }
        source = program(["lines.cuh", file], dtypes, defined)
        self._kernel = function(source, f"opsreg_{op}", device.index)
        self._block, lines_per_block = _block(lines, held)
        count = lines.outer * lines.inner
        self._grid = (-(-count // lines_per_block),)
        self._result = result
        self._unpacked, self._packed = (
            struct([count, lines.length, lines.inner, packed])
            for packed in (False, lines.length % pack == 0)
        )

    def run(
        self,
        inputs: Sequence[Array],
        outs: Sequence[Array] | None,
        vectors: Sequence[Array] = (),
        scalars: Sequence[object] = (),
    ) -> tuple[Array]:
        out = outs[0] if outs else None
        result = c_ordered(cupy, out, inputs[0].shape, self._result)
        arrays = [*map(cupy.ascontiguousarray, inputs), result]
        can_pack = all(is_aligned(a) and a.flags.c_contiguous for a in (*arrays, *vectors))
        shared = [word for v in vectors for word in (v, v.strides[0] // v.itemsize)]
        geometry = self._packed if can_pack else self._unpacked
        self._kernel(self._grid, self._block, (*arrays, geometry, *shared, *scalars))
        return (copied_into(result, out),)
