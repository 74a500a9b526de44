"""The two halves of a dense layer: the matrix product and the bias."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, in_one_dtype, is_one, summed_like
from opsreg.core.dtypes import INTEGERS, promote
from opsreg.core.spec import Shape
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec
from opsreg.formula.expr import Expr

family = Family("linalg")


def _align_bias(x: TensorSpec, bias: TensorSpec, channels_first: bool) -> dict[str, Shape]:
    return {"bias": bias.shape + (1,) * (x.rank - 2 if channels_first else 0)}


@family.elementwise(
    synonyms=["bias_add"],
    gradient_synonyms=["BiasAddGrad"],
    attributes=[Attribute("channels_first", "bool", False, "Add along axis 1.", position="b0")],
    shapes=lambda channels_first: {
        "x": "_ channels ..." if channels_first else "... channels",
        "bias": "channels",
    },
    align=_align_bias,
    samples=[Sample((2, 3, 4), (4,)), Sample((2, 3, 4, 5), (3,), channels_first=True)],
)
def biasadd(x: Expr, bias: Expr, *, channels_first: bool) -> Expr:
    """x plus a vector along its last axis, or along axis 1."""
    return x + bias


def product_shapes(
    transpose_x: bool = False, transpose_y: bool = False, transpose_z: bool = False
) -> dict[str, list[str]]:
    matrices = "*batch columns rows" if transpose_z else "*batch rows columns"
    return {
        "x": ["*#batch inner rows" if transpose_x else "*#batch rows inner", "inner"],
        "y": ["*#batch columns inner" if transpose_y else "*#batch inner columns", "inner"],
        "z": [matrices, "*batch rows", "*batch columns", ""],
    }


def dtypes_combine(x: TensorSpec, y: TensorSpec) -> None:
    """An integer dtype holds the values of both x and y."""
    if promote(x.dtype, y.dtype) not in INTEGERS:
        raise Mismatch("y", f"a dtype that makes integers with {x.dtype}", y.dtype)


class _Factor(NamedTuple):
    """A stack of matrices, which may be stored transposed."""

    stored: Tensor
    is_transposed: bool

    @property
    def T(self) -> "_Factor":
        return _Factor(self.stored, not self.is_transposed)


def _with_taller_matrices(factor: _Factor, rank: int, joined: Sequence[int]) -> _Factor:
    """The matrices along some batch axes, one below the other."""
    x = factor.stored
    x = x if x.ndim == rank else ops.expand_dims(x, list(range(rank - x.ndim)))
    kept = [axis for axis in range(rank - 2) if axis not in joined]
    matrix = [rank - 1, rank - 2] if factor.is_transposed else [rank - 2, rank - 1]
    perm = [*kept, *joined, *matrix]
    x = x if perm == sorted(perm) else ops.transpose(x, perm=perm)
    if not kept:
        return _Factor(ops.flatten_2d(x, axis=-1), False)
    rows = math.prod(x.shape[len(kept) : -1])
    return _Factor(ops.reshape(x, [*x.shape[: len(kept)], rows, x.shape[-1]]), False)


def _summed_product(left: _Factor, right: _Factor, like: _Factor, alpha: float) -> Tensor:
    """left @ right, summed over the batch axes that `like` lacks, and stored as it is.

    Those axes join the inner one, so that there is no matrix for each term of the sum.
    """
    if like.is_transposed:
        left, right = right.T, left.T
    stacks = left.stored, right.stored, like.stored
    rank = max(each.ndim for each in stacks)
    batches = zip(*((1,) * (rank - each.ndim) + each.shape[:-2] for each in stacks), strict=True)
    joined = [
        axis
        for axis, (a, b, own) in enumerate(batches)
        if is_one(own) and not is_one(a) and not is_one(b)
    ]
    if joined:
        left = _with_taller_matrices(left.T, rank, joined).T
        right = _with_taller_matrices(right, rank, joined)
    flags = {"transpose_x": left.is_transposed, "transpose_y": right.is_transposed}
    product = ops.matmul(left.stored, right.stored, alpha=alpha, **flags)
    if joined and product.ndim + like.stored.ndim > 4:
        product = ops.expand_dims(product, joined)
    return summed_like(product, like.stored, last=2)


def _matmul_gradient(
    x: Tensor, y: Tensor, g: Tensor, *, alpha: float, beta: float, **flags: bool
) -> tuple[Tensor, Tensor]:
    """A vector is a matrix of one row on the left, and of one column on the right."""
    x, y, g = in_one_dtype([x, y, g])
    a = _Factor(x, flags["transpose_x"]) if x.ndim > 1 else _Factor(x[None], False)
    b = _Factor(y, flags["transpose_y"]) if y.ndim > 1 else _Factor(y[:, None], False)
    lost = [axis for axis, each in ((-2, x), (-1, y)) if each.ndim == 1]
    c = _Factor(ops.expand_dims(g, lost), False) if lost else _Factor(g, flags["transpose_z"])
    dx, dy = _summed_product(c, b.T, a, alpha), _summed_product(a.T, c, b, alpha)
    return dx if x.ndim > 1 else ops.squeeze(dx, [0]), dy if y.ndim > 1 else ops.squeeze(dy, [1])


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
    shapes=product_shapes,
    dtype_of={"z": "x y"},
    reads_out="beta",
    gradient_rule=_matmul_gradient,
    samples=[
        Sample((3, 4), (4, 5)),
        Sample((4, 3), (5, 4), transpose_x=True, transpose_y=True, alpha=-1.5),
        Sample((2, 1, 3, 4), (3, 4, 2), transpose_z=True),
        Sample((4,), (2, 4, 3)),
        Sample((2, 3, 4), (4,)),
        Sample((4,), (4,)),
    ],
)

family.declare(
    "wrapping_matmul",
    "`matmul` for integers, in their own dtype: a sum that overflows wraps around.",
    inputs=[Input("x", INTEGERS), Input("y", INTEGERS)],
    outputs=[Output("z", INTEGERS)],
    attributes=[Attribute("transpose_x", "bool", False), Attribute("transpose_y", "bool", False)],
    shapes=lambda transpose_x, transpose_y: product_shapes(transpose_x, transpose_y),
    dtype_of={"z": "x y"},
    constraints=[dtypes_combine],
    samples=[
        Sample((2, 3, 4), (4, 5)),
        Sample((4, 3), (2, 5, 4), transpose_x=True, transpose_y=True),
        Sample((4,), (4,)),
        Sample(np.ones(2, "int8"), np.ones(2, "uint64"), violates="dtypes_combine"),
    ],
)
