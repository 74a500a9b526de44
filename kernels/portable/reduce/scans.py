"""Running sums and products, accumulated in 64 bits.

The helpers take views that have the scanned axis last, and flipped if it is scanned from the end.
"""

from functools import partial
from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import scanned_axis
from opsreg.core.dtypes import FLOAT64, Array
from opsreg.formula.dtypes import wide_dtype

from ..pieces import boxes
from ..support import planned, portable


def _lines(x: Array, axis: int, reverse: bool = False) -> Array:
    return x.swapaxes(axis, -1)[..., :: -1 if reverse else 1]


def _running_logaddexp(xp: Any, terms: Array, axis: int) -> Array:
    if xp is np:
        return np.logaddexp.accumulate(terms, axis=axis)
    # CuPy accumulates only sums and products. Each pass here doubles the length of the prefixes.
    reach = 1
    while reach < terms.shape[-1]:
        terms[..., reach:] = xp.logaddexp(terms[..., reach:], terms[..., :-reach])
        reach *= 2
    return terms


def _scan(
    kind: str, xp: Any, x: Array, *_: Array, axis: int, exclusive: bool, reverse: bool
) -> Array:
    """`kind` names the ufunc that is accumulated. A second input gave the axis."""
    running: Any = {"add": xp.cumsum, "multiply": xp.cumprod}.get(kind)
    running = running or partial(_running_logaddexp, xp)
    y = xp.empty(x.shape, x.dtype)
    source, target = _lines(x, axis, reverse), _lines(y, axis, reverse)
    if exclusive:  # shifting first, since taking the element out afterwards would lose digits
        target[..., :1] = int(kind == "multiply")
        source, target = source[..., :-1], target[..., 1:]
    carried = None
    for box in boxes(source.shape, 32) if source.size else ():
        terms = source[box].astype(wide_dtype(x.dtype))
        if box[-1].start:
            terms[..., :1] = getattr(xp, kind)(carried, terms[..., :1])
        target[box] = totals = running(terms, axis=-1)
        carried = totals[..., -1:]
    return y


@portable()
def _recurrence(xp: Any, factor: Array, terms: Array, *, axis: int, reverse: bool) -> Array:
    y, carried = xp.empty(terms.shape), None
    target, factor, terms = (_lines(each, axis, reverse) for each in (y, factor, terms))
    for box in boxes(terms.shape, 96) if terms.size else ():
        start, stop = box[-1].start, box[-1].stop
        sums, factors = terms[box].astype(FLOAT64), xp.zeros(terms[box].shape)
        factors[..., (0 if start else 1) :] = factor[*box[:-1], max(start - 1, 0) : stop - 1]
        if start:
            sums[..., :1] += _product(xp, carried, factors[..., :1])
        reach = 1
        while reach < stop - start:  # each pass doubles the number of terms in a sum
            sums[..., reach:] += _product(xp, sums[..., :-reach], factors[..., reach:])
            factors[..., reach:] = _product(xp, factors[..., :-reach], factors[..., reach:])
            reach *= 2
        target[box], carried = sums, sums[..., -1:]
    return y


def _product(xp: Any, a: Array, b: Array) -> Array:
    """0 if either is, so that a product cut short by a zero is not spoilt by an overflow."""
    return xp.where((a == 0) | (b == 0), 0.0, a * b)


planned("cumsum", axis=scanned_axis)(partial(_scan, "add"))
planned("cumprod", axis=scanned_axis)(partial(_scan, "multiply"))


@portable()
def logcumsumexp(xp: Any, x: Array, *, axis: int) -> Array:
    return _scan("logaddexp", xp, x, axis=axis, exclusive=False, reverse=False)
