"""Segment reductions, scatters and partitions."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    as_dtype_of,
    filled,
    flat,
    in_one_dtype,
    is_open,
    merged_last,
    unmerged,
)
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import FLOATS, INT64, REALS
from opsreg.core.opdef import OpDef, Sample
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.rules import normal_axes, shapes_differ
from opsreg.core.spec import TensorSpec, element_count
from opsreg.nd4j.arguments import expect, ints, vector
from opsreg.nd4j.checks import ALIKE, in_range, listed, not_negative
from opsreg.nd4j.declaring import form, own_refusals, vjp
from opsreg.nd4j.kinds import Count, Data, Float, Index, Ints, Positive, Real, Sizes

_IDS = np.array([0, 0, 2, 3])
_ROWS = {"x": "rows *rest", "ids": vector("rows")}
_SEGMENTS: Any = {"shapes": {**_ROWS, "y": "_segments *rest"}, "own_bp": True}
_BACK: Any = {"outputs": "dx ids_again", "dtype_of": {"ids_again": "ids"}}


def _sorted(ids: Any) -> Any:
    return ops.ensure(ids, ids[:-1] <= ids[1:], argument="ids", expected="sorted ids")


def _declare_segment_bp(forward: OpDef, reduction: str, is_sorted: bool) -> None:
    counted: Any = {} if is_sorted else {"count": 4}
    options: Any = {"defaults": dict.fromkeys(counted, int), "ranges": {"count": "[0, inf)"}}
    doc = f"The gradient of `{forward.name}`, and the ids again. Every tied extreme takes all of g."
    sample = Sample((4, 2), _IDS, (4, 2), **counted)
    shapes = {**_ROWS, "g": "count *rest"}

    @form(sample, name=f"{forward.name}_bp", doc=doc, shapes=shapes, **_BACK, **options)
    def backward(x: Float, ids: Index, g: Float, **count: int) -> Any:
        # Sorted ids end with the last row of g, and so tell its length if that is open.
        segments = count.get("count", None if is_open(g.shape[0]) else g.shape[0])
        rows, options = flat(ids), {"reduction": reduction, "count": segments}
        if is_sorted:
            ends_with_g = _sorted(rows)[-1:].astype(INT64) == g.shape[0] - 1
            rows = ops.ensure(rows, ends_with_g, argument="g", expected="a row for each segment")
        if reduction not in ("max", "min"):
            return ops.segment_reduce_bp(x, rows, g, **options), ids  # type: ignore[arg-type]
        extremes = ops.gather(ops.segment_reduce(x, rows, **options), rows)  # type: ignore[arg-type]
        return ops.select(x == extremes, ops.gather(as_dtype_of(g, x.dtype), rows), 0), ids


def _declare_sorted(reduction: str) -> None:
    empty = int(reduction == "prod")
    doc = f"The {reduction} of the rows of x with each sorted id. Of none, it is {empty}."

    @form(Sample((4, 2), _IDS), name=f"segment_{reduction}", doc=doc, **_SEGMENTS)
    def forward(x: Real, ids: Index) -> Any:
        return ops.segment_reduce(x, _sorted(flat(ids)), reduction=reduction, empty=empty)

    _declare_segment_bp(forward, reduction, is_sorted=True)


def _declare_unsorted(reduction: str) -> None:
    doc = f"The {reduction} of the rows of x with each id, for `count` ids in any order."
    sample = Sample((4, 2), _IDS[::-1], count=5)

    @form(sample, name=f"unsorted_segment_{reduction}", doc=doc, **_SEGMENTS)
    def forward(x: Real, ids: Index, count: Count) -> Any:
        empty = None
        if reduction in ("max", "min") and x.dtype in FLOATS:
            infinity = np.array(-np.inf if reduction == "max" else np.inf, x.dtype)
            empty = float(np.nextafter(infinity, np.zeros_like(infinity)))
        y = ops.segment_reduce(x, flat(ids), reduction=reduction, count=count, empty=empty)
        if reduction == "max" and x.dtype.kind == "i":  # minus the largest, and not the lowest
            sizes = ops.segment_reduce(filled(x, x.shape, 1, INT64), flat(ids), count=count)
            y = ops.select(sizes > 0, y, -np.iinfo(x.dtype).max)
        return y

    _declare_segment_bp(forward, reduction, is_sorted=False)


for _reduction in ("sum", "mean", "max", "min", "prod"):
    _declare_sorted(_reduction)
    _declare_unsorted(_reduction)
_declare_unsorted("sqrt_n")

_FLAGS: Any = {"b": "lock check", "defaults": {"lock check": False}}
"""Neither changes a result: updates never race, and indices are always checked."""


def _scatter_patterns(indices_rank: int) -> dict[str, Any]:
    """The updates have a row for each index, in the indices' shape or flattened."""
    picks = axis_names(indices_rank)
    rows = dict.fromkeys([" ".join([*picks, "*rest"]), f"{'*'.join(picks) or 1} *rest"])
    return {"x y": "rows *rest", "indices": " ".join(picks), "updates": [*rows]}


def _declare_scatter(name: str, reduction: str) -> None:
    doc = f"`scatter_rows` with reduction {reduction}."

    @form(Sample((5, 2), _IDS, (4, 2)), name=name, doc=doc, shapes=_scatter_patterns, **_FLAGS)
    def scatter(x: Real, indices: Index, updates: Real, **flags: bool) -> Any:
        rows = ops.reshape(as_dtype_of(updates, x.dtype), flat(indices).shape + x.shape[1:])
        return ops.scatter_rows(x, in_range(flat(indices), x.shape[0]), rows, reduction=reduction)


for _name in ("add", "sub", "mul", "div", "max", "min"):
    _declare_scatter(f"scatter_{_name} Scatter{_name.title()}", _name)
_declare_scatter("scatter_upd ScatterUpdate", "none")


def an_update_for_each_tuple(indices: TensorSpec, updates: TensorSpec, **given: Any) -> None:
    """updates has the leading axes of indices, and then the result's that the tuples leave."""
    shape = given["x"].shape if "x" in given else listed("shape", given["shape"])
    *leading, depth = indices.shape or (1,)
    if isinstance(depth, int):
        expect(depth <= len(shape), "indices", f"a last axis of {len(shape)} or less", depth)
        expected = (*leading, *shape[depth:])
        fits = not shapes_differ(updates.shape, expected) or (not expected and updates.size == 1)
        expect(fits, "updates", f"shape {expected}", f"shape {updates.shape}")


def _scattered_nd(x: Any, indices: Any, updates: Any, reduction: str) -> Any:
    *leading, depth = indices.shape or (1,)
    sizes, rest = x.shape[:depth], x.shape[depth:]
    indices = in_range(indices if indices.ndim else indices[None], sizes)
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(depth)] or 0
    ids = ops.reduce_sum(indices * strides, axes=-1)
    rows = ops.reshape(x, (math.prod(sizes), *rest))
    updates = ops.reshape(as_dtype_of(updates, x.dtype), (*leading, *rest))
    return ops.reshape(ops.scatter_rows(rows, ids, updates, reduction=reduction), x.shape)


_TUPLES = np.array([[0, 1], [2, 0], [0, 1]])


def _declare_scatter_nd(name: str, reduction: str) -> None:
    doc = f"`scatter_rows` with reduction {reduction}, for tuples that address x's leading axes."

    @form(
        Sample((3, 2, 2), _TUPLES, (3, 2)),
        name=f"scatter_nd_{name}",
        doc=doc,
        constraints=[an_update_for_each_tuple],
        shapes=ALIKE,
        **_FLAGS,
    )
    def scatter(x: Real, indices: Index, updates: Real, **flags: bool) -> Any:
        return _scattered_nd(x, indices, updates, reduction)


for _name, _reduction in {"add": "add", "sub": "sub", "update": "none"}.items():
    _declare_scatter_nd(_name, _reduction)


@form(
    Sample(_TUPLES, (3,), np.array([3, 2])),
    gives="updates",
    constraints=[an_update_for_each_tuple],
    **_FLAGS,
)
def scatter_nd(indices: Index, updates: Real, shape: Sizes, **flags: bool) -> Any:
    """`scatter_nd_add` into zeros."""
    return _scattered_nd(filled(updates, ints(shape), 0), indices, updates, "add")


_UPDATES: list[Any] = [
    *(ops.add, ops.subtract, ops.multiply, ops.divide),
    *(lambda x, u: u - x, lambda x, u: ops.divide(u, x), lambda x, u: u),
]


def _axes_and_slices(rank: int, lists: Ints) -> tuple[list[int], Ints]:
    spans = lists[0] if lists else -1
    is_whole = 0 <= spans < len(lists) - 1 and 0 <= lists[spans + 1] <= len(lists) - spans - 2
    expected = "a count and that many axes, then a count and that many slices"
    expect(is_whole, "lists", expected, lists)
    slices = lists[spans + 2 :][: lists[spans + 1]]
    return sorted(normal_axes(lists[1 : spans + 1], rank, "lists")), slices


def an_update_for_each_slice(x: TensorSpec, updates: TensorSpec, lists: Ints) -> None:
    """lists names axes and slices of x, and updates has as many slices or more."""
    axes, slices = _axes_and_slices(x.rank, lists)
    spanned = tuple(x.shape[axis] for axis in axes)
    own = axes if updates.rank == x.rank else range(updates.rank)[updates.rank - len(axes) :]
    count, given = (
        element_count(n for axis, n in enumerate(spec.shape) if axis not in some)
        for spec, some in ((x, axes), (updates, own))
    )
    is_inside = count is None or all(0 <= each < count for each in slices)
    expect(is_inside, "lists", f"slices within {count}", slices)
    fits = not shapes_differ(tuple(updates.shape[axis] for axis in own), spanned)
    fits = fits and (given is None or given >= len(slices))
    expect(fits, "updates", f"{len(slices)} slices of {spanned}", f"shape {updates.shape}")


@form(
    Sample((3, 2), (2, 2), operation=4, lists=(1, 1, 2, 2, 0)),
    synonyms="scatterupdate",
    choices={"operation": range(len(_UPDATES))},
    constraints=[an_update_for_each_slice],
    shapes=ALIKE,
)
def scatter_update(x: Real, updates: Real, *, operation: int, lists: Ints) -> Any:
    """x with some slices updated: 0 +, 1 -, 2 *, 3 /, 4 update - x, 5 update / x, 6 a copy.

    `lists` is a count and the axes that a slice spans, then a count and the slices' numbers.
    """
    axes, ids = _axes_and_slices(x.ndim, lists)
    lines = merged_last(x, axes)
    rows = ops.reshape(lines, (math.prod(lines.shape[:-1]), lines.shape[-1]))
    updates = merged_last(updates, axes) if updates.ndim == x.ndim else updates
    updates = ops.reshape(as_dtype_of(updates, x.dtype), (-1, lines.shape[-1]))
    waiting = list(enumerate(ids))
    while waiting:  # a slice that is named again is updated in a later round
        firsts = {row: turn for turn, row in reversed(waiting)}
        targets = np.array(list(firsts))
        new = _UPDATES[operation](rows[targets], updates[np.array(list(firsts.values()))])
        rows = ops.scatter_nd_update(rows, targets[:, None], new)
        waiting = [(turn, row) for turn, row in waiting if firsts[row] != turn]
    return unmerged(rows, x, axes)


_PARTITIONED = lookup(BUILTINS, "partition").shapes


@form(Sample((4, 2), _IDS, parts=4), outputs="*ys", own_bp=True, shapes=_PARTITIONED)
def dynamic_partition(x: Data, ids: Index, *, parts: Positive) -> Any:
    """For each k below `parts`, the slices of x whose id is k."""
    return ops.partition(x, ids, parts=parts)


@form(Sample((4,), _IDS // 2, (2,), (2,), parts=2), shapes=dynamic_partition, **_BACK)
@own_refusals(g="gs")
def dynamic_partition_bp(x: Float, ids: Index, *gs: Float, parts: Positive) -> Any:
    """The gradient of `dynamic_partition`, and the ids again."""
    checked = in_range(ids, parts, "ids")
    for part, g in enumerate(gs):
        fits = ops.reduce_sum((checked == part).astype(INT64)) == g.shape[0]
        checked = ops.ensure(checked, fits, argument="gs", expected="a row for each id of a part")
    return vjp(dynamic_partition)(x, checked, *gs, parts=parts), ids


def data_for_each_id(ids_and_data: tuple[TensorSpec, ...]) -> None:
    """Each array of data has the shape of its ids, and then the same further axes."""
    count, odd = divmod(len(ids_and_data), 2)
    expect(not odd, "ids_and_data", "as many arrays of ids as of data", len(ids_and_data))
    pairs = [(ids_and_data[at], ids_and_data[count + at], count + at) for at in range(count)]
    rest = next((x.shape[ids.rank :] for ids, x, _ in pairs if ids.size != 0), ())
    for ids, x, at in pairs:
        expected = (*ids.shape, *rest)
        fits = ids.size == x.size == 0 or not shapes_differ(x.shape, expected)
        expect(fits, f"ids_and_data[{at}]", f"shape {expected}", f"shape {x.shape}")


@form(
    Sample(np.array([2, 0]), np.array([[1]]), (2, 3), (1, 1, 3)),
    gives=REALS,
    constraints=[data_for_each_id],
)
def dynamic_stitch(*ids_and_data: Real) -> Any:
    """From n arrays of ids and then n of data: row k is the last slice whose id is k."""
    count = len(ids_and_data) // 2
    ids, data = ids_and_data[:count], ids_and_data[count:]
    pairs = zip(ids, data, strict=True)
    rows = [ops.reshape(x, flat(own).shape + x.shape[own.ndim :]) for own, x in pairs]
    rows = in_one_dtype([x for x in rows if x.shape[0]] or rows[:1])
    ids = tuple(ops.rint(own) if own.dtype in FLOATS else own for own in ids)
    places = ops.concat(*(flat(own).astype(INT64) for own in ids))
    return ops.stitch(ops.concat(*rows), not_negative(places, "ids_and_data"))
