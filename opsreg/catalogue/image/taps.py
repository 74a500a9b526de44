"""Which pixels along an axis surround a point, and their weights.

Kernels run these functions on expressions, and gradient rules on tensors. `ops` has the functions
that suit.
"""

from collections.abc import Sequence
from typing import Any

Taps = Sequence[tuple[Any, Any]]
"""The whole position and the weight of each neighbour."""


def linear_taps(ops: Any, position: Any) -> Taps:
    below = ops.floor(position)
    return [(below, 1 - (position - below)), (below + 1, position - below)]


def cubic_weight(distance: Any, is_near: bool, a: Any = -0.75) -> Any:
    """Keys' cubic, up to a distance of 1 or from there to 2. It is exactly 0 at both."""
    if is_near:
        return (distance - 1) * ((a + 2) * distance * distance - distance - 1)
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def clamped(ops: Any, position: Any, first: Any, last: Any) -> Any:
    """It has no slope at either end, as in PyTorch."""
    return ops.select(position <= first, first, ops.select(position >= last, last, position))


def near_image(ops: Any, position: Any, length: Any) -> Any:
    """Far-off and infinite positions, moved to where every tap is still outside the image."""
    return clamped(ops, position, -3, length + 2)


def grid_taps(
    ops: Any, coordinate: Any, length: Any, mode: str, padding: str, align_corners: bool
) -> Taps:
    """Those of `grid_sample`, in the precision of the coordinate."""
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)

    def padded(position: Any) -> Any:
        if padding == "reflection":
            period = span + 1 + abs(span - 1)  # twice the span, or 2 for a lone pixel
            phase = ops.fmod(abs(position - low), period)
            position = ops.select(2 * phase < period, phase, period - phase) + low
        return position if padding == "zeros" else clamped(ops, position, 0, length - 1)

    if padding == "reflection":  # exactly, before a far-off point loses its digits
        position = (ops.fmod(coordinate, 4) + 1) / 2 * span + low
    else:
        position = near_image(ops, (coordinate + 1) / 2 * span + low, length)
    if mode == "nearest":
        nearest = ops.rint(padded(position))
        return [(nearest, nearest * 0 + 1)]
    if mode == "linear":
        return linear_taps(ops, padded(position))
    (below, _), (_, part) = linear_taps(ops, position)
    return [
        (
            padded(below + step),
            cubic_weight(step - part if step > 0 else part - step, step in (0, 1)),
        )
        for step in (-1, 0, 1, 2)
    ]


def region_taps(ops: Any, position: Any, length: Any) -> Taps:
    """Those of `roi_align`, in which a sample up to a pixel outside the image is on its edge."""
    is_near = (position >= -1) & (position <= length)
    return linear_taps(ops, ops.select(is_near, clamped(ops, position, 0, length - 1), -2))
