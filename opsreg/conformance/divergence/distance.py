"""How far apart two whole values are."""

import math
from typing import Any, NamedTuple

import numpy as np

from opsreg.conformance.cases.case import same_values
from opsreg.conformance.divergence.parts import tensors
from opsreg.conformance.references.precision import precision_of
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, Array

_BLOCK = 2**16
"""How many elements are widened at a time."""
_FLOAT32_EPSILON = (precision_of(FLOAT32).eps,)
_MASKED = -9000
"""Models mask attention scores by adding -10000, or the lowest number that their dtype has."""


class Distance(NamedTuple):
    relative: float
    """The norm of the difference, over the larger of the two norms."""
    largest: float
    """The largest difference between two elements."""
    epsilons: tuple[float, ...] = _FLOAT32_EPSILON
    """One rounding in each of the two dtypes."""
    note: str = ""


def incomparable(why: str) -> Distance:
    return Distance(math.inf, math.inf, note=why)


def distance(ours: Any, theirs: Any) -> Distance:
    """The dtypes may differ. A sequence is as far off as its worst element."""
    if _shapes(ours) != _shapes(theirs):
        return incomparable(f"shape {_shapes(ours)} against {_shapes(theirs)}")
    pairs = zip(tensors([""], [ours]), tensors([""], [theirs]), strict=True)
    with np.errstate(all="ignore"):
        return max((_of_arrays(a, b) for (_, a), (_, b) in pairs), default=Distance(0, 0))


def without_masked(ours: Any, theirs: Any) -> tuple[Any, Any]:
    """The elements that are not masked on both sides, which would swamp all the others."""
    are_floats = all(getattr(each, "dtype", "") in FLOATS for each in (ours, theirs))
    if not are_floats or ours.shape != theirs.shape:
        return ours, theirs
    with np.errstate(all="ignore"):
        kept = ~((ours < _MASKED) & (theirs < _MASKED))
    return (ours[kept], theirs[kept]) if kept.any() and not kept.all() else (ours, theirs)


def _shapes(value: Any) -> Any:
    if isinstance(value, dict):
        return dict.fromkeys(sorted(value), ())
    return list(map(_shapes, value)) if isinstance(value, list) else getattr(value, "shape", None)


def _of_arrays(a: Array, b: Array) -> Distance:
    if a.dtype.hasobject or b.dtype.hasobject:
        count = np.count_nonzero(a.astype(object) != b.astype(object))
        return incomparable(f"{count} of {a.size} strings differ") if count else Distance(0, 0)
    floats = [x.dtype for x in (a, b) if x.dtype in FLOATS]
    epsilons = tuple(precision_of(dtype).eps for dtype in floats) or _FLOAT32_EPSILON
    if a.dtype == b.dtype and same_values(a, b).all():
        return Distance(0, 0, epsilons)
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else FLOAT64
    a, b = a.reshape(-1), b.reshape(-1)
    norms, largest = np.zeros(3), 0.0
    for start in range(0, a.size, _BLOCK):
        x, y = (each[start : start + _BLOCK].astype(wide) for each in (a, b))
        finite = np.isfinite(x) & np.isfinite(y)
        if not finite.all():
            if not same_values(x, y)[~finite].all():
                return incomparable("one side has a NaN or an infinity that the other lacks")
            x, y = x[finite], y[finite]
        gap = abs(x - y)
        norms = np.hypot(norms, [_norm(gap), _norm(abs(x)), _norm(abs(y))])
        largest = max(largest, float(gap.max(initial=0)))
    return Distance(float(norms[0] / max(norms[1:])) if largest else 0, largest, epsilons)


def _norm(sizes: Array) -> float:
    """Scaled first, since the squares of float64 values may overflow or vanish."""
    scale = sizes.max(initial=0)
    return float(scale * np.linalg.norm(sizes / scale) if 0 < scale < math.inf else scale)
