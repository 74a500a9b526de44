"""Solvers and factorizations on LAPACK or cuSOLVER, in float64, and the gradient of an SVD."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch

from ..support import in_float64
from .batches import by_pieces

_SINGULAR_GROWTH = 2.0**48
"""A solution that is this much larger than its right-hand side is mostly rounding error."""
_EPSILONS = {2: 2.0**-10, 4: 2.0**-23, 8: 2.0**-52}
"""By the bytes of a float."""


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `by_pieces`, for a function that gets its inputs in float64."""

    @by_pieces
    @functools.wraps(function)
    def kernel(xp: Any, *inputs: Array | None, **attributes: Any) -> Any:
        return function(xp, *(x if x is None else in_float64(x) for x in inputs), **attributes)

    return function


def _scipy(xp: Any) -> Any:
    return importlib.import_module("scipy.linalg" if xp is np else "cupyx.scipy.linalg")


def _t(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def _each(xp: Any, function: Callable[..., Array], like: Array, *stacks: Array) -> Array:
    """A function of single matrices over a batch. The results have the shape of `like`."""
    y = xp.empty(like.shape)
    for index in np.ndindex(like.shape[:-2]) if like.size else ():
        y[index] = function(*(stack[index] for stack in stacks))
    return y


def _require_finite(xp: Any, a: Array) -> None:
    if not xp.isfinite(a).all():
        raise Mismatch("a", "finite numbers", "NaN or infinity")


def _singular() -> Mismatch:
    return Mismatch("a", "invertible matrices", "a singular one")


@_kernel
def solve(xp: Any, a: Array, b: Array, *, transpose: bool = False) -> Array:
    a = _t(a) if transpose else a
    if a.size == 0:
        return b
    # Rounding seldom leaves a pivot of exactly 0, so one more column measures the conditioning.
    # Scaling a row or a column of a does not change the verdict.
    sizes = abs(a)
    scales = (sizes / sizes.max(axis=-1, keepdims=True)).max(axis=-2, keepdims=True)
    uneven = xp.sin(xp.arange(1.0, a.shape[-1] + 1) ** 2)[:, None]
    probe = xp.divide(sizes, scales, out=sizes).max(axis=-1, keepdims=True) * uneven
    del sizes
    try:
        x = xp.linalg.solve(a, xp.concatenate([b, probe], axis=-1))
    except np.linalg.LinAlgError:
        raise _singular() from None
    is_sound = abs(x[..., -1] * scales[..., 0, :]).max(axis=-1) < _SINGULAR_GROWTH
    if not is_sound.all() and not (is_sound | ~xp.isfinite(a).all(axis=(-2, -1))).all():
        raise _singular()
    return x[..., :-1]


def _substituted(xp: Any, a: Array, b: Array, lower: bool) -> Array:
    """Solves for one row of every system at a time."""
    x, rows = xp.empty(b.shape), range(a.shape[-1])
    for i in rows if lower else reversed(rows):
        known = slice(i) if lower else slice(i + 1, None)
        taken = a[..., i, None, known] @ x[..., known, :]
        x[..., i, :] = (b[..., i, :] - taken[..., 0, :]) / a[..., i, i, None]
    return x


@_kernel
def triangular_solve(xp: Any, a: Array, b: Array, *, lower: bool, transpose: bool = False) -> Array:
    if (a.diagonal(0, -2, -1) == 0).any():
        raise _singular()
    if a.size > a.shape[-1] ** 3:  # more matrices than rows
        return _substituted(xp, _t(a) if transpose else a, b, lower != transpose)
    options = {"lower": lower, "trans": int(transpose), "check_finite": False}
    return _each(xp, lambda m, y: _scipy(xp).solve_triangular(m, y, **options), b, a, b)


@_kernel
def matrix_inverse(xp: Any, a: Array) -> Array:
    return solve(xp, a, xp.broadcast_to(xp.eye(a.shape[-1]), a.shape))


@_kernel
def log_matrix_determinant(xp: Any, a: Array) -> Array:
    return xp.linalg.slogdet(a)[1]


def _indefinite() -> Mismatch:
    return Mismatch("a", "positive definite matrices", "a singular or indefinite one")


@_kernel
def cholesky(xp: Any, a: Array) -> Array:
    _require_finite(xp, a)
    roots = xp.sqrt(abs(a.diagonal(0, -2, -1)))
    if (a != _t(a)).any():
        if (abs(a - _t(a)) > 2.0**-8 * roots[..., None] * roots[..., None, :]).any():
            raise Mismatch("a", "symmetric matrices", "one that is not")
        a = a / 2 + _t(a) / 2
    try:
        y = xp.linalg.cholesky(_t(a))  # in the order that LAPACK reads
    except np.linalg.LinAlgError:
        raise _indefinite() from None
    # What is left of a pivot after cancellation must be more than rounding error.
    if not (y.diagonal(0, -2, -1) > roots * _SINGULAR_GROWTH**-0.5).all():
        raise _indefinite()
    return y


def _real_root(a: Array) -> Array:
    # Asked first, because SciPy only warns about a singular matrix, and then may return nonsense.
    values = np.linalg.eigvals(a)
    tiny = abs(values).max() / _SINGULAR_GROWTH
    if ((values.real < -tiny) & (abs(values.imag) <= tiny)).any():
        raise Mismatch("a", "matrices with a real square root", "a negative eigenvalue")
    if (a == a.T).all():
        values, vectors = np.linalg.eigh(a)
        return vectors * np.sqrt(values.clip(0)) @ vectors.T
    if (abs(values) <= tiny).any():
        raise Mismatch("a", "invertible or symmetric matrices", "a singular one")
    return _scipy(np).sqrtm(a).real


@_kernel
def sqrtm(xp: Any, a: Array) -> Array:
    _require_finite(xp, a)
    return _each(xp, _real_root, a, a)


@_kernel
def _sylvester(xp: Any, a: Array, b: Array) -> Array:
    def of_one(a: Array, b: Array) -> Array:
        return _scipy(np).solve_sylvester(a, a, b) if np.isfinite(b).all() else b * np.nan

    return _each(xp, of_one, a, a, b)


@_kernel
def lu_factors(xp: Any, a: Array) -> tuple[Array, Array]:
    lu, rows = xp.empty(a.shape), np.empty(a.shape[:-1], np.int64)
    # LAPACK's own routine, because `lu_factor` warns about a pivot of 0.
    factor = _scipy(xp).lapack.dgetrf if xp is np else _scipy(xp).lu_factor
    for index in np.ndindex(a.shape[:-2]) if a.size else ():
        lu[index], swaps, *_ = factor(a[index])
        order = list(range(len(swaps)))
        for row, other in enumerate(swaps.tolist()):
            order[row], order[other] = order[other], order[row]
        rows[index] = order
    if (lu.diagonal(0, -2, -1) == 0).any():
        raise _singular()
    return lu, xp.asarray(rows)


def _leading_columns(xp: Any, g: Array | None, like: Array) -> Array:
    """The upstream gradient of a factor, without the columns that `full` adds."""
    if g is None:
        return xp.zeros_like(like)
    if g[..., like.shape[-1] :].any():
        raise Mismatch("g", "0 for the columns that full adds, which are arbitrary", "others")
    return in_float64(g[..., : like.shape[-1]])


@_kernel
def qr(xp: Any, a: Array, *, full: bool) -> tuple[Array, Array]:
    return tuple(xp.linalg.qr(a, mode="complete" if full else "reduced"))


@by_pieces
def singular_values(xp: Any, a: Array) -> Array:
    _require_finite(xp, a)
    return xp.linalg.svd(in_float64(a), compute_uv=False)


@_kernel
def svd_factors(xp: Any, a: Array, *, full: bool = False) -> tuple[Array, Array, Array]:
    _require_finite(xp, a)
    u, s, vt = xp.linalg.svd(a, full_matrices=full)
    return s, u, _t(vt)


def _quotient(xp: Any, x: Array, y: Array) -> Array:
    """An upstream gradient of 0 gives 0, even where singular values are equal or 0."""
    quotient = x / y
    quotient[x == 0] = 0
    return quotient


def _out_of_span_term(xp: Any, factor: Array, g: Array, s: Array) -> Array:
    """The part that moves the columns of a tall factor out of the space that they span."""
    g = _leading_columns(xp, g, factor)
    return _quotient(xp, g - factor @ (_t(factor) @ g), s[..., None, :])


def _limit_at_ties(
    xp: Any, mixing: Array, g: Array, pairs: tuple[Array, ...], noise: Array
) -> tuple[Array, Array]:
    """What (mixing - mixing.T) / (2 * gap) tends to for these pairs, and whether that is known.

    For a function of u * f(s) @ v.T or v * f(s) @ v.T, it is `mixing` times f' / (2 * f), and g is
    the diagonal of `mixing` times the same. A function of s alone adds the same to both g.
    """
    *batch, i, j = pairs
    g_i, g_j, on_i, on_j = g[*batch, i], g[*batch, j], mixing[*batch, i, i], mixing[*batch, j, j]
    between, larger = mixing[pairs], xp.maximum(abs(on_i), abs(on_j))
    rate = xp.where(abs(on_i) == larger, g_i / on_i, g_j / on_j)
    slack = (abs(g_i) + abs(g_j)) * (noise / larger)
    is_seen = larger > noise
    is_in_proportion = is_seen & (abs(g_i - rate * on_i) + abs(g_j - rate * on_j) <= slack)
    is_known = is_in_proportion | (is_seen & (abs(g_i - g_j) <= slack)) | (abs(between) <= noise)
    return xp.where(is_in_proportion, rate * between, 0), is_known


def _over_gaps(xp: Any, s: Array, g: Array, mixing: Array, size: Array, epsilon: float) -> Array:
    """(mixing - mixing.T) / (2 * gap). Over a tiny gap, that would be rounding error alone.

    The error of each column of `mixing` is at most epsilon * size.
    """
    gaps = s[..., None, :] - s[..., None]
    y = _quotient(xp, mixing - _t(mixing), 2 * gaps)
    is_close = (abs(gaps) < epsilon**0.5 * s[..., None]) & ~xp.eye(s.shape[-1], dtype=bool)
    *batch, i, j = pairs = xp.nonzero(is_close)
    gap, noise = gaps[pairs], epsilon * (size[*batch, i] + size[*batch, j])
    relative_gap = abs(gap) / s[*batch, i]
    limit, is_known = _limit_at_ties(xp, mixing, g, pairs, noise + relative_gap * noise / epsilon)
    is_known &= abs(mixing[pairs] - mixing[*batch, j, i] - 2 * gap * limit) <= noise
    if (~is_known & (relative_gap < 1 / _SINGULAR_GROWTH) & xp.isfinite(noise)).any():
        expected = "distinct singular values, as the gradient depends on the choice of vectors"
        raise Mismatch("a", expected, "equal ones")
    y[pairs] = xp.where(is_known, limit, y[pairs])
    return y


def _in_span_term(xp: Any, s: Array, g: Array, *sides: tuple[Array, Array | None]) -> Array:
    """The gradient in the bases of u and v, given each with its upstream gradient.

    Turning u and v together divides by the gaps in s, and turning them apart by its sums.
    """
    together, apart = (xp.zeros((*s.shape, s.shape[-1])) for _ in range(2))
    size, epsilon = xp.zeros(s.shape), _EPSILONS[8]
    for (factor, upstream), sign in zip(sides, (1, -1), strict=True):
        if upstream is not None and upstream.size:
            along = _t(factor) @ _leading_columns(xp, upstream, factor)
            together += along
            apart += sign * (along - _t(along))
            # 16-bit floats are rounded once. Wider ones carry the error of sums as well.
            growth = 4 if upstream.itemsize == 2 else 16 * factor.shape[-2] ** 0.5
            size += growth * in_float64(abs(upstream[..., : s.shape[-1]]).max(axis=-2))
            epsilon = max(epsilon, _EPSILONS[upstream.itemsize])
            del along
    middle = _quotient(xp, apart, 2 * (s[..., None, :] + s[..., None]))
    del apart
    middle += _over_gaps(xp, s, in_float64(g), together, size, epsilon)
    diagonal = xp.arange(s.shape[-1])
    middle[..., diagonal, diagonal] += g
    return middle


@by_pieces
def svd_factors_bp(
    xp: Any, a: Array, g: Array, g_u: Array | None, g_v: Array | None, *, full: bool
) -> Array:
    """Each input is widened only while it is needed, since the factors take memory enough."""
    s, u, v = svd_factors(xp, in_float64(a))
    if is_wide := a.shape[-2] < a.shape[-1]:
        u, v, g_u, g_v = v, u, g_v, g_u
    left = u @ _in_span_term(xp, s, g, (u, g_u), (v, g_v))
    if g_u is not None and a.shape[-2] != a.shape[-1]:
        left += _out_of_span_term(xp, u, g_u, s)
    del u
    return v @ _t(left) if is_wide else left @ _t(v)


def _ridge_factors(xp: Any, a: Array, ridge: float, rows: int) -> tuple[Array, Array, Array]:
    """u, v and s / (s² + ridge) as a column, without the directions that a maps to 0."""
    s, u, v = svd_factors(xp, a)
    counts = s > s[..., :1] * max(rows, a.shape[-1]) * np.finfo(float).eps
    u *= counts[..., None, :]
    v *= counts[..., None, :]
    return u, v, xp.where(counts, 1 / (s + ridge / s), 0)[..., None]


@_kernel
def least_squares(xp: Any, a: Array, b: Array, *, ridge: float) -> Array:
    rows, columns = a.shape[-2:]
    if rows > 2 * (columns + b.shape[-1]) and a.size and xp is np:  # a triangle says as much
        both = xp.linalg.qr(np.concatenate([a, b], -1), "r")
        a, b = both[..., :columns, :columns], both[..., :columns, columns:]
    u, v, gains = _ridge_factors(xp, a, ridge, rows)
    return v @ (gains * (_t(u) @ b))


@_kernel
def least_squares_bp(xp: Any, a: Array, b: Array, g: Array, *, ridge: float) -> tuple[Array, Array]:
    u, v, gains = _ridge_factors(xp, a, ridge, a.shape[-2])
    s = (u * (a @ v)).sum(axis=-2)[..., None]
    # Dividing by s twice would leave the range for a very small or very large matrix.
    unit = s.sum(axis=-2, keepdims=True)
    unit[unit == 0] = 1
    on_u, on_v, inverses = _t(u) @ b, _t(v) @ g, _quotient(xp, gains, s / unit)
    x, db = v @ (gains * on_u), u @ (gains * on_v)
    da = (b - a @ x) / unit @ _t(v @ (inverses * on_v)) - db @ _t(x)
    reached = u @ (inverses * (on_u / unit))
    if ridge:  # Only a matrix of low rank has this term. For any other it is magnified rounding.
        has_low_rank = (gains == 0).any(axis=-2, keepdims=True)
        reached = xp.where(has_low_rank, (b - a @ x) / ridge, reached)
    return da + reached @ _t(g - v @ on_v), db
