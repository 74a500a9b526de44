"""Products, diagonals, solvers and factorizations."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, rounded_once
from opsreg.catalogue.signatures import axis_names
from opsreg.core.opdef import Sample
from opsreg.core.rules import normal_axes, shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import INT32, expect, vector
from opsreg.nd4j.declaring import form, respell, vjp
from opsreg.nd4j.kinds import Amount, Float, IndexType, Ints, Number, Real

respell(__name__, "matrix_set_diag", "matrix_set_diag MatrixSetDiag")

_MATRIX = np.array([[2.0, -1.0, 0.5], [1.0, 3.0, -0.25], [-4.0, 0.75, 1.5]])
_PAIRED: Any = {"axes": (1, 1, 1, 0)}


def _paired_axes(axes: Ints) -> tuple[Ints, Ints]:
    count = axes[0] if axes else -1
    fits = len(axes) >= 2 * count + 2 > 0 and axes[count + 1] == count
    expect(fits, "axes", "a count and the axes of a, then that count and the axes of b", axes)
    return axes[1 : count + 1], axes[count + 2 : 2 * count + 2]


def _product_shapes(axes: Ints, a_rank: int, b_rank: int) -> dict[str, str]:
    shapes = {}
    for name, rank, listed in zip("ab", (a_rank, b_rank), _paired_axes(axes), strict=True):
        summed = {axis: f"k{pair}" for pair, axis in enumerate(normal_axes(listed, rank))}
        shapes[name] = " ".join(summed.get(axis, f"{name}{axis}") for axis in range(rank))
    return shapes


@form(
    Sample((2, 3), (3, 4), **_PAIRED),
    synonyms="tensordot",
    shapes=_product_shapes,
    gives="a b",
    own_bp=True,
)
def tensormmul(a: Real, b: Real, *, axes: Ints) -> Any:
    """`contract`. The list is a count and the axes of a, then a count and the axes of b."""
    a_axes, b_axes = _paired_axes(axes)
    return ops.contract(a, b, a_axes=a_axes, b_axes=b_axes)


@form(Sample((2, 3), (3, 4), (2, 4), **_PAIRED), outputs="da db", shapes=tensormmul)
def tensormmul_bp(a: Float, b: Float, g: Float, *, axes: Ints) -> Any:
    """The gradient of `tensormmul`. A single number in g stands for all."""
    if g.shape in ((), (1,), (1, 1)):
        g = ops.broadcast_to(ops.reshape(g, ()), tensormmul(a, b, axes=axes).shape)
    return vjp(tensormmul)(a, b, g, axes=axes)


def _stored(given: dict[str, Any]) -> list[tuple[str, int, int, bool]]:
    """For the As and the Bs: the name of the stride, the rows and columns as stored, the flag."""
    m, n, k = given["m"], given["n"], given["k"]
    turn_a, turn_b = (given[name] in (1, 112) for name in ("transpose_a", "transpose_b"))
    return [
        ("lda", k, m, True) if turn_a else ("lda", m, k, False),
        ("ldb", n, k, True) if turn_b else ("ldb", k, n, False),
    ]


def matrices_fit(matrices: tuple[TensorSpec, ...], count: int, **given: Any) -> None:
    """There are `count` As and Bs, each with as many elements as its sizes and stride ask for."""
    expect(len(matrices) == 2 * count, "matrices", f"{count} As and {count} Bs", len(matrices))
    for at, x in enumerate(matrices):
        name, rows, columns, transposed = _stored(given)[at // count]
        expect(given[name] >= rows, name, f"{rows} or more", given[name])
        shapes = [(columns, given[name])] + [(given[name], columns)] * (not transposed)
        fits = not all(shapes_differ(x.shape, each) for each in shapes)
        expect(fits, f"matrices[{at}]", f"shape {' or '.join(map(str, shapes))}", x.shape)


def _in_column_order(x: Any, rows: int, columns: int, stride: int, transposed: bool) -> Any:
    """The matrix that the BLAS reads from the buffer of x."""
    by_column = ops.reshape(x, (columns, stride))[:, :rows]
    return by_column if transposed else by_column.T


_GEMM = {"m": 2, "n": 4, "k": 3, "lda": 3, "ldb": 4, "ldc": 2, "count": 1}


@form(
    Sample((1,), (1,), (2, 3), (3, 4), transpose_a=1, transpose_b=1, **_GEMM),  # type: ignore[arg-type]
    defaults={"transpose_a transpose_b m n k lda ldb ldc count": int},
    choices={"transpose_a transpose_b": (0, 1, 111, 112)},
    outputs="*products",
    shapes={"alphas betas": vector("count"), "products": "m n"},
    ranges=dict.fromkeys(_GEMM, "[1, inf)"),
    constraints=[matrices_fit],
    gradient=False,
)
@rounded_once
def batched_gemm(alphas: Float, betas: Float, *matrices: Float, **given: int) -> Any:
    """alpha * A @ B for `count` As and then as many Bs. 1 or 112 transposes.

    As in the BLAS, the elements are read in column order: for C-ordered arrays, transposing both
    gives the plain product. betas is unused, since the results start at 0.
    """
    count = given["count"]
    lefts, rights = (
        [_in_column_order(x, rows, columns, given[stride], transposed) for x in side]
        for side, (stride, rows, columns, transposed) in zip(
            (matrices[:count], matrices[count:]), _stored(given), strict=True
        )
    )
    return tuple(flat(alphas)[i] * (lefts[i] @ rights[i]) for i in range(count))


@form(Sample((2, 3)), synonyms="MatrixDiag")
def diag(x: Number) -> Any:
    """x on the diagonal of shape x.shape + x.shape. A scalar, a row or a column is a vector."""
    shape = flat(x).shape if x.ndim == 0 or (x.ndim == 2 and 1 in x.shape) else x.shape
    return ops.reshape(ops.matrix_diag(flat(x)), shape * 2)


def _halves(x_rank: int) -> dict[str, str]:
    expect(x_rank > 0 and x_rank % 2 == 0, "x", "an even rank of 2 or more", f"rank {x_rank}")
    half = " ".join(axis_names(x_rank // 2))
    return {"x": f"{half} {half}", "y": half}


@form(Sample((2, 3, 2, 3)), synonyms="DiagPart", shapes=_halves)
def diag_part(x: Number) -> Any:
    """The inverse of `diag`."""
    half = x.shape[: x.ndim // 2]
    return ops.reshape(ops.matrix_diag_part(ops.reshape(x, [math.prod(half)] * 2)), half)


@form(synonyms="band_part", shapes={"x y": "*batch rows columns"})
def matrix_band_part(x: Number, lower: int, upper: int) -> Any:
    """x within so many diagonals below and above the main one. A negative count keeps all."""
    lowest, highest = None if lower < 0 else -lower, None if upper < 0 else upper
    return ops.matrix_band(x, lowest=lowest, highest=highest)


@form(shapes={"x": ["*batch rows columns", "n"], "y": ["*batch rows columns", "n n"]})
def triu(x: Number, *, diagonal: int = 0) -> Any:
    """x on and above a diagonal. A vector is first repeated as the rows of a square."""
    matrices = ops.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    return ops.matrix_band(matrices, lowest=diagonal)


@form(
    Sample(_MATRIX[:, :2], (3, 2)),
    synonyms="MatrixSolveLs",
    twin="solve_ls",
    b="fast",
    shapes={"a": "*batch m n", "b": "*batch m k", "y": "*batch n k"},
)
def lstsq(a: Float, b: Float, *, ridge: Amount = 0, fast: bool = True) -> Any:
    """`least_squares`. The ridge counts only if `fast`."""
    return ops.least_squares(a, b, ridge=ridge if fast else 0)


@form(
    Sample(_MATRIX),
    i="dtype",
    outputs="factors rows",
    shapes={"a factors": "*batch n n", "rows": "*batch n"},
    dtype_of={"factors": "a"},
)
def lu(a: Float, *, dtype: IndexType = INT32) -> Any:
    """`lu_factors`, with the rows in this dtype."""
    factors, rows = ops.lu_factors(a)
    return factors, as_dtype_of(rows, dtype)


@form(Sample(_MATRIX), outputs="s u? v?", shapes={"a": "*batch m n", "s": "*batch min(m,n)"})
def svd(a: Float, *, full: bool = False, vectors: bool = True, threshold: int = 16) -> Any:
    """The singular values, and with `vectors` u and v. The threshold changes nothing."""
    return ops.svd_factors(a, full=full) if vectors else ops.singular_values(a)
