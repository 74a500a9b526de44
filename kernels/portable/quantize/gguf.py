"""Decodes GGUF's block formats, as ONNX's DequantizePacked specifies them.

A format is a function of its fields. Each field is an int32 array of bytes, with a row for each
block. Floats are multiplied in the specified order, so the results are exact to the bit.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from opsreg.core.dtypes import FLOAT32, Array, DType

from ..pieces import pieces
from ..support import portable
from .gguf_codebooks import codebook

Decoder: TypeAlias = Callable[..., Array]

_FORMATS: dict[str, tuple[Decoder, tuple[int, ...]]] = {}
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_BLOCKS_AT_ONCE = 4096
"""Keeps the temporary arrays small beside the result."""


@portable()
def dequantize_packed(
    xp: Any, x: Array, *, format: str, shape: tuple[int, ...], dtype: DType
) -> Array:
    decode, sizes = _FORMATS[format.removeprefix("gguf:")]
    y = xp.empty(shape, dtype)
    if y.size:
        blocks = x.reshape(-1, sum(sizes))
        rows = y.reshape(len(blocks), -1)
        for some in pieces(len(blocks), _BLOCKS_AT_ONCE):
            fields = xp.split(blocks[some].astype(np.int32), list(accumulate(sizes[:-1])), axis=1)
            rows[some] = decode(xp, *fields).astype(dtype)
    return y


def _fields(*sizes: int) -> Callable[[Decoder], Decoder]:
    """Register the format of a function's name, whose fields have these numbers of bytes."""

    def register(decode: Decoder) -> Decoder:
        _FORMATS[decode.__name__] = decode, sizes
        return decode

    return register


def _words(field: Array) -> Array:
    """Each pair of bytes as one number."""
    return field[:, ::2] | field[:, 1::2] << 8


def _half(field: Array) -> Array:
    return _words(field).astype(np.uint16).view(np.float16).astype(FLOAT32)


def _signed(field: Array) -> Array:
    return (field ^ 128) - 128


def _unpacked(xp: Any, field: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """`count` codes from each number. A run of numbers gives all its lowest codes first."""
    shifts = xp.arange(count or 8 // bits, dtype=np.int32)[:, None] * bits
    codes = field.reshape(len(field), -1, 1, run) >> shifts & (1 << bits) - 1
    return codes.reshape(len(field), -1)


def _looked_up(xp: Any, table: Sequence[float] | Array, codes: Array) -> Array:
    return xp.asarray(table, FLOAT32).take(codes, axis=0).reshape(len(codes), -1)


def _by_group(scales: Array, values: Array) -> tuple[Array, Array]:
    groups = values.astype(FLOAT32).reshape(*scales.shape, -1)
    return scales.astype(FLOAT32)[..., None], groups


def _scaled(scales: Array, values: Array) -> Array:
    """Each scale times its equal share of the values."""
    scales, groups = _by_group(scales, values)
    return (scales * groups).reshape(values.shape)


def _minus_offsets(offsets: Array, values: Array) -> Array:
    offsets, groups = _by_group(offsets, values)
    return (groups - offsets).reshape(values.shape)


def _two_levels(d: Array, scales: Array, values: Array) -> Array:
    """Values times their group's scale, which is itself in units of the block's."""
    return _scaled(_scaled(_half(d), scales), values)


def _five_bits(xp: Any, high: Array, q: Array) -> Array:
    return _unpacked(xp, q, 4, 16) | _unpacked(xp, high, 1) << 4


@_fields(2, 16)
def q1_0(xp: Any, d: Array, q: Array) -> Array:
    return _scaled(_half(d), 2 * _unpacked(xp, q, 1) - 1)


@_fields(2, 16)
def q2_0(xp: Any, d: Array, q: Array) -> Array:
    return _scaled(_half(d), _unpacked(xp, q, 2) - 1)


@_fields(2, 16)
def q4_0(xp: Any, d: Array, q: Array) -> Array:
    return _scaled(_half(d), _unpacked(xp, q, 4, 16) - 8)


@_fields(2, 2, 16)
def q4_1(xp: Any, d: Array, least: Array, q: Array) -> Array:
    return _scaled(_half(d), _unpacked(xp, q, 4, 16)) + _half(least)


@_fields(2, 4, 16)
def q5_0(xp: Any, d: Array, high: Array, q: Array) -> Array:
    return _scaled(_half(d), _five_bits(xp, high, q) - 16)


@_fields(2, 2, 4, 16)
def q5_1(xp: Any, d: Array, least: Array, high: Array, q: Array) -> Array:
    return _scaled(_half(d), _five_bits(xp, high, q)) + _half(least)


@_fields(2, 32)
def q8_0(xp: Any, d: Array, q: Array) -> Array:
    return _scaled(_half(d), _signed(q))


@_fields(2, 2, 32)
def q8_1(xp: Any, d: Array, unused_sum: Array, q: Array) -> Array:
    return q8_0(xp, d, q)


@_fields(4, 256, 32)
def q8_k(xp: Any, d: Array, q: Array, unused_sums: Array) -> Array:
    return _scaled(d.astype(np.uint8, order="C").view(FLOAT32), _signed(q))


@_fields(16, 64, 2, 2)
def q2_k(xp: Any, scales: Array, q: Array, d: Array, offset: Array) -> Array:
    values = _two_levels(d, scales & 15, _unpacked(xp, q, 2, 32))
    return _minus_offsets(_scaled(_half(offset), scales >> 4), values)


@_fields(32, 64, 8, 4, 2)
def q3_k(xp: Any, high: Array, q: Array, scales: Array, high_scales: Array, d: Array) -> Array:
    scales = _unpacked(xp, scales, 4, 8) | _unpacked(xp, high_scales, 2, 4) << 4
    codes = _unpacked(xp, q, 2, 32) | _unpacked(xp, high, 1, 32) << 2
    return _two_levels(d, scales - 32, codes - 4)


def _six_bit_levels(xp: Any, d: Array, offset: Array, packed: Array, codes: Array) -> Array:
    """Eight scales and eight offsets: four of each whole, and four split across spare bits."""

    def eight(whole: Array, low_bits: Array) -> Array:
        return xp.concatenate([whole & 63, low_bits | whole >> 6 << 4], axis=1)

    scales = eight(packed[:, :4], packed[:, 8:] & 15)
    offsets = eight(packed[:, 4:8], packed[:, 8:] >> 4)
    return _minus_offsets(_scaled(_half(offset), offsets), _two_levels(d, scales, codes))


@_fields(2, 2, 12, 128)
def q4_k(xp: Any, d: Array, offset: Array, scales: Array, q: Array) -> Array:
    return _six_bit_levels(xp, d, offset, scales, _unpacked(xp, q, 4, 32))


@_fields(2, 2, 12, 32, 128)
def q5_k(xp: Any, d: Array, offset: Array, scales: Array, high: Array, q: Array) -> Array:
    codes = _unpacked(xp, q, 4, 32) | _unpacked(xp, high, 1, 32) << 4
    return _six_bit_levels(xp, d, offset, scales, codes)


@_fields(128, 64, 16, 2)
def q6_k(xp: Any, q: Array, high: Array, scales: Array, d: Array) -> Array:
    codes = _unpacked(xp, q, 4, 64) | _unpacked(xp, high, 2, 32) << 4
    return _two_levels(d, _signed(scales), codes - 32)


@_fields(32, 16, 4, 2)
def tq1_0(xp: Any, first: Array, second: Array, third: Array, d: Array) -> Array:
    # A byte is a fraction of 256, whose leading digits in base 3 are the codes.
    digits = [
        (field * 3**place & 255) * 3 >> 8
        for field, places in ((first, 5), (second, 5), (third, 4))
        for place in range(places)
    ]
    return _scaled(_half(d), xp.concatenate(digits, axis=1) - 1)


@_fields(64, 2)
def tq2_0(xp: Any, q: Array, d: Array) -> Array:
    return _scaled(_half(d), _unpacked(xp, q, 2, 32) - 1)


@_fields(1, 16)
def mxfp4(xp: Any, exponent: Array, q: Array) -> Array:
    half_scale = _looked_up(xp, 2.0 ** np.arange(-128, 128), exponent)
    return _scaled(half_scale, _looked_up(xp, _TWICE_FLOAT4, _unpacked(xp, q, 4, 16)))


@_fields(4, 32)
def nvfp4(xp: Any, scales: Array, q: Array) -> Array:
    exponent, mantissa = scales >> 3 & 15, scales & 7
    half_scales = xp.where(exponent == 0, 2 * mantissa, (8 + mantissa) << exponent) / 2048
    values = _looked_up(xp, _TWICE_FLOAT4, _unpacked(xp, q, 4, 8))
    return _scaled(half_scales * (scales != 127), values)


@_fields(2, 16)
def iq4_nl(xp: Any, d: Array, q: Array) -> Array:
    return _scaled(_half(d), _looked_up(xp, _NONLINEAR, _unpacked(xp, q, 4, 16)))


@_fields(2, 2, 4, 128)
def iq4_xs(xp: Any, d: Array, high_scales: Array, scales: Array, q: Array) -> Array:
    scales = _unpacked(xp, scales, 4) | _unpacked(xp, high_scales, 2) << 4
    return _two_levels(d, scales - 32, _looked_up(xp, _NONLINEAR, _unpacked(xp, q, 4, 16)))


def _signed_rows(xp: Any, name: str, rows: Array, signs: Array) -> Array:
    """Rows of a codebook, with each number negated where its bit of `signs` is set."""
    return _looked_up(xp, codebook(name), rows) * (1 - 2 * _unpacked(xp, signs, 1))


def _with_parity(xp: Any, seven_bits: Array) -> Array:
    table = xp.asarray([bits | (bits.bit_count() & 1) << 7 for bits in range(128)], np.int32)
    return table.take(seven_bits)


def _scales_and_signs(xp: Any, field: Array) -> tuple[Array, Array]:
    """Each four bytes hold four sets of seven signs, and then a scale."""
    words = _words(field)
    signs = _unpacked(xp, words[:, ::2] | (words[:, 1::2] & 0xFFF) << 16, 7, count=4)
    return (words[:, 1::2] >> 12) + 0.5, _with_parity(xp, signs)


@_fields(2, 64)
def iq2_xxs(xp: Any, d: Array, q: Array) -> Array:
    rows, rest = (q.reshape(-1, 8, 2, 4)[:, :, half].reshape(-1, 32) for half in (0, 1))
    scales, signs = _scales_and_signs(xp, rest)
    return _two_levels(d, scales / 4, _signed_rows(xp, "iq2_xxs", rows, signs))


@_fields(2, 64, 8)
def iq2_xs(xp: Any, d: Array, q: Array, scales: Array) -> Array:
    values = _signed_rows(xp, "iq2_xs", _words(q) & 511, _with_parity(xp, _words(q) >> 9))
    return _two_levels(d, (_unpacked(xp, scales, 4) + 0.5) / 4, values)


@_fields(2, 32, 32, 8, 8)
def iq2_s(xp: Any, d: Array, q: Array, signs: Array, high: Array, scales: Array) -> Array:
    values = _signed_rows(xp, "iq2_s", q | _unpacked(xp, high, 2) << 8, signs)
    return _two_levels(d, (_unpacked(xp, scales, 4) + 0.5) / 4, values)


@_fields(2, 64, 32)
def iq3_xxs(xp: Any, d: Array, q: Array, rest: Array) -> Array:
    scales, signs = _scales_and_signs(xp, rest)
    return _two_levels(d, scales / 2, _signed_rows(xp, "iq3_xxs", q, signs))


@_fields(2, 64, 8, 32, 4)
def iq3_s(xp: Any, d: Array, q: Array, high: Array, signs: Array, scales: Array) -> Array:
    values = _signed_rows(xp, "iq3_s", q | _unpacked(xp, high, 1) << 8, signs)
    return _two_levels(d, 2 * _unpacked(xp, scales, 4) + 1, values)


def _shifted_rows(xp: Any, rows: Array, is_down: Array) -> Array:
    return _minus_offsets(is_down / 4 - 0.125, _looked_up(xp, codebook("iq1"), rows))


@_fields(2, 32, 16)
def iq1_s(xp: Any, d: Array, q: Array, high: Array) -> Array:
    high = _words(high)
    values = _shifted_rows(xp, q | _unpacked(xp, high, 3, count=4) << 8, high >> 15)
    return _two_levels(d, 2 * (high >> 12 & 7) + 1, values)


@_fields(32, 16, 8)
def iq1_m(xp: Any, q: Array, high: Array, scales: Array) -> Array:
    high, scales = _unpacked(xp, high, 4), _words(scales)
    d = scales[:, ::2] >> 12 | scales[:, 1::2] >> 12 << 4  # it is spread over their top bits
    values = _shifted_rows(xp, q | (high & 7) << 8, high >> 3)
    return _two_levels(d, 2 * _unpacked(xp, scales, 3, count=4) + 1, values)
