"""References for reductions, scans and sorting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.conformance.references.table import reference
from opsreg.core.dtypes import Array
from opsreg.core.spec import TensorSpec, sizes_of

Axes = tuple[int, ...]


def lowest(x: Array) -> Any:
    return -np.inf if x.dtype.kind == "f" else x.dtype.kind != "b" and np.iinfo(x.dtype).min


def _highest(x: Array) -> Any:
    return np.inf if x.dtype.kind == "f" else x.dtype.kind == "b" or np.iinfo(x.dtype).max


def _rows(x: Array, axes: Axes) -> Array:
    """A dense matrix with a row for each result, since NumPy adds a row's elements in pairs."""
    count = math.prod(x.shape[axis] for axis in axes)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return np.array(moved, order="C").reshape(math.prod(moved.shape[: x.ndim - len(axes)]), count)


def _reduction(name: str, of_rows: Callable[[Array], Array], *, whole: bool = True) -> None:
    """Without `whole`, the result for integers is a rounded float, which this leaves out."""

    @reference(f"reduce_{name}", exact=name in ("max", "min"))
    def reduce(x: Array, axes_input: Array, *, axes: Axes | None, like: TensorSpec) -> Array:
        if not whole and x.dtype.kind != "f":
            raise NotImplementedError
        if axes_input is not None and axes_input.size:
            axes = tuple(axes_input.ravel().tolist())
        rows = _rows(x, tuple(range(x.ndim)) if axes is None else axes)
        return of_rows(rows).reshape(sizes_of(like))


def _mean(rows: Array) -> Array:
    if rows.dtype.kind == "f":
        return rows.sum(axis=1) / rows.shape[1]
    totals, count = rows.astype(object).sum(axis=1), max(rows.shape[1], 1)
    return np.where(totals < 0, -(-totals // count), totals // count).astype(rows.dtype)


def _logsumexp(rows: Array) -> Array:
    top = np.nan_to_num(rows.max(axis=1, initial=-np.inf), nan=0, posinf=0, neginf=0)
    return top + np.log(np.exp(rows - top[:, None]).sum(axis=1))


_reduction("sum", lambda rows: rows.sum(axis=1))
_reduction("mean", _mean)
_reduction("prod", lambda rows: rows.prod(axis=1))
_reduction("max", lambda rows: rows.max(axis=1, initial=lowest(rows)))
_reduction("min", lambda rows: rows.min(axis=1, initial=_highest(rows)))
_reduction("norm1", lambda rows: abs(rows).sum(axis=1))
_reduction("sqnorm", lambda rows: (rows * rows).sum(axis=1))
_reduction("norm2", lambda rows: np.sqrt((rows * rows).sum(axis=1)), whole=False)
_reduction("logsum", lambda rows: np.log(rows.sum(axis=1)), whole=False)
_reduction("logsumexp", _logsumexp, whole=False)


def _search(name: str, extreme: Callable[..., Array]) -> None:
    @reference(name, exact=True)
    def search(x: Array, *, axis: int | None, last: bool, like: TensorSpec) -> Array:
        rows = _rows(x, tuple(range(x.ndim)) if axis is None else (axis,))
        wins = (rows == extreme(rows, axis=1, keepdims=True)) | (rows != rows)
        places = np.arange(rows.shape[1])
        found = (places * wins).max(axis=1) if last else np.where(wins, places, x.size).min(axis=1)
        return found.reshape(sizes_of(like))


_search("argmax", np.max)
_search("argmin", np.min)


def _scan(name: str, combine: np.ufunc) -> None:
    @reference(name)
    def scan(x: Array, axis_input: Array, *, exclusive: bool, reverse: bool, axis: int) -> Array:
        axis = axis if axis_input is None else axis_input.item()
        steps = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            steps = np.concatenate([np.full_like(steps[:1], combine.identity), steps[:-1]])
        return np.moveaxis(combine.accumulate(steps)[:: -1 if reverse else 1], 0, axis)


_scan("cumsum", np.add)
_scan("cumprod", np.multiply)


@reference()
def logcumsumexp(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x, axis)


@reference(exact=True)
def top_k(x: Array, k: Array, *, axis: int, largest: bool) -> tuple[Array, Array]:
    if largest:  # a stable sort of the reversed axis, read backwards, has the first of equals first
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    indices = order.take(np.arange(k.item()), axis)
    return np.take_along_axis(x, indices, axis), indices


@reference(exact=True)
def unique_all(x: Array, *, axis: int | None, sorted: bool) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    keys = [
        tuple((True, 0) if each != each else (False, each) for each in part.ravel().tolist())
        for part in np.moveaxis(x, axis, 0)[:, None]
    ]
    first: dict[Any, int] = {}
    for position, key in enumerate(keys):
        first.setdefault(key, position)
    distinct = list(first)
    if sorted:
        distinct.sort()
    places = {key: place for place, key in enumerate(distinct)}
    indices = np.array([first[key] for key in distinct], int)
    inverse = np.array([places[key] for key in keys], int)
    return x.take(indices, axis), indices, inverse, np.bincount(inverse, minlength=len(distinct))
