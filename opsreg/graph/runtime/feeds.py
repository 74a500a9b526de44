"""The edge of a Session: what callers may feed, and what they get back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from opsreg.core import streams
from opsreg.core.dtypes import Array, DType
from opsreg.core.errors import Mismatch
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import in_native_order, is_cupy, view_of
from opsreg.graph.ir import Map, MapSpec, OptionalSpec, SequenceSpec, Spec, describe, is_maps
from opsreg.graph.labels import Label

PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLefd"))


def checked_feeds(feeds: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Each feed as an array, a list of arrays or None, once it is seen to fit its spec."""
    sizes: dict[str, tuple[int, str]] = {}
    return {name: _checked(name, feed, specs[name], sizes) for name, feed in feeds.items()}


def _checked(name: str, feed: Any, spec: Spec, sizes: dict[str, tuple[int, str]]) -> Any:
    if isinstance(spec, OptionalSpec):
        return None if feed is None else _checked(name, feed, spec.element, sizes)
    if isinstance(spec, SequenceSpec):
        if not isinstance(feed, list | tuple):
            raise Mismatch(f"feed {name!r}", "a list of arrays", type(feed).__name__)
        return [_checked(name, element, spec.element, {}) for element in feed]
    if isinstance(spec, MapSpec):
        return _as_map(name, feed, spec)
    array = _as_array(f"feed {name!r}", feed, spec.dtype if spec else None)
    misshapen = isinstance(spec, TensorSpec) and shapes_differ(spec.shape, array.shape)
    if misshapen or (spec and spec.dtype != array.dtype):
        actual = describe(TensorSpec(array.shape, array.dtype))
        raise Mismatch(f"feed {name!r}", describe(spec), actual)
    dims: Any = spec.shape if isinstance(spec, TensorSpec) else ()
    for dim, size in zip(dims, array.shape, strict=False):
        is_shared = isinstance(dim, str) and not isinstance(dim, Label)
        if is_shared and sizes.setdefault(dim, (size, name))[0] != size:
            expected = f"{dim} = {sizes[dim][0]}, as in {sizes[dim][1]!r}"
            raise Mismatch(f"feed {name!r}", expected, f"{size} in shape {array.shape}")
    return array


def _as_map(name: str, feed: Any, spec: MapSpec) -> Map:
    if isinstance(feed, list | tuple | np.ndarray) and np.shape(feed) == (1,):
        feed = feed[0]  # ONNX Runtime takes a batch of one too
    if not isinstance(feed, Mapping):
        raise Mismatch(f"feed {name!r}", "a dict", type(feed).__name__)
    parts = (list(feed), spec.key), (list(feed.values()), spec.value)
    keys, values = (_checked(name, x, TensorSpec((len(x),), dtype), {}) for x, dtype in parts)
    checked = Map(zip(keys.tolist(), values.tolist(), strict=True))
    checked.spec = spec
    return checked


def _as_array(argument: str, feed: Any, dtype: DType | None) -> Array:
    if (type(feed) is np.ndarray or is_cupy(feed)) and feed.dtype in PLAIN_DTYPES:
        return feed
    array: Array = view_of(argument, feed)
    if array is None:
        try:
            array = np.asarray(feed)
            if dtype is not None and not hasattr(feed, "dtype") and _can_hold(dtype, array):
                array = np.asarray(feed, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise Mismatch(argument, "an array", f"{type(feed).__name__}: {error}") from None
    if array.dtype.kind in "UST":
        return array.astype(str).astype(object) if array.dtype.kind == "S" else array.astype(object)
    if array.dtype.hasobject and not all(isinstance(item, str | bytes) for item in array.flat):
        raise Mismatch(argument, "an array of numbers or strings", type(feed).__name__)
    return in_native_order(array)


def _can_hold(dtype: DType, array: Array) -> bool:
    """Python's numbers have no dtype of their own, but 0.5 is still no integer."""
    return array.size == 0 or dtype.kind in {"i": "iufV", "f": "fV"}.get(array.dtype.kind, "")


def arrays_in(values: Iterable[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list):
            yield from arrays_in(value)
        elif value is not None and not isinstance(value, dict):
            yield value


MOST_SLACK = 1.25
"""A result that would keep more memory alive than this many times its own is copied."""
GPU_BLOCK_BYTES = 512
"""CuPy's pool rounds each size up to a multiple of this."""


def unshared(results: Iterable[Any], feeds: Iterable[Any]) -> list[Any]:
    """The results, each copied unless it is the only user of memory that this run allocated."""
    taken = set(map(id, map(_owner, arrays_in(feeds))))
    return [_detached(result, taken) for result in results]


def _detached(value: Any, taken: set[int]) -> Any:
    if type(value) is not np.ndarray:
        if value is None or is_maps(value):  # a fed map is a copy already
            return value
        if isinstance(value, list):
            return [_detached(element, taken) for element in value]
    owner = _owner(value)
    is_ours = id(owner) not in taken and _is_worth_keeping(owner, value)
    taken.add(id(owner))
    return value if is_ours else value.copy()


def _is_worth_keeping(owner: Any, view: Array) -> bool:
    """A weight is read-only on the host, and kept on a GPU."""
    most = view.nbytes * MOST_SLACK
    if isinstance(owner, np.ndarray):
        is_new = owner.flags.owndata and owner.flags.writeable
        return bool(is_new and view.flags.carray and owner.nbytes <= most)
    is_new = is_cupy(view) and not streams.is_kept(view)
    return bool(is_new and view.flags.c_contiguous and owner.size <= most + GPU_BLOCK_BYTES)


def _owner(array: Array) -> Any:
    if type(array) is not np.ndarray and is_cupy(array):
        return array.data.mem
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
