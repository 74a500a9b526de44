"""Resizing and its gradient: a remapping for nearest, and otherwise a filter along each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.image.resize import Stretch, fill_value, filter_tables, stretches_of
from ...portable.indexed import run_formula
from ..arrays.index_tables import LONGEST_TABLE
from ..arrays.launching import Function, tuned
from ..arrays.sparse_filter import SparseMatrix, filters
from ..conv.channels_last import in_either_layout, remapping_either_layout


def _filters(x: TensorSpec, y: TensorSpec, given: Any) -> dict[Stretch, tuple[Array, Array]]:
    """Each resized axis's indices and weights. It is empty if any would be too large to keep."""
    stretches = stretches_of(x, y, given)
    if any(max(each.length, each.resized) > LONGEST_TABLE // 4 for each in stretches):
        return {}
    options = tuple(item for item in given.items() if isinstance(item[1], str | int | float))
    return {each: run_formula(filter_tables, stretch=each, given=options) for each in stretches}


def _entries(index: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The output, the input and the weight of each tap that has any."""
    outputs, taps = np.nonzero(weight)
    return outputs, index[outputs, taps], weight[outputs, taps]


@tuned("resize")
def _resize(x: TensorSpec, **given: Any) -> Function | None:
    tables, shape = _filters(x, given["outputs"][0], given), sizes_of(x)
    if not tables:
        return None
    if given["mode"] == "nearest":
        maps = {each.axis: np.where(w, index, -1)[:, 0] for each, (index, w) in tables.items()}
        remap = remapping_either_layout(shape, maps, x.dtype.itemsize)
        fill = fill_value(x.dtype, given)
        return None if remap is None else lambda x, *_: remap(x, fill)
    if x.dtype not in FLOATS or not all(weight.any(axis=1).all() for _, weight in tables.values()):
        return None
    matrices = [SparseMatrix(s.axis, s.resized, *_entries(*pair)) for s, pair in tables.items()]

    def make(sizes: Sequence[int], moved: int) -> Function:
        return filters(sizes, [m._replace(axis=m.axis - moved) for m in matrices], x.dtype, x.dtype)

    apply = in_either_layout(shape, [each.axis for each in matrices], make)
    return lambda x, *_: apply(x)


@tuned("_resize_transposed")
def _gradient(x: TensorSpec, g: TensorSpec, **given: Any) -> Function | None:
    tables, matrices = _filters(x, g, given), []
    if not tables or x.dtype not in FLOATS:
        return None
    for stretch, pair in reversed(tables.items()):
        outputs, inputs, weights = _entries(*pair)
        matrices.append(SparseMatrix(stretch.axis, stretch.length, inputs, outputs, weights))
    apply = filters(sizes_of(g), matrices, g.dtype, x.dtype)
    return lambda *inputs: apply(inputs[-1])
