"""Ops that slice, pad, reverse and pick elements."""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import along, as_dtype_of, flat
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import BOOL, EVERY_DTYPE, INT64, REALS, promote
from opsreg.core.opdef import Sample
from opsreg.core.rules import exceeds, normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import ONE_VALUE, expect, ints, vector
from opsreg.nd4j.checks import ALIKE, Spec, both_or_neither, in_range, listed
from opsreg.nd4j.conditions import TESTS, TESTS_DOC, passes
from opsreg.nd4j.declaring import form, own_refusals, vjp
from opsreg.nd4j.kinds import Data, Element, Float, Host, Index, Ints, Listed, Number, Real

_MASKS = ["begin_mask", "ellipsis_mask", "end_mask", "new_axis_mask", "shrink_mask"]
_STRIDED: Any = {
    "inputs": {"begin? end? steps?": Listed},
    "i": f"{' '.join(_MASKS)} bounds",
    "defaults": dict.fromkeys(_MASKS, 0),
}


def _subscript(bit: int, start: int, end: int, step: int, masks: dict[str, int]) -> Any:
    no_start, is_ellipsis, no_end, is_new, shrinks = (masks[name] >> bit & 1 for name in _MASKS)
    if is_ellipsis or is_new:
        return ... if is_ellipsis else None
    return start if shrinks else slice(None if no_start else start, None if no_end else end, step)


def _subscripts(hosts: Sequence[Any], bounds: Ints, masks: dict[str, int]) -> list[Any]:
    begin, end, steps = hosts
    if begin is not None and not bounds:
        columns = [ints(begin, name="begin"), ints(end, name="end")]
        columns.append(ints(steps, [1] * begin.size, "steps"))
        for name, column in zip(("end", "steps"), columns[1:], strict=True):
            expect(len(column) == begin.size, name, f"{begin.size} values, as in begin", column)
    else:
        expect(len(bounds) % 3 == 0, "bounds", "as many begins as ends and steps", bounds)
        columns = np.reshape(bounds, (3, len(bounds) // 3)).tolist()
    entries = enumerate(zip(*columns, strict=True))
    return [_subscript(bit, a, b, step, masks) for bit, (a, b, step) in entries]


@form(
    Sample((3, 4), bounds=(1, 0, 3, 4, 1, 2), shrink_mask=1),
    synonyms="stridedslice",
    own_bp=True,
    **_STRIDED,
)
def strided_slice(x: Data, *hosts: Any, bounds: Ints = (), **masks: int) -> Any:
    """TensorFlow's strided slice. `bounds` is all begins, then all ends, then all steps."""
    items = _subscripts(hosts, bounds, masks)
    expect(items.count(...) <= 1, "ellipsis_mask", "one bit at most", masks["ellipsis_mask"])
    blamed = {"index": "bounds", "steps": "bounds"} if bounds else {"index": "begin"}
    return own_refusals(**blamed)(operator.getitem)(x, tuple(items))


@form(Sample((3, 4), (2, 2), bounds=(1, 0, 3, 4, 1, 2)), shapes={"x": "*shape"}, **_STRIDED)
def strided_slice_bp(x: Float, g: Float, *hosts: Any, bounds: Ints = (), **masks: int) -> Any:
    """The gradient of `strided_slice`."""
    shape = strided_slice(x, *hosts, bounds=bounds, **masks).shape
    if g.ndim != len(shape) and math.prod(g.shape) == math.prod(shape) == 1:
        g = ops.reshape(g, shape)
    return vjp(strided_slice)(x, *hosts, g, bounds=bounds, **masks)


def box_is_inside(x: TensorSpec, begin: Spec, size: Spec, bounds: Ints) -> None:
    """There is a begin and a size for each axis of x, and the box lies within x."""
    starts = listed("begin", begin, bounds[: x.rank])
    sizes = listed("size", size, bounds[x.rank : 2 * x.rank])
    names = ("bounds", "bounds") if begin is None else ("begin", "size")
    for name, values, least in zip(names, (starts, sizes), (0, -1), strict=True):
        fits = len(values) == x.rank and min(values, default=0) >= least
        expect(fits, name, f"{x.rank} values of {least} or more, one for each axis", values)
    ends = zip(starts, sizes, x.shape, strict=True)
    is_inside = not any(exceeds(a + max(k, 0), n) for a, k, n in ends)
    blamed = ", ".join(dict.fromkeys(names))
    expect(is_inside, blamed, f"a box within shape {x.shape}", (starts, sizes))


@form(Sample((3, 4), bounds=(1, 1, 2, -1)), constraints=[box_is_inside])
def _slice(x: Data, begin: Listed = None, size: Listed = None, *, bounds: Ints = ()) -> Any:
    """A box of x. `bounds` is all begins and then all sizes, of which -1 runs to the end."""
    starts, sizes = ints(begin, bounds[: x.ndim]), ints(size, bounds[x.ndim : 2 * x.ndim])
    box = (slice(a, None if k == -1 else a + k) for a, k in zip(starts, sizes, strict=True))
    return x[tuple(box)]


def _pad_patterns(x_rank: int) -> dict[str, Any]:
    """A scalar counts as a vector, unless there are no pads."""
    pads = [f"{x_rank} 2"] if x_rank > 1 else vector("2") + ["0", "0 2"] * (x_rank == 0)
    return {"x": " ".join(axis_names(x_rank)), "pads": pads, "y": " ".join("_" * x_rank) or "..."}


def pads_fit(x: TensorSpec, pads: TensorSpec, **given: Any) -> None:
    """The pads are 0 or more, and mirror no more elements than there are."""
    mode = _MODES[given["mode"] if "mode" in given else 1 + given["symmetric"]]
    values = listed("pads", pads)
    expect(min(values, default=0) >= 0, "pads", "pads of 0 or more", values)
    for at, count in enumerate(values if mode != "constant" else ()):
        if count and isinstance(size := (x.shape or (1,))[at // 2], int):
            most = max(size - (mode == "reflect"), 0)
            expect(count <= most, "pads", f"at most {most} to mirror on axis {at // 2}", count)


def _padded(x: Any, pads: Any, mode: str, value: Any = None) -> Any:
    x = x if x.ndim or not pads.size else x[None]
    pairs = np.array(ints(pads), INT64).reshape(-1, 2)
    if mode == "symmetric":
        return ops.pad_symmetric(x, pairs)
    return ops.pad(x, pairs, value, mode=mode)


_MODES = ("constant", "reflect", "symmetric")
_PADS = np.array([[1, 0], [2, 1]])


@form(Sample((2, 3), _PADS, value=1.5), shapes=_pad_patterns, constraints=[pads_fit])
def pad(x: Data, pads: Host, value: Element = 0, *, mode: Annotated[int, range(3)] = 0) -> Any:
    """x padded with a value (mode 0), its reflection (1) or its mirror image with the edge (2)."""
    return _padded(x, pads, _MODES[mode], np.array(value).astype(x.dtype) if mode == 0 else None)


@form(Sample((2, 3), _PADS, symmetric=True), shapes=_pad_patterns, constraints=[pads_fit])
def mirror_pad(x: Data, pads: Host, *, symmetric: bool = False) -> Any:
    """x padded with its reflection, which repeats the edge if it is symmetric."""
    return _padded(x, pads, _MODES[1 + symmetric])


@form(Sample((2, 3), axes=(1,)), synonyms="reverse_v2", shapes=ALIKE)
def reverse(x: Data, axes: Ints = ()) -> Any:
    """x reversed along these axes. With none, it is unchanged."""
    return ops.flip(x, axes=axes)


def _sequence_patterns(time_axis: int, batch_axis: int, x_rank: int) -> dict[str, Any]:
    normal_axis(time_axis, x_rank, "time_axis")
    sizes = axis_names(x_rank)
    lengths = vector(sizes[normal_axis(batch_axis, x_rank, "batch_axis")])
    return {"x y": " ".join(sizes), "lengths": lengths}


@form(Sample((2, 3), np.array([3, 2]), time_axis=1), shapes=_sequence_patterns)
def reverse_sequence(x: Data, lengths: Index, *, time_axis: int, batch_axis: int = 0) -> Any:
    """Each item of the batch reversed within its length."""
    lengths = as_dtype_of(flat(lengths), INT64)
    return ops.reverse_sequence(x, lengths, time_axis=time_axis, batch_axis=batch_axis)


@form(
    Sample((2, 3), shift=2),
    Sample((2, 3), np.array([1]), np.array([1])),
    i="shift axes",
    shapes=ALIKE,
)
def roll(x: Data, shifts: Listed = None, axes: Ints = (), *, shift: int = 0) -> Any:
    """x rolled along axes. One shift serves them all. With no axes, x is rolled flat."""
    steps = ints(shifts, [shift], "shifts")
    if not axes:
        return ops.reshape(ops.roll_axes(flat(x), shifts=steps, axes=[0]), x.shape)
    return ops.roll_axes(x, shifts=steps * len(axes) if len(steps) == 1 else steps, axes=axes)


@form(
    Sample((2, 3), np.array([2, 0]), axis=1),
    Sample((3, 2), listed=(1,)),
    shapes={"x": "_ ..."},
    ranges={"listed": "[0, inf)"},
)
def gather(x: Data, indices: Index = None, axis: int = 0, *, listed: Ints = ()) -> Any:
    """The slices of x at these indices. They may be listed instead: a single one drops the axis."""
    axis = normal_axis(axis, x.ndim)
    if indices is not None:
        return ops.gather(x, in_range(indices, x.shape[axis]), axis=axis)
    expect(bool(listed), "indices", "an input, or a list", "neither")
    expect(max(listed) < x.shape[axis], "listed", f"indices within {x.shape[axis]}", listed)
    return ops.gather(x, np.array(listed[0] if len(listed) == 1 else listed), axis=axis)


def tuples_fit(x: TensorSpec, indices: TensorSpec) -> None:
    """The tuples are no longer than the rank of x."""
    fits = not exceeds((indices.shape or (1,))[-1], x.rank)
    expect(fits, "indices", f"a last axis of {x.rank} or less", f"shape {indices.shape}")


@form(Sample((2, 3), np.array([[1, 2], [0, 0]])), constraints=[tuples_fit])
def gather_nd(x: Data, indices: Index) -> Any:
    """The slices of x that the tuples along the last axis of indices address."""
    indices = indices if indices.ndim else indices[None]
    return ops.gather_nd(x, in_range(indices, x.shape[: indices.shape[-1]]))


def tables_come_first(tables_and_ids: tuple[TensorSpec, ...]) -> None:
    """Before the ids there is a table of rank 1 or more, or there are several."""
    name, tables = "tables_and_ids", tables_and_ids[:-1]
    expect(bool(tables), name, "a table and ids", "one input")
    expect(len(tables) > 1 or tables[0].rank > 0, f"{name}[0]", "a table with rows", "shape ()")


@form(Sample((3, 2), np.array([2, 0])), gives=REALS, constraints=[tables_come_first])
@own_refusals(xs="tables_and_ids")
def embedding_lookup(*tables_and_ids: Real) -> Any:
    """The rows of one table, or several whole tables stacked, by the ids in the last input."""
    *tables, ids = tables_and_ids
    table, ids = (tables[0], ids) if len(tables) == 1 else (ops.stack(*tables), flat(ids))
    return ops.gather(table, in_range(ids, table.shape[0], "tables_and_ids"))


def _truth(condition: Any) -> Any:
    return condition if condition.dtype == BOOL else condition != 0


def _selected(condition: Any, x: Any, y: Any) -> Any:
    dtype, wider = promote(x.dtype, y.dtype), max(x, y, key=lambda each: each.ndim)
    if condition.shape != wider.shape and condition.ndim and wider.ndim:
        condition = along(condition, 0, wider.ndim)
    return ops.select(_truth(condition), as_dtype_of(x, dtype), as_dtype_of(y, dtype))


def dtypes_mix(x: Spec, y: Spec) -> None:
    """Strings and complex numbers go with no other dtype."""
    if x and y and {x.dtype.kind, y.dtype.kind} & {"c", "O"}:
        expect(x.dtype == y.dtype, "y", f"a dtype that mixes with {x.dtype}", y.dtype)


_ROWS = np.array([True, False])
_CHOICES = {"condition": ["rows *rest", *vector("rows"), *ONE_VALUE], "x": ["", "rows *rest"]}
_PAIRED = {**_CHOICES, "y": _CHOICES["x"]}
_MIXING = Sample(_ROWS, np.ones(2), np.ones(2, np.complex64), violates="dtypes_mix")
_WHERE_SAMPLES = Sample(_ROWS), _MIXING, Sample(_ROWS, (2,), violates="both_or_neither")
_WHERE: Any = {
    "constraints": [both_or_neither("x", "y"), dtypes_mix],
    "gives": EVERY_DTYPE,
    "gradient": False,
}


@form(
    Sample(_ROWS, (2, 3), (2, 3)),
    _MIXING,
    gives="x y",
    constraints=[dtypes_mix],
    shapes={**_PAIRED, "z": ["rows *rest", "..."]},
)
def select(condition: Number, x: Data, y: Data) -> Any:
    """x where the condition holds, and y elsewhere. Unless it has x's shape, it picks rows."""
    return _selected(condition, x, y)


@form(*_WHERE_SAMPLES, Sample(_ROWS, (2, 3), (2, 3)), name="Where", shapes=_PAIRED, **_WHERE)
def _where(condition: Number, x: Data = None, y: Data = None) -> Any:
    """The coordinates of the non-zeros, a row each. With x and y, it is `select`."""
    return ops.nonzero(condition).T if x is None else _selected(condition, x, y)


@form(*_WHERE_SAMPLES, Sample(_ROWS, (2,), ()), outputs="*ys", shapes=_CHOICES, **_WHERE)
def where_np(condition: Number, x: Data = None, y: Data = None) -> Any:
    """The coordinates of the non-zeros, a vector for each axis.

    With x and y: x, with the true places replaced by a scalar y or by y's elements in turn.
    """
    if x is None:
        return tuple(ops.nonzero(condition if condition.ndim else condition[None]))
    truth, values = _truth(condition), flat(as_dtype_of(y, x.dtype))
    if values.shape[0] == 1:
        return _selected(truth, values[0], x)
    if values.shape[0] == 0 or truth.shape != x.shape:
        expect(y.shape == x.shape, "y", f"one value, or shape {x.shape}", f"shape {y.shape}")
        return _selected(truth, ops.reshape(values, x.shape), x)
    turns = ops.maximum(ops.cumsum(flat(truth).astype(INT64)) - 1, 0)
    has_value = turns < values.shape[0]
    turns = ops.ensure(turns, has_value, argument="y", expected="a value for each true place")
    return _selected(truth, ops.reshape(ops.gather(values, turns), x.shape), x)


@form(
    doc=f"The elements of x that pass a test against y or a value, and their count.\n\n{TESTS_DOC}",
    choices={"test": TESTS},
    outputs="chosen count",
    gradient=False,
    shapes={"x": "*shape", "y": ["*shape", *ONE_VALUE], "chosen": "_", "count": ""},
    dtype_of={"count": "int64"},
)
def choose(x: Real, y: Real = None, *, test: int, value: float = 0) -> Any:
    other = value if y is None else flat(y).astype("float64")
    is_chosen = passes(flat(x).astype("float64"), test, other)
    return ops.compress(flat(x), is_chosen), ops.reduce_sum(is_chosen.astype(INT64))
