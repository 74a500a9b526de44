"""A stage without reductions, as one launch for any strides."""

from collections.abc import Hashable, MutableMapping

import cupy

from opsreg.core.dtypes import Array

from ..common.stages import Stage
from .nvrtc import c_type
from .printer import statements
from .walks import Launch, Setting

THREADS = 256
BATCHES = 2


def map_launch(stage: Stage, setting: Setting) -> Launch:
    used = stage.reads + stage.writes
    walks, _ = setting.walks(stage.extent, used)
    dense = [walks.is_dense(position) for position in range(len(used))]
    pack, batches = (
        (setting.pack(stage.extent, used), BATCHES) if dense[len(stage.reads)] else (1, 4)
    )
    macros = walks.macros(len(stage.reads), dense)
    macros |= {"PACK": pack, "BATCHES": batches, "THREADS": THREADS}
    elements = [f"batch.of{position}.items[n]" for position in range(len(used))]
    targets = [
        f"{x} = ({c_type(dtype)})({{}});" for x, dtype in zip(elements, walks.dtypes, strict=True)
    ]
    body = statements(
        stage.expressions, elements, targets[len(stage.reads) :], setting.rounds_to_16_bits
    )
    header = "template <int N> INLINE void formula(Batch<N>& batch, int n, const Scalars& scalars)"
    kernel = setting.kernel("map", [stage], walks, macros, f"{header} {body}")
    size = setting.size(stage.extent)
    grid = (-(-size // (THREADS * batches * pack)),)
    fixed = (setting.scalars, walks.argument(walks.loops))
    new = {slot: setting.slots[slot].dtype for slot in stage.writes if setting.is_temporary(slot)}

    def launch(arrays: MutableMapping[Hashable, Array]) -> None:
        for slot, dtype in new.items():
            arrays[slot] = cupy.ndarray(size, dtype)
        kernel(grid, (THREADS,), (*[arrays[slot] for slot in used], *fixed))

    return launch
