"""The two halves of a dense layer: the matrix product and the bias."""

from typing import Any

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INTEGERS, promote
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import broadcast_shapes, broadcasts_conflict, differ, rank_at_least, rank_is
from opsreg.core.spec import Shape, TensorSpec
from opsreg.declaring.family import Family
from opsreg.formula.expr import Expr

family = Family("linalg")


def bias_matches_channels(x: TensorSpec, bias: TensorSpec, channels_first: bool) -> None:
    """bias is as long as the last axis of x, or as axis 1 with channels_first."""
    axis = 1 if channels_first else x.rank - 1
    if axis >= x.rank:
        raise Mismatch("x", "rank 2 or more with channels_first", f"shape {x.shape}")
    if differ(bias.shape[0], x.shape[axis]):
        expected = f"shape ({x.shape[axis]},), for axis {axis} of x of shape {x.shape}"
        raise Mismatch("bias", expected, f"shape {bias.shape}")


def _align_bias(x: TensorSpec, bias: TensorSpec, channels_first: bool) -> dict[str, Shape]:
    return {"bias": bias.shape + (1,) * (x.rank - 2 if channels_first else 0)}


@family.elementwise(
    synonyms=["bias_add"],
    gradient_synonyms=["BiasAddGrad"],
    attributes=[Attribute("channels_first", "bool", False, "Add along axis 1.", position="b0")],
    constraints=[rank_at_least("x", 1), rank_is("bias", 1), bias_matches_channels],
    align=_align_bias,
    samples=[
        Sample((2, 3, 4), (4,)),
        Sample((2, 3, 4, 5), (3,), channels_first=True),
        Sample((), (1,), violates="x_rank"),
        Sample((2, 3), (1, 3), violates="bias_rank"),
        Sample((2, 3), (2,), violates="bias_matches_channels"),
    ],
)
def biasadd(x: Expr, bias: Expr, *, channels_first: bool) -> Expr:
    """x plus a vector along its last axis, or along axis 1."""
    return x + bias


def _transposed(shape: Shape, flag: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if flag and len(shape) > 1 else shape


def inner_sizes_match(x: TensorSpec, y: TensorSpec, transpose_x: bool, transpose_y: bool) -> None:
    """After transposing, x has as many columns as y has rows."""
    columns = _transposed(x.shape, transpose_x)[-1]
    rows = _transposed(y.shape, transpose_y)[-min(2, y.rank)]
    if differ(columns, rows):
        expected = f"inner size {columns}, to match x of shape {x.shape}"
        raise Mismatch("y", expected, f"{rows} in shape {y.shape}")


def batches_broadcast(x: TensorSpec, y: TensorSpec) -> None:
    """The axes before the last two broadcast together."""
    if broadcasts_conflict(x.shape[:-2], y.shape[:-2]):
        expected = f"batch axes that broadcast with {x.shape[:-2]}, of x of shape {x.shape}"
        raise Mismatch("y", expected, f"{y.shape[:-2]} in shape {y.shape}")


def _product(
    x: TensorSpec, y: TensorSpec, transpose_x: bool, transpose_y: bool, transpose_z: bool
) -> TensorSpec:
    rows = _transposed(x.shape, transpose_x)[-2:-1]
    columns = _transposed(y.shape, transpose_y)[-1:] if y.rank > 1 else ()
    matrix = columns + rows if transpose_z else rows + columns
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return TensorSpec(batch + matrix, promote(x.dtype, y.dtype))


def dtypes_combine(x: TensorSpec, y: TensorSpec) -> None:
    """An integer dtype holds the values of both x and y."""
    if promote(x.dtype, y.dtype) not in INTEGERS:
        raise Mismatch("y", f"a dtype that makes integers with {x.dtype}", y.dtype)


_CONSTRAINTS: list[Any] = [
    rank_at_least("x", 1),
    rank_at_least("y", 1),
    inner_sizes_match,
    batches_broadcast,
]
_REFUSED = [
    Sample((), (2,), violates="x_rank"),
    Sample((2,), (), violates="y_rank"),
    Sample((2, 3), (2, 3), violates="inner_sizes_match"),
    Sample((2, 3, 4), (3, 4, 5), violates="batches_broadcast"),
]

family.declare(
    "matmul",
    """alpha * (x @ y) + beta * (what `out` held). Batches broadcast and vectors work as in NumPy.

    The flags transpose the last two axes of x, y and the result, and do nothing to a vector.
    A beta other than 0 needs `out`.
    """,
    synonyms=["mmul", "mMul", "gemm", "gemv", "dot"],
    inputs=["x", "y"],
    outputs=["z"],
    attributes=[
        Attribute("transpose_x", "bool", False, position="i0"),
        Attribute("transpose_y", "bool", False, position="i1"),
        Attribute("transpose_z", "bool", False, position="i2"),
        Attribute("alpha", "float", 1.0, position="t0"),
        Attribute("beta", "float", 0.0, position="t1"),
    ],
    constraints=_CONSTRAINTS,
    infer=_product,
    reads_out="beta",
    gradient=True,
    samples=[
        Sample((3, 4), (4, 5)),
        Sample((4, 3), (5, 4), transpose_x=True, transpose_y=True, alpha=-1.5),
        Sample((2, 1, 3, 4), (3, 4, 2), transpose_z=True),
        Sample((4,), (2, 4, 3)),
        Sample((2, 3, 4), (4,)),
        Sample((4,), (4,)),
        *_REFUSED,
    ],
)

family.declare(
    "wrapping_matmul",
    "`matmul` for integers, in their own dtype: a sum that overflows wraps around.",
    inputs=[Input("x", INTEGERS), Input("y", INTEGERS)],
    outputs=[Output("z", INTEGERS)],
    attributes=[Attribute("transpose_x", "bool", False), Attribute("transpose_y", "bool", False)],
    constraints=[*_CONSTRAINTS, dtypes_combine],
    infer=lambda **arguments: _product(**arguments, transpose_z=False),
    samples=[
        Sample((2, 3, 4), (4, 5)),
        Sample((4, 3), (2, 5, 4), transpose_x=True, transpose_y=True),
        Sample((4,), (4,)),
        *_REFUSED,
        Sample(np.ones(2, "int8"), np.ones(2, "uint64"), violates="dtypes_combine"),
    ],
)
