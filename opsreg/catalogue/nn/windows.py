"""Where the windows of a convolution or a pooling lie, for declarations and kernels alike.

Images are laid out (batch, channels, *spatial). A kernel gets its geometry with
`Sliding.of(attributes).over(x.shape[2:], kernel_shape)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch
from opsreg.core.spec import Dim, Shape, TensorSpec

STRIDES = Attribute("strides", "ints", (), "The steps; 1 unless given.", range="[1, inf)")
DILATIONS = Attribute("dilations", "ints", (), "Tap spacing; 1 unless given.", range="[1, inf)")
PADS = Attribute("pads", "ints", (), "Before each spatial axis, then after each.", range="[0, inf)")
AUTO_PAD = Attribute(
    "auto_pad",
    "str",
    "NOTSET",
    "SAME pads for ceil(size / stride) windows, with an odd element last (UPPER) or first (LOWER).",
    choices=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
)
WINDOW_ATTRIBUTES = (STRIDES, DILATIONS, PADS, AUTO_PAD)
IMAGES = "batch channels _ ..."
"""The pattern of x, which has one spatial axis or more."""


@attrs.frozen
class WindowAxis:
    """`count` windows of `kernel` taps along an axis of `size` elements.

    Tap t of window w reads position `w * stride + t * dilation - before`. The last window may end
    short of the padding `after`, or with ceil_mode beyond it.
    """

    size: int
    kernel: int
    count: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The distance from the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + _span(self.kernel, self.dilation)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is one element, and each element one window."""
        is_dense = self.stride == 1 or self.size == 1
        return self.kernel == 1 and self.before == 0 and self.count == self.size and is_dense

    def tap(self, tap: int) -> tuple[slice, slice]:
        """The windows in which this tap is inside the image, and the positions that it reads."""
        return self._inside(tap * self.dilation - self.before, self.stride, self.count)

    def window(self, window: int) -> tuple[slice, slice]:
        """The taps of this window that are inside the image, and the positions that they read."""
        return self._inside(window * self.stride - self.before, self.dilation, self.kernel)

    def cut(self, windows: slice) -> tuple["WindowAxis", slice]:
        """Some neighbouring windows as an axis of their own, and the part of the image under it."""
        first, stop, _ = windows.indices(self.count)
        start = first * self.stride - self.before
        some = attrs.evolve(self, count=stop - first)
        low, high = (min(max(0, edge), self.size) for edge in (start, start + some.reach))
        before = low - start if low < high else 0
        return attrs.evolve(some, size=max(0, high - low), before=before, after=0), slice(low, high)

    def _inside(self, start: int, step: int, count: int) -> tuple[slice, slice]:
        first = max(0, _ceil_divide(-start, step))
        stop = max(first, min(count, _ceil_divide(self.size - start, step)))
        return slice(first, stop), slice(start + first * step, start + stop * step, step)


Windows: TypeAlias = tuple[WindowAxis, ...]
"""One for each spatial axis."""


class Sliding(NamedTuple):
    """The attributes that place windows. The last two belong to transposed convolution."""

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Sliding":
        """From an op's attributes, which may include others."""
        return cls._make(map(attributes.get, cls._fields, cls._field_defaults.values()))

    def require_rank(self, rank: int) -> None:
        """Every attribute must suit `rank` spatial axes."""
        for name in ("strides", "dilations", "pads", "output_padding", "output_shape"):
            values, length = getattr(self, name), 2 * rank if name == "pads" else rank
            if values and len(values) != length:
                raise Mismatch(name, f"{length} values, for {rank} spatial axes", values)
        if self.auto_pad != "NOTSET" and any(self.pads):
            raise Mismatch("pads", f"none, since auto_pad is {self.auto_pad}", self.pads)

    def over(self, image: Sequence[int], kernel: Sequence[int]) -> Windows:
        """The windows that slide over an image of this spatial shape."""
        return tuple(map(self._over, range(len(image)), image, kernel))

    def onto(self, counts: Sequence[int], kernel: Sequence[int]) -> Windows:
        """This many windows, over the image that a transposed convolution spreads them onto."""
        return tuple(map(self._onto, range(len(counts)), counts, kernel))

    def counts(self, image: Shape, kernel: Shape) -> Shape:
        """How many windows `over` gives along each axis, where sizes may be named or unknown."""
        return tuple(map(self._count, range(len(image)), image, kernel))

    def image(self, counts: Shape, kernel: Shape) -> Shape:
        """The shape of the image that `onto` gives, where sizes may be named or unknown."""
        return self.output_shape or tuple(
            self._onto(axis, count, taps).size
            if isinstance(count, int) and isinstance(taps, int)
            else None
            for axis, (count, taps) in enumerate(zip(counts, kernel, strict=True))
        )

    @property
    def _same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def _given(self, axis: int) -> tuple[int, int, int, int]:
        """An axis's stride, dilation, and explicit padding before and after."""
        before, after = self.pads[axis :: len(self.pads) // 2] if self.pads else (0, 0)
        stride = self.strides[axis] if self.strides else 1
        return stride, self.dilations[axis] if self.dilations else 1, before, after

    def _split(self, padding: int) -> tuple[int, int]:
        half = max(0, padding) // 2
        rest = max(0, padding) - half
        return (half, rest) if self.auto_pad == "SAME_UPPER" else (rest, half)

    def _count(self, axis: int, size: Dim, kernel: Dim) -> Dim:
        if isinstance(size, int) and isinstance(kernel, int):
            return self._over(axis, size, kernel).count
        stride, dilation, before, after = self._given(axis)
        refilled = isinstance(kernel, int) and before + after + 1 == _span(kernel, dilation)
        return size if stride == 1 and (self._same or refilled) else None

    def _over(self, axis: int, size: int, kernel: int) -> WindowAxis:
        stride, dilation, before, after = self._given(axis)
        span = _span(kernel, dilation)
        room = before + size + after - span
        if self._same:
            count = _ceil_divide(size, stride)
            before, after = self._split((count - 1) * stride + span - size)
        elif self.ceil_mode and self.auto_pad == "NOTSET":
            count = _ceil_divide(room, stride) + 1
            count -= (count - 1) * stride >= before + size  # it would start in the padding
        else:
            count = room // stride + 1
        if count < 1 and size:
            expected = f"size {span - before - after} or more on axis {axis + 2}, to hold a window"
            raise Mismatch("x", expected, size)
        return WindowAxis(size, kernel, max(0, count), stride, dilation, before, after)

    def _onto(self, axis: int, count: int, kernel: int) -> WindowAxis:
        stride, dilation, before, after = self._given(axis)
        extra = self.output_padding[axis] if self.output_padding else 0
        full = (count - 1) * stride + _span(kernel, dilation) + extra
        size = full - before - after
        if self.output_shape or self._same:
            size = self.output_shape[axis] if self.output_shape else count * stride
            before, after = self._split(full - size)
        elif size < 1 and count:
            expected = f"less than {full} in all on axis {axis + 2}, to leave an output"
            raise Mismatch("pads", expected, self.pads)
        return WindowAxis(max(0, size), kernel, count, stride, dilation, before, after)


def checked_window(
    x: TensorSpec, weights: TensorSpec | None = None, kernel_shape: Shape = (), **attributes: Any
) -> tuple[Sliding, Shape]:
    """How a call's windows slide, and their taps: the last axes of weights, or kernel_shape."""
    sliding, rank = Sliding.of(attributes), x.rank - 2
    if weights is not None:
        if 0 in (kernel_shape := weights.shape[-rank:]):
            raise Mismatch("weights", "no empty spatial axis", f"shape {weights.shape}")
    elif len(kernel_shape) != rank:
        raise Mismatch("kernel_shape", f"{rank} values, for {rank} spatial axes", kernel_shape)
    sliding.require_rank(rank)
    return sliding, kernel_shape


def window_fits(x: TensorSpec, **given: Any) -> None:
    """The window's attributes have values for each spatial axis, and x, once padded, holds it."""
    sliding, kernel = checked_window(x, **given)
    sliding.counts(x.shape[2:], kernel)


def spatial(x_rank: int, note: str = "") -> str:
    """A pattern for as many sizes as x has spatial axes, whichever they are."""
    return " ".join([f"_{note}"] * max(x_rank - 2, 1))


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)
