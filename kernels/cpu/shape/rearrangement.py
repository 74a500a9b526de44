"""Pixel blocks, as strided copies."""

from collections.abc import Sequence

from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.shape.rearrangement import spread_blocks, stacked_blocks
from ..arrays.launching import Function, tuned
from ..arrays.strided_copy import copied


@tuned("depth_to_space", "space_to_depth")
def _rearrange(op: str, block_size: int, mode: str, outputs: Sequence[TensorSpec]) -> Function:
    blocks = spread_blocks if op == "depth_to_space" else stacked_blocks
    shape = sizes_of(outputs[0])
    return lambda x: copied(blocks(x, block_size, mode)).reshape(shape)
