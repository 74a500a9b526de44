"""Many float32 Fourier transforms at once, with a lane for each signal.

A few signals are transposed into a strip, whose rows are the real and imaginary parts of each point
in turn. Stockham's passes then go between two such strips, and need no shuffle. A real signal is
read as a complex one of half the length, whose spectrum is untangled afterwards.
"""

import cmath
import enum
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from ..jit.code import F32, Code, Number, Value, Variable
from ..jit.vectors import ITEM
from ..product.matrix import SQUARE, Matrix, floats, transpose
from ..product.small_gemm import aligned, arguments, as_float, clear

RADICES = (4, 2, 3, 5)
LANES = SQUARE
ROW_BYTES = LANES * ITEM


class Kind(enum.Enum):
    FFT = enum.auto()
    IFFT = enum.auto()
    RFFT = enum.auto()
    IRFFT = enum.auto()


class Sizes(NamedTuple):
    """Numbers to the caller, and values to the kernel."""

    signals: Any
    points: Any
    """Of the complex transform."""
    given: Any
    """The floats to read of each signal. Zeros follow them."""
    wanted: Any
    scale: Any
    chunk: Any
    """So many units share one part of the scratch array."""


class _Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, real: Number, imag: "Number | None" = None) -> "_Complex":
        return _Complex(self.real * real, self.imag * (real if imag is None else imag))

    def times(self, other: "_Complex") -> "_Complex":
        fused = self.real.code.math
        return _Complex(
            fused("fma", self.real, other.real, -(self.imag * other.imag)),
            fused("fma", self.real, other.imag, self.imag * other.real),
        )

    def over_i(self) -> "_Complex":
        return _Complex(self.imag, -self.real)

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)


def _load(strip: Value, point: Number) -> _Complex:
    return _Complex(*(floats(strip.offset((2 * point + i) * ROW_BYTES), LANES) for i in (0, 1)))


def _store(strip: Value, point: Number, z: _Complex) -> None:
    for i, part in enumerate(z):
        strip.offset((2 * point + i) * ROW_BYTES).store(part)


def _root(roots: Value, index: Value) -> _Complex:
    """exp(-pi i index / points), from the table."""
    return _Complex(*(roots.offset((2 * index + i) * ITEM).load(F32) for i in (0, 1)))


def _butterfly(z: Sequence[_Complex]) -> list[_Complex]:
    """The transform of 2, 4 or an odd number of points."""
    if len(z) == 2:
        return [z[0].plus(z[1]), z[0].minus(z[1])]
    if len(z) == 4:
        (a, b), (c, d) = _butterfly(z[::2]), _butterfly(z[1::2])
        return [a.plus(c), b.plus(d.over_i()), a.minus(c), b.minus(d.over_i())]
    half = range(1, len(z) // 2 + 1)
    sums, differences = zip(*(_butterfly([z[j], z[-j]]) for j in half), strict=True)
    results = [reduce(_Complex.plus, sums, z[0])] * len(z)
    for k in half:
        turns = [cmath.rect(1, math.tau * j * k / len(z)) for j in half]
        even = reduce(_Complex.plus, map(_Complex.scaled, sums, [w.real for w in turns]), z[0])
        odd = reduce(_Complex.plus, map(_Complex.scaled, differences, [w.imag for w in turns]))
        results[k], results[-k] = _butterfly([even, odd.over_i()])
    return results


class _Strips:
    """The strip that holds the signals now, and the one that the next pass fills."""

    def __init__(self, first: Value, second: Value, roots: Value, points: Value) -> None:
        self.code, self.roots, self.points = first.code, roots, points
        self.source, self.target = Variable(first), Variable(second)

    def _swap(self) -> None:
        self.source.value, self.target.value = self.target.value, self.source.value

    def matrix(self) -> Matrix:
        return Matrix(self.source.value, ROW_BYTES)

    def scale(self, count: Value, real: Number, imag: Number) -> None:
        for k in self.code.range(0, count):
            _store(self.source.value, k, _load(self.source.value, k).scaled(real, imag))

    def transform(self) -> None:
        code, done = self.code, Variable(self.code.constant(1))
        for radix in RADICES:
            for _ in code.repeat_while(lambda r=radix: (self.points // done.value % r).equals(0)):  # type: ignore[misc]
                self._pass(radix, done.value)
                done.value *= radix

    def _pass(self, radix: int, stride: Value) -> None:
        part = self.points // radix
        for first in self.code.range(0, part, stride):
            turns = [_root(self.roots, 2 * k * first) for k in range(1, radix)]
            for q in self.code.range(0, stride):
                zero, *others = _butterfly(
                    [_load(self.source.value, first + q + j * part) for j in range(radix)]
                )
                for k, z in enumerate([zero, *map(_Complex.times, others, turns)]):
                    _store(self.target.value, radix * first + k * stride + q, z)
        self._swap()

    def untangle(self, count: Value) -> None:
        """Between the spectrum of a real signal and that of its pairs, with a factor of 2."""
        for k in self.code.range(0, count):
            z, mirror = _load(self.source.value, k), _load(self.source.value, self.points - k)
            even, odd = _butterfly([z, mirror.conjugate()])
            _store(self.target.value, k, even.plus(odd.over_i().times(_root(self.roots, k))))
        self._swap()


def emit_transforms(code: Code, kind: Kind, widens: bool) -> None:
    """A unit is LANES signals. An inverse is the conjugate of the transform of the conjugate.

    With `widens`, x has only the real parts of complex points.
    """
    sizes, (x, y, roots, scratch) = arguments(code, Sizes, 4)
    points, scale = sizes.points, as_float(sizes.scale)
    room = scratch.matrix(0, code.arguments[2] // sizes.chunk)
    is_inverse, inputs = kind in (Kind.IFFT, Kind.IRFFT), points + int(kind is Kind.IRFFT)
    for unit in code.units():
        first = unit * LANES
        count = (sizes.signals - first).at_most(LANES)
        strips = _Strips(aligned(room.at(0)), aligned(room.at(1)), roots.pointer, points)
        written = code.constant(0) if widens else (count < LANES).select(0, sizes.given)
        clear(strips.matrix().part(written), 2 * inputs - written, LANES)
        target = strips.matrix()._replace(down=ROW_BYTES * (1 + widens))
        transpose(target, x.matrix().part(first), count, sizes.given)
        strips.scale(inputs, scale, -scale if is_inverse else scale)
        if kind is Kind.IRFFT:
            for real_bin in (0 * points, points):
                clear(strips.matrix().part(2 * real_bin + 1), code.constant(1), LANES)
            strips.untangle(points)
        strips.transform()
        if kind is Kind.RFFT:
            _store(strips.source.value, points, _load(strips.source.value, 0))
            strips.untangle(points + 1)
        if is_inverse:
            strips.scale(points, 1, -1)
        transpose(y.matrix().part(first), strips.matrix(), sizes.wanted, count)
