"""Diagonals and bands of matrices, which are the last two axes, and products over chosen axes."""

import math

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    Tensor,
    in_one_dtype,
    merged_last,
    positions,
    recorded,
    rounded_once,
)
from opsreg.core.dtypes import BOOL, FLOATS, NUMBERS, REALS
from opsreg.core.rules import normal_axes, shapes_differ
from opsreg.declaring import Attribute, Family, Mismatch, Sample, TensorSpec

family = Family("matrices")

_MATRICES = "*batch rows columns"
_DIAGONALS = "*batch min(rows,columns)"


def _in_band(x: Tensor, lowest: int | None, highest: int | None) -> Tensor:
    return recorded(x, "band_mask", x.shape[-2:], lowest=lowest, highest=highest, dtype=BOOL)


@family.define(
    dtypes=NUMBERS,
    attributes=[
        Attribute("lowest", "int", None, "The diagonal is 0. None is no limit."),
        Attribute("highest", "int", None, "The diagonal is 0. None is no limit."),
    ],
    shapes={"x": _MATRICES, "y": _MATRICES},
    dtype_of={"y": "x"},
    samples=[Sample((2, 3, 4), lowest=-1, highest=1)],
)
def matrix_band(x: Tensor, *, lowest: int | None, highest: int | None) -> Tensor:
    """x where column - row is from `lowest` to `highest`, and 0 elsewhere."""
    return ops.select(_in_band(x, lowest, highest), x, np.zeros((), x.dtype))


@family.define(
    dtypes=NUMBERS,
    shapes={"x": "*batch n", "y": "*batch n n"},
    dtype_of={"y": "x"},
    samples=[Sample((2, 3))],
)
def matrix_diag(x: Tensor) -> Tensor:
    """Square matrices with the last axis of x as their diagonal."""
    rows = ops.broadcast_to(x[..., None], (*x.shape, x.shape[-1]))
    return ops.matrix_band(rows, lowest=0, highest=0)


@family.define(
    dtypes=NUMBERS,
    shapes={"x": _MATRICES, "y": _DIAGONALS},
    dtype_of={"y": "x"},
    samples=[Sample((2, 3, 4))],
)
def matrix_diag_part(x: Tensor) -> Tensor:
    """The diagonal of each matrix."""
    *batch, rows, columns = x.shape
    places = positions(x, min(rows, columns)) * (columns + 1)
    return ops.gather(ops.reshape(x, (*batch, rows * columns)), places, axis=-1)


@family.define(
    dtypes=NUMBERS,
    shapes={"x": _MATRICES, "diagonal": _DIAGONALS, "y": _MATRICES},
    dtype_of={"diagonal": "x", "y": "x"},
    samples=[Sample((2, 3, 4), (2, 3)), Sample((3, 2), (2,))],
)
def matrix_set_diag(x: Tensor, diagonal: Tensor) -> Tensor:
    """x with new diagonals."""
    rows, columns = x.shape[-2:]
    lines = diagonal[..., None] if rows <= columns else diagonal[..., None, :]
    return ops.select(_in_band(x, 0, 0), lines, x)


@family.define(
    dtypes=REALS,
    shapes={"x": _MATRICES, "y": "*batch"},
    dtype_of={"y": "x"},
    samples=[Sample((2, 3, 4))],
)
def trace(x: Tensor) -> Tensor:
    """The sum of each matrix's diagonal."""
    return ops.reduce_sum(ops.matrix_diag_part(x), axes=-1)


@family.define(
    dtypes=REALS,
    shapes=dict.fromkeys(["a", "b", "y"], "*batch 3"),
    dtype_of={"y": "a b"},
    samples=[Sample((2, 3), (2, 3))],
)
@rounded_once
def cross(a: Tensor, b: Tensor) -> Tensor:
    """The cross product along the last axis."""
    (ax, ay, az), (bx, by, bz) = ([x[..., i] for i in range(3)] for x in (a, b))
    return ops.stack(ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx, axis=-1)


def sizes_pair_up(
    a: TensorSpec, b: TensorSpec, a_axes: tuple[int, ...], b_axes: tuple[int, ...]
) -> None:
    """a_axes and b_axes are distinct axes of a and of b, of the same sizes in turn."""
    of_a = tuple(a.shape[axis] for axis in normal_axes(a_axes, a.rank, "a_axes"))
    of_b = tuple(b.shape[axis] for axis in normal_axes(b_axes, b.rank, "b_axes"))
    if shapes_differ(of_a, of_b):
        raise Mismatch("b_axes", f"axes of the sizes {of_a}", f"sizes {of_b}")


@family.define(
    dtypes=REALS,
    constraints=[sizes_pair_up],
    samples=[
        Sample((2, 3, 4), (4, 5, 2), a_axes=(0, -1), b_axes=(2, 0)),
        Sample((2,), (3,)),
        Sample((2,), (3,), a_axes=(0,), b_axes=(0,), violates="sizes_pair_up"),
    ],
)
def contract(
    a: Tensor, b: Tensor, *, a_axes: tuple[int, ...] = (), b_axes: tuple[int, ...] = ()
) -> Tensor:
    """NumPy's tensordot: products summed over pairs of axes. The other axes of a come first."""
    sides = [merged_last(x, normal_axes(axes, x.ndim)) for x, axes in ((a, a_axes), (b, b_axes))]
    left, right = (ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])) for x in sides)
    left, right = in_one_dtype([left, right])
    product = ops.matmul if left.dtype in FLOATS else ops.wrapping_matmul
    shape = sides[0].shape[:-1] + sides[1].shape[:-1]
    return ops.reshape(product(left, right, transpose_y=True), shape)
