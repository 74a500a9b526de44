"""What resizing and sampling share: dtypes, and reading between the pixels of images."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from types import SimpleNamespace

import numpy as np

from opsreg import formula
from opsreg.catalogue.image.taps import Taps
from opsreg.core.dtypes import FLOAT64, INTEGERS, DType, compute_dtype
from opsreg.formula import cast, clip, trunc, where
from opsreg.formula.derivative import derivative
from opsreg.formula.expr import Expr, Operand, as_number
from opsreg.formula.indexed import Table, times, to_dtype


def _fmod(x: Expr, period: Operand) -> Expr:
    """A CPU would take the real one from the C library, a lane at a time."""
    return x - trunc(x / period) * period


FORMULAS = SimpleNamespace(**vars(formula) | {"select": where, "fmod": _fmod})
"""Stands for `ops` in `opsreg.catalogue.image.taps`."""

Corner = tuple[list[Expr], Expr]
"""A neighbour of a point: its place along the spatial axes, and its weight."""


def interpolation_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype in INTEGERS or dtype.kind == "b" else compute_dtype(dtype)


def saturating(x: Expr, dtype: DType) -> Expr:
    """A float that a cast to an integer dtype will not wrap around."""
    return clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else x


def corners(taps: Sequence[Taps]) -> Iterator[Corner]:
    """A position that is NaN lies outside the image."""
    for corner in product(*taps):
        place = [where(position >= 0, position, -1) for position, _ in corner]
        yield place, reduce(operator.mul, (weight for _, weight in corner))


def weighted(x: Table, plane: Sequence[Operand], corner: Corner, dtype: DType) -> Expr:
    place, weight = corner
    return to_dtype(x[*plane, *place], dtype) * to_dtype(weight, dtype)


def interpolated(x: Table, plane: Sequence[Operand], taps: Sequence[Taps], dtype: DType) -> Expr:
    return reduce(operator.add, (weighted(x, plane, corner, dtype) for corner in corners(taps)))


def spread(sums: Table, plane: Sequence[Operand], corner: Corner, g: Expr) -> Expr:
    """The store that is the adjoint of `weighted`."""
    place, weight = corner
    return sums.put([*plane, *place], cast(g, FLOAT64) * weight, "sum", when=g != 0)


def slope_along(variable: Expr, dweights: Sequence[Expr], neighbours: Sequence[Corner]) -> Expr:
    """The gradient for what the weights depend on, given the one for each weight."""
    pairs = zip(dweights, (derivative(weight, variable) for _, weight in neighbours), strict=True)
    return as_number(sum(times(g, slope) for g, slope in pairs if not slope.is_constant(0)))
