"""Tiling, and reshaping what no view can, as strided copies."""

from collections.abc import Sequence

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.spec import TensorSpec, sizes_of

from ..portable.shape.shapes import paired
from .copying import copied, copy_into
from .moving import Function, tuned
from .pool import WAKE_ELEMENTS


@tuned("tile")
def _tile(x: TensorSpec, repeats: TensorSpec, outputs: Sequence[TensorSpec]) -> Function | None:
    (single, tiled), shape = paired(sizes_of(x), repeats.contents), sizes_of(outputs[0])
    if single == tiled:
        return None
    return lambda x, _: copy_into(np.empty(tiled, x.dtype), x.reshape(single)).reshape(shape)


@tuned("reshape", "flatten_2d", "reshape_bp", "flatten_2d_bp")
def _reshape(op: str, x: TensorSpec, outputs: Sequence[TensorSpec]) -> Function | None:
    shape, position = sizes_of(outputs[0]), -1 if op.endswith("_bp") else 0

    def run(*inputs: Array) -> Array:
        try:
            return inputs[position].reshape(shape, copy=False)
        except ValueError:
            return copied(inputs[position]).reshape(shape)

    return run if (x.size or 0) >= WAKE_ELEMENTS else None
