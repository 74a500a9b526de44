"""Products of 8-bit codes about their zero points, on cuBLAS's int8 product."""

import cupy
import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.streams import kept
from opsreg.core.weights import prepared
from opsreg.formula import Expr, cast
from opsreg.formula.reducing import total

from ..portable.fused import fused
from .blas import gemm

MULTIPLE = 4
"""cuBLAS takes int8 only with addresses and sizes that are multiples of this."""


def _shift(codes: Array) -> int:
    """What makes int8 of them. The zero point moves with the codes."""
    return 128 if codes.dtype == np.uint8 else 0


@fused
def _prepare(codes: Expr, *, shift: int, copies: bool, sums: bool) -> list[Expr]:
    signed = cast(codes, "int32") - shift
    return [signed] * copies + [total(signed, (-1,))] * sums


def _signed_rows(codes: Array, count: int, needs_sums: bool) -> tuple[Array, Array | None]:
    """At least `count` rows as cuBLAS wants them, filled up with zeros, and the sum of each."""
    *batch, rows, depth = codes.shape
    shape = (*batch, count, depth + -depth % MULTIPLE)
    is_ready = codes.flags.c_contiguous and not (_shift(codes) or codes.data.ptr % MULTIPLE)
    if shape != codes.shape:
        signed = cupy.zeros(shape, np.int8)
    else:
        signed = codes if is_ready else cupy.empty(shape, np.int8)
    sums = cupy.empty((*batch, rows, 1), np.int32) if needs_sums else None
    copies = signed is not codes
    if out := [signed[..., :rows, :depth]] * copies + [sums] * needs_sums:
        _prepare(codes, out=out, shift=_shift(codes), copies=copies, sums=needs_sums)
    return signed, sums


def _column_sums(weights: Array) -> Array:
    return kept(_signed_rows(weights.swapaxes(-1, -2), weights.shape[-1], True)[1])


@fused
def _centre(products: Expr, depth: Expr, *sides: list[Expr], shifts: tuple[int, int]) -> list[Expr]:
    """The sum of (x - a)(y - b) is that of xy, less b sum(x) and a sum(y), plus depth times ab."""
    (x_sums, a), (y_sums, b) = sides
    a, b = (
        -shift if zero is None else cast(zero, "int32") - shift
        for zero, shift in zip((a, b), shifts, strict=True)
    )
    terms = [factor * sums for factor, sums in ((b, x_sums), (a, y_sums)) if sums is not None]
    return [products - sum(terms) + cast(depth, "int32") * a * b]


def integer_product(x: Array, x_zero: Array | None, y: Array, y_zero: Array | None) -> Array:
    """(x - x_zero) @ (y - y_zero) in int32, for stacks of matrices without a size of 0."""
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    has_a, has_b = (z is not None or bool(_shift(codes)) for codes, z in ((x, x_zero), (y, y_zero)))
    width = columns + -columns % MULTIPLE
    left, x_sums = _signed_rows(x, rows, has_b)
    y_sums = prepared(y, _column_sums) if has_a else None
    right, fresh_sums = _signed_rows(y.swapaxes(-1, -2), width, has_a and y_sums is None)
    y_sums = fresh_sums if y_sums is None else y_sums
    padded = cupy.empty((*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, width), np.int32)
    gemm(left, right.swapaxes(-1, -2), padded)
    z = padded if width == columns else cupy.empty((*padded.shape[:-1], columns), np.int32)
    if has_a or has_b or z is not padded:
        sides = (x_sums, x_zero), (None if y_sums is None else y_sums.swapaxes(-1, -2), y_zero)
        _centre(padded[..., :columns], depth, *sides, out=[z], shifts=(_shift(x), _shift(y)))
    return z
