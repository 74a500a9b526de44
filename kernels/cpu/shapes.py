"""Tiling, as a strided copy. The family's other ops give views."""

from collections.abc import Sequence

import numpy as np

from opsreg.core.spec import TensorSpec, sizes_of

from ..portable.shape.shapes import paired
from .copying import copy_into
from .moving import Function, tuned


@tuned("tile")
def _tile(x: TensorSpec, repeats: TensorSpec, outputs: Sequence[TensorSpec]) -> Function | None:
    (single, tiled), shape = paired(sizes_of(x), repeats.contents), sizes_of(outputs[0])
    if single == tiled:
        return None
    return lambda x, _: copy_into(np.empty(tiled, x.dtype), x.reshape(single)).reshape(shape)
