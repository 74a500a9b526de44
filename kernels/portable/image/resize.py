"""Resizing: each output is a weighted sum of a few inputs along each axis."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.composing import chosen_axes
from opsreg.catalogue.image.resize import common_scale
from opsreg.catalogue.image.taps import cubic_weight
from opsreg.core.dtypes import FLOAT64, INT64, INTEGERS, Array, DType
from opsreg.core.function_kernel import QUIET
from opsreg.formula import cast, ceil, clip, floor, maximum, rint, where
from opsreg.formula.expr import Expr, Operand, as_number, constant
from opsreg.formula.indexed import ALWAYS, Program, Table, to_dtype

from ..conversion import saturated
from ..indexed import indexed
from .interpolation import interpolation_dtype, saturating

FEW_TAPS = 4
LONG_FILTER = 64
"""A filter with more taps than this is summed in double precision."""


class Stretch(NamedTuple):
    """What becomes of one axis."""

    axis: int
    length: int
    resized: int
    scale: Fraction
    start: float
    end: float


def _as_fraction(scale: Array) -> Fraction:
    """The simple fraction that a scale stands for, such as 1/3, so that ties are exact."""
    simple = Fraction(float(scale)).limit_denominator(1000)
    return simple if scale.dtype.type(float(simple)) == scale else Fraction(float(scale))


class _Axis:
    """The inputs and the weights of one output along a stretched axis."""

    def __init__(self, program: Program, stretch: Stretch, given: dict[str, Any], at: Expr) -> None:
        self._program, self._stretch, self._given = program, stretch, given
        self._last = program.number(float(stretch.length - 1))
        self._position = self._located(cast(at, FLOAT64))
        self.is_inside = ALWAYS
        """If not, it takes the extrapolation value."""
        if given["coordinates"] == "tf_crop_and_resize":
            self.is_inside = ~((self._position < 0) | (self._position > self._last))
        self.count = _tap_count(stretch, given)
        if given["mode"] != "nearest":
            total = _summed(program, self.count, lambda tap: self._filter(tap)[1])
            self._total = where(total == 0, 1, total)

    def _located(self, i: Expr) -> Expr:
        """Where an output lies on the input's axis. Each form divides once, to keep ties exact."""
        _, _, resized, scale, *bounds = self._stretch
        numbers = map(float, (resized, scale.denominator, scale.numerator, *bounds))
        (m, over, under, start, end), last = self._program.numbers(*numbers), self._last
        match self._given["coordinates"]:
            case "asymmetric":
                return i * over / under
            case "tf_half_pixel_for_nn":
                return (i + 0.5) * over / under
            case "align_corners":
                return i * last / maximum(m - 1, 1)
            case "half_pixel_symmetric":
                return (i + 0.5 - m / 2) * over / under + last / 2
            case "pytorch_half_pixel" if resized == 1:
                return i
            case "tf_crop_and_resize" if resized == 1:
                return (start + end) / 2 * last
            case "tf_crop_and_resize":
                return (start * (m - 1 - i) + end * i) * last / (m - 1)
        return (i + 0.5) * over / under - 0.5

    def _nearest(self) -> Expr:
        mode, position = self._given["nearest_mode"], self._position
        if mode.startswith("round"):
            return ceil(position - 0.5) if mode == "round_prefer_floor" else floor(position + 0.5)
        rounds_up = mode == "ceil" or (mode == "legacy" and self._stretch.scale < 1)
        return ceil(position) if rounds_up else floor(position)

    def _filter(self, tap: Operand) -> tuple[Expr, Expr]:
        number, given = self._program.number, self._given
        index = floor(self._position) + (number(1 - self.count // 2) + tap)
        distance = abs(index - self._position) * number(_squeeze(self._stretch, given))
        if given["mode"] == "cubic":
            a = number(float(given["cubic_coefficient"]))
            near, far = (cubic_weight(distance, is_near, a) for is_near in (True, False))
            weight = where(distance >= 2, 0, where(distance > 1, far, near))
        else:
            weight = maximum(1 - distance, 0)
        if given["exclude_outside"]:
            weight = where((index < 0) | (index > self._last), 0, weight)
        return index, weight

    def tap(self, tap: Operand) -> tuple[Expr, Expr]:
        if self._given["mode"] == "nearest":
            index, weight = self._nearest(), constant(1, FLOAT64)
        else:
            index, weight = self._filter(tap)
            weight /= self._total
        if self.is_inside is not ALWAYS:
            weight = where(self.is_inside, weight, 0)
        return clip(index, 0, self._last), weight


def _squeeze(stretch: Stretch, given: dict[str, Any]) -> float:
    return min(float(stretch.scale), 1.0) if given["antialias"] and stretch.scale else 1.0


def _tap_count(stretch: Stretch, given: dict[str, Any]) -> int:
    reach = {"nearest": 0, "linear": 1, "cubic": 2}[given["mode"]]
    return 2 * math.ceil(reach / _squeeze(stretch, given)) or 1


def _summed(program: Program, count: int, term: Callable[[Any], Expr]) -> Expr:
    """A few taps are written out, so that many planes can share their weights."""
    if count > FEW_TAPS:
        return program.reduce("sum", [count], term)
    return reduce(operator.add, map(term, range(count)))


def _cost_order(stretch: Stretch) -> tuple[bool, int]:
    """Shrink first, and gather along the last axis, which is slow, while the array is small."""
    grows = stretch.resized > stretch.length
    return grows, -stretch.axis if grows else stretch.axis


def stretches_of(x: Any, y: Any, given: dict[str, Any]) -> list[Stretch]:
    """Those from x to y that change anything, in the best order. `given` has the host inputs."""
    sizes, scales, roi = (given[name] for name in ("sizes", "scales", "roi"))
    axes = chosen_axes(x, given["axes"])
    lengths, resized = ([each.shape[axis] for axis in axes] for each in (x, y))
    if sizes is None or not sizes.size:
        factors = list(map(_as_fraction, scales.contents))
    elif given["aspect_ratio"] == "stretch":
        factors = [Fraction(m, n or 1) for m, n in zip(resized, lengths, strict=True)]
    else:
        factors = [common_scale(lengths, sizes.contents.tolist(), given["aspect_ratio"])] * x.rank
    bounds = [[0.0] * len(axes), [1.0] * len(axes)]
    if given["coordinates"] == "tf_crop_and_resize" and roi is not None and roi.size:
        bounds = roi.contents.reshape(2, -1).tolist()
    stretches = map(Stretch, axes, lengths, resized, factors, *bounds)
    changing = (each for each in stretches if each.scale != 1 or (each.start, each.end) != (0, 1))
    return sorted(changing, key=_cost_order)


def _passes(x: Table, y: Any, given: dict[str, Any]) -> list[list[Stretch]]:
    """A GPU takes all axes at once if they have few taps. Otherwise each has a pass of its own."""
    stretches = stretches_of(x, y, given)
    taps = math.prod(_tap_count(each, given) for each in stretches)
    is_one = taps <= (FEW_TAPS**2 if x.program.is_on_gpu else 1)
    return [stretches] if is_one else [[each] for each in stretches]


def fill_value(dtype: DType, given: dict[str, Any]) -> Array:
    value = np.array(given["extrapolation_value"])
    if dtype in INTEGERS:
        return np.asarray(saturated(np, np.rint(value), dtype))
    return np.array("", dtype) if dtype.hasobject else QUIET.copy().run(value.astype, dtype)


def filter_tables(program: Program, stretch: Stretch, given: Any) -> list[Table]:
    """The index and the weight of each output's taps. An extrapolated one has no weights."""
    (at,) = program.axes(stretch.resized)
    axis = _Axis(program, stretch, dict(given), at)
    tables = [program.empty((stretch.resized, axis.count), dtype) for dtype in (INT64, FLOAT64)]
    tap = program.tap(axis.count)
    program.step(*(x.put([at, tap], value) for x, value in zip(tables, axis.tap(tap), strict=True)))
    return tables


def _filtered(x: Table, axes: dict[int, _Axis], place: Sequence[Expr], dtype: DType) -> Expr:
    def along(pending: Sequence[int], place: Sequence[Expr]) -> Expr:
        if not pending:
            return to_dtype(x[place], dtype)

        def term(tap: Operand) -> Expr:
            index, weight = axes[pending[0]].tap(tap)
            value = along(pending[1:], [*place[: pending[0]], index, *place[pending[0] + 1 :]])
            # An infinity or NaN must not reach outputs that give it no weight.
            return where(weight == 0, 0, value) * to_dtype(weight, dtype)

        return _summed(x.program, axes[pending[0]].count, term)

    return along(sorted(axes), place)


@indexed()
def resize(program: Program, x: Table, **given: Any) -> Table:
    passes, dtype = _passes(x, given["outputs"][0], given), x.dtype
    stretches = [each for some in passes for each in some]
    if not stretches:
        return program.copy(x)
    for some in passes:
        new = {each.axis: each.resized for each in some}
        shape = [new.get(axis, length) for axis, length in enumerate(x.shape)]
        place, is_last = program.axes(*shape), some is passes[-1]
        axes = {each.axis: _Axis(program, each, given, place[each.axis]) for each in some}
        inside, fill = None, as_number(0)
        if is_last and given["coordinates"] == "tf_crop_and_resize":
            each_inside = (_Axis(program, s, given, place[s.axis]).is_inside for s in stretches)
            inside = reduce(operator.and_, each_inside)
            fill = program.constant(fill_value(dtype, given))[()]
        if given["mode"] == "nearest":
            source = [axes[at].tap(0)[0] if at in axes else i for at, i in enumerate(place)]
            value, wide = x.get(source, 0 if inside is None else fill, inside), dtype
        else:
            wide = interpolation_dtype(x.dtype)
            if max(axis.count for axis in axes.values()) > LONG_FILTER:
                wide = np.promote_types(wide, FLOAT64)
            value = _filtered(x, axes, place, wide)
            value = saturating(rint(value), dtype) if is_last and dtype in INTEGERS else value
            value = value if inside is None else where(inside, to_dtype(value, dtype), fill)
        x = program.empty(shape, dtype if is_last else wide)
        program.step(x.put(place, value))
    return x


@indexed()
def _resize_transposed(program: Program, x: Table, g: Table, **given: Any) -> Table:
    passes = list(filter(None, _passes(x, g, given)))
    for some in reversed(passes):
        old, place = {each.axis: each.length for each in some}, program.axes(*g.shape)
        sums = program.full([old.get(axis, n) for axis, n in enumerate(g.shape)], FLOAT64)
        target, share = list(place), cast(g[place], FLOAT64)
        has_weight = ALWAYS
        for each in some:
            axis = _Axis(program, each, given, place[each.axis])
            target[each.axis], weight = axis.tap(program.tap(axis.count))
            share, has_weight = share * weight, has_weight & (weight != 0)
        program.step(sums.put(target, share, "sum", when=has_weight))
        g = sums
    dtype = given["outputs"][0].dtype
    return program.converted(g if passes else program.copy(g), dtype)
