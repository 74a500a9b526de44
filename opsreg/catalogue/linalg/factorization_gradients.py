"""The gradient rules of solvers and factorizations."""

import functools
from collections.abc import Callable
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import Tensor, as_dtype_of, at_least, filled, positions
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS
from opsreg.core.opdef import as_tuple
from opsreg.core.registry import BUILTINS, lookup

Rule = Callable[..., Any]


def in_more_digits(name: str, rule: Rule) -> Rule:
    """The rule in float64, or in float32 for 16-bit floats.

    Rounded outputs are computed again, since the condition number would magnify their rounding.
    """

    @functools.wraps(rule)
    def wide(*inputs: Tensor, **keywords: Any) -> Any:
        op, sizes = lookup(BUILTINS, name), [x.dtype.itemsize for x in inputs if x is not None]
        dtype = FLOAT32 if max(sizes) == 2 else FLOAT64
        inputs = tuple(x if x is None else as_dtype_of(x, dtype) for x in inputs)
        saved = {part.name: keywords.pop(part.name) for part in op.outputs if part.name in keywords}
        if saved and min(sizes) < FLOAT64.itemsize:
            outputs = as_tuple(op(*inputs[: len(op.inputs)], **keywords))
            saved = dict(zip(saved, outputs, strict=True))
        saved = {key: as_dtype_of(y, dtype) if y.dtype in FLOATS else y for key, y in saved.items()}
        return rule(*inputs, **keywords, **saved)

    return wide


def _lower(a: Tensor, k: int = 0) -> Tensor:
    return ops.trilu(a, k, upper=False)


def _mirrored(a: Tensor) -> Tensor:
    """The symmetric matrix with the lower triangle of a."""
    return _lower(a) + _lower(a, -1).mT


def _of_matrix(x: Tensor, db: Tensor, transpose: bool) -> Tensor:
    return -x @ db.mT if transpose else -db @ x.mT


def solve(a: Tensor, b: Tensor, g: Tensor, *, transpose: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    db = ops.solve(a, g, transpose=not transpose)
    return _of_matrix(x, db, transpose), db


def triangular_solve(
    a: Tensor, b: Tensor, g: Tensor, *, lower: bool, transpose: bool, x: Tensor
) -> tuple[Tensor, Tensor]:
    db = ops.triangular_solve(a, g, lower=lower, transpose=not transpose)
    return ops.trilu(_of_matrix(x, db, transpose), upper=not lower), db


def least_squares(a: Tensor, b: Tensor, g: Tensor, *, ridge: float) -> tuple[Tensor, Tensor]:
    """The residual would magnify the rounding of a saved x."""
    x, db = ops.least_squares(a, b, ridge=ridge), ops.least_squares(a.mT, g, ridge=ridge)
    # Dividing by a twice would leave the range for a very small or very large matrix.
    unit = ops.stop_gradient(ops.reduce_max(abs(a), axes=(-2, -1), keepdims=True))
    unit = ops.select(unit > 0, unit, 1)
    unseen = g - a.mT @ (ops.least_squares(a.mT, g) if ridge else db)
    da = (b - a @ x) / unit @ ops.least_squares(a, db * unit).mT - db @ x.mT
    reached = ops.least_squares(a.mT, x)
    if ridge:  # Only a matrix of low rank has this term. For any other it is magnified rounding.
        reached = ops.select(_has_low_rank(a), (b - a @ x) / ridge, reached)
    return da + reached @ unseen.mT, db


def _has_low_rank(a: Tensor) -> Tensor:
    """As the kernel of `least_squares` judges it. The last two axes stay, with size 1."""
    s = ops.singular_values(ops.stop_gradient(a))[..., None]
    largest, smallest = (f(s, axes=-2, keepdims=True) for f in (ops.reduce_max, ops.reduce_min))
    return smallest <= largest * (at_least(*a.shape[-2:]) * 2.0**-52)


def matrix_inverse(a: Tensor, g: Tensor, *, y: Tensor) -> Tensor:
    return -(y.mT @ g @ y.mT)


def log_matrix_determinant(a: Tensor, g: Tensor) -> Tensor:
    return g[..., None, None] * ops.matrix_inverse(a).mT


def cholesky(a: Tensor, g: Tensor, *, y: Tensor) -> Tensor:
    half = ops.triangular_solve(y, _mirrored(y.mT @ _lower(g)) / 2, transpose=True)
    return ops.triangular_solve(y, half.mT, transpose=True)


def lu_factors(a: Tensor, g: Tensor, *, lu: Tensor, rows: Tensor) -> Tensor:
    lower = ops.matrix_set_diag(_lower(lu), filled(lu, list(rows.shape), 1))
    inner = _lower(lower.mT @ _lower(g, -1), -1) + ops.trilu(ops.trilu(g) @ ops.trilu(lu).mT)
    inner = ops.triangular_solve(lower, inner, transpose=True)
    permuted = ops.triangular_solve(lu, inner.mT, lower=False).mT
    places = ops.broadcast_to(rows[..., None], list(a.shape))
    return ops.scatter_elements(permuted, places, permuted, axis=-2)


def _leading_columns(g: Tensor, count: int) -> Tensor:
    """The upstream gradient of a factor, without the columns that `full` adds."""
    expected = "0 for the columns that full adds, which are arbitrary"
    return ops.ensure(g[..., :count], g[..., count:] == 0, argument="g", expected=expected)


def qr(a: Tensor, g: Tensor, g_r: Tensor, *, full: bool, q: Tensor, r: Tensor) -> Tensor:
    count = sum(a.shape[-2:]) - at_least(*a.shape[-2:])
    g_r = ops.zeros_like(r) if g_r is None else ops.trilu(g_r)
    if full:
        q, g = q[..., :count], _leading_columns(g, count)
        r, g_r = r[..., :count, :], g_r[..., :count, :]
    # The columns of a wide matrix past the square ones only pass through q.
    g = g + a[..., count:] @ g_r[..., count:].mT
    outer = g + q @ _mirrored(r[..., :count] @ g_r[..., :count].mT - g.mT @ q)
    square = ops.triangular_solve(r[..., :count], outer.mT, lower=False).mT
    return ops.concat(square, q @ g_r[..., count:], axis=-1)


def singular_values(a: Tensor, g: Tensor) -> Tensor:
    _, u, v = ops.svd_factors(a)
    return u * g[..., None, :] @ v.mT


def svd_factors(a: Tensor, g: Tensor, g_u: Tensor, g_v: Tensor, *, full: bool) -> Tensor:
    """Unlike the kernel, it refuses all equal singular values."""
    s, u, v = ops.svd_factors(a)
    count, row, column = s.shape[-1], s[..., None, :], s[..., None]
    g_u, g_v = (
        ops.zeros_like(factor) if upstream is None else _leading_columns(upstream, count)
        for factor, upstream in ((u, g_u), (v, g_v))
    )
    on_u, on_v, line = u.mT @ g_u, v.mT @ g_v, positions(s, count)
    gaps = ops.select(line[:, None] == line, row, row - column)
    expected = "distinct singular values above 0, for a second derivative"
    gaps = ops.ensure(gaps, abs(gaps) > row * 2.0**-48, argument="a", expected=expected)
    turns = ((on_u - on_u.mT) * row + (on_v - on_v.mT) * column) / (row + column) / gaps
    left = u @ (turns + ops.matrix_diag(g)) + (g_u - u @ on_u) / row
    return left @ v.mT + u / row @ (g_v - v @ on_v).mT
