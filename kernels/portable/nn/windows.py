"""Reading and writing the sliding windows of an image laid out (batch, channels, *spatial)."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core.dtypes import FLOAT64, Array, DType
from opsreg.formula import Expr, maximum, minimum, where
from opsreg.formula.indexed import Program

from ..pieces import boxes

LONG_SUM = 32
"""More terms than this, added one after another, are added in float64."""
_CPU_PIECE = 1 << 21
"""How many taps a CPU unfolds at once, so that they stay in its cache."""

Axes = dict[int, WindowAxis]
"""The windows along some axes of an image."""
Walk = tuple[int, Callable[[Expr], Expr]]
"""A count of turns, and the index that each visits. One outside the axis is to be passed over."""


def counts_of(windows: Windows) -> tuple[int, ...]:
    return tuple(axis.count for axis in windows)


def kernel_of(windows: Windows) -> tuple[int, ...]:
    return tuple(axis.kernel for axis in windows)


class Piece(NamedTuple):
    """A box of windows."""

    windows: Windows
    image: tuple[Any, ...]
    """The index of the part of the image that they slide over."""
    results: tuple[Any, ...]
    """The index of their results."""


def pieces(batch: int, windows: Windows, cost: int, room: int | None = None) -> Iterator[Piece]:
    """Cut the batch and the windows into boxes, where a window takes `cost` of the room."""
    sizes = (batch, *counts_of(windows))
    for images, *box in () if 0 in sizes else boxes(sizes, cost, room or _CPU_PIECE):
        axes, parts = zip(*map(WindowAxis.cut, windows, box), strict=True)
        yield Piece(axes, (images, ..., *parts), (images, ..., *box))


def _strided_view(xp: Any, padded: Array, windows: Windows) -> Array:
    steps = list(zip(padded.strides[2:], windows, strict=True))
    strides = (
        *padded.strides[:2],
        *(step * axis.dilation * (axis.kernel > 1) for step, axis in steps),
        *(step * axis.stride * (axis.count > 1) for step, axis in steps),
    )
    shape = (*padded.shape[:2], *kernel_of(windows), *counts_of(windows))
    return xp.lib.stride_tricks.as_strided(padded, shape, strides)


def _steps_along(axis: WindowAxis) -> list[tuple[tuple[int | slice, int | slice], slice]]:
    """Indices (taps, windows) with the positions that they read, none of them twice in a step.

    One tap of every window never overlaps itself, nor do the taps of one window. So an axis is
    walked tap by tap or window by window, whichever takes fewer steps.
    """
    if axis.kernel <= axis.count:
        taps = enumerate(map(axis.tap, range(axis.kernel)))
        return [((tap, some), at) for tap, (some, at) in taps if some.start < some.stop]
    windows = enumerate(map(axis.window, range(axis.count)))
    return [((some, window), at) for window, (some, at) in windows if some.start < some.stop]


def _matching(image: Array, taps: Array, windows: Windows) -> Iterator[tuple[Array, Array]]:
    """Pairs of views: elements of the image, and taps that lie on them. Padding is left out."""
    rank = len(windows)
    paired = taps.transpose(0, 1, *(axis + i for axis in range(2, 2 + rank) for i in (0, rank)))
    for step in product(*map(_steps_along, windows)):
        indices, positions = zip(*step, strict=True)
        yield image[(..., *positions)], paired[(..., *(i for pair in indices for i in pair))]


def unfold(xp: Any, x: Array, windows: Windows, fill: float = 0) -> Array:
    """x's windows, as (batch, channels, *kernel, *counts). It is a view if there is no padding."""
    shape = (*x.shape[:2], *kernel_of(windows), *counts_of(windows))
    if 0 in shape:
        return xp.empty(shape, x.dtype)
    sizes = (*x.shape[:2], *(max(axis.reach, axis.before + axis.size) for axis in windows))
    if min(axis.before for axis in windows) >= 0:
        if sizes == x.shape:
            return _strided_view(xp, x, windows)
        if prod(sizes) <= prod(shape):
            padded = xp.full(sizes, fill, x.dtype)
            padded[(..., *(slice(axis.before, axis.before + axis.size) for axis in windows))] = x
            return _strided_view(xp, padded, windows)
    # A padded image would be mostly gaps between the taps.
    taps = xp.full(shape, fill, x.dtype)
    for elements, some in _matching(x, taps, windows):
        some[...] = elements
    return taps


def overlap(windows: Windows) -> int:
    """A bound on how many windows lie on one element."""
    return prod(
        min(axis.count, axis.kernel, -(-axis.kernel * axis.dilation // axis.stride))
        for axis in windows
    )


def blank_image(xp: Any, leading: Sequence[int], windows: Windows, dtype: DType) -> Array:
    """An image of zeros, with enough digits for `add_taps` to add terms of this dtype."""
    wide = FLOAT64 if dtype.kind == "f" and overlap(windows) > LONG_SUM else dtype
    return xp.zeros((*leading, *(axis.size for axis in windows)), wide)


def add_taps(image: Array, terms: Array, windows: Windows) -> None:
    """The adjoint of `unfold`: add each of (batch, channels, *kernel, *counts) where it lies."""
    for elements, some in _matching(image, terms, windows):
        elements += some


def taps_in(program: Program, axis: WindowAxis, window: Expr) -> Walk:
    """The elements in a window. One far larger than the image skips its padding."""
    start = program.scaled(window, axis.stride) - program.number(axis.before)
    most = -(-axis.size // axis.dilation)
    if axis.kernel <= most:
        return axis.kernel, lambda tap: start + program.scaled(tap, axis.dilation)
    dilation, kernel = program.numbers(axis.dilation, axis.kernel)
    first = maximum(-(start // dilation), 0)
    return most, lambda tap: where(first + tap < kernel, start + (first + tap) * dilation, -1)


def covering(program: Program, axis: WindowAxis, element: Expr) -> Walk:
    """The windows that hold an element, found by tap or by window, whichever are fewer."""
    stride, dilation, kernel = program.numbers(axis.stride, axis.dilation, axis.kernel)
    padded = element + program.number(axis.before)
    most = min(axis.count, (axis.kernel - 1) * axis.dilation // axis.stride + 1)

    def by_tap(tap: Expr) -> Expr:
        start = padded - program.scaled(tap, axis.dilation)
        return start if axis.stride == 1 else where(start % stride == 0, start // stride, -1)

    def by_window(turn: Expr) -> Expr:
        window = minimum(padded // stride, program.number(axis.count - 1)) - turn
        offset = padded - window * stride
        if axis.dilation == 1:
            return where(offset < kernel, window, -1)
        return where((offset % dilation == 0) & (offset // dilation < kernel), window, -1)

    return (axis.kernel, by_tap) if axis.kernel <= most else (most, by_window)


def reduced_over(
    program: Program, walk: Any, axes: Axes, place: Sequence[Expr], how: str, term: Any
) -> Expr:
    """The reduction of `term(visited place)`, over `taps_in` or `covering` along some axes."""
    walks: dict[int, Walk] = {at: walk(program, axis, place[at]) for at, axis in axes.items()}

    def visit(*turns: Expr) -> Any:
        moved = {at: walks[at][1](turn) for at, turn in zip(walks, turns, strict=True)}
        return term([moved.get(at, index) for at, index in enumerate(place)])

    return program.reduce(how, [count for count, _ in walks.values()], visit)
