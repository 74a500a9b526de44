"""Pixel blocks, as strided copies."""

from collections.abc import Sequence

from opsreg.core.spec import TensorSpec, sizes_of

from ..portable.shape.rearrangement import spread_blocks, stacked_blocks
from .copying import copied
from .moving import Function, tuned


@tuned("depth_to_space", "space_to_depth_bp", "space_to_depth", "depth_to_space_bp")
def _rearrange(op: str, block_size: int, mode: str, outputs: Sequence[TensorSpec]) -> Function:
    blocks = spread_blocks if op in ("depth_to_space", "space_to_depth_bp") else stacked_blocks
    shape = sizes_of(outputs[0])
    return lambda *inputs: copied(blocks(inputs[-1], block_size, mode)).reshape(shape)
