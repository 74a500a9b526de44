"""Arrays without contents, on which a kernel's runner shows what jobs it would launch.

A placeholder can be viewed, copied and given to a job. Whatever would read its elements raises.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter, methodcaller
from types import EllipsisType, NoneType
from typing import Any, NoReturn, cast

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array, DType

from ..arrays.strided_copy import copied, copy_job

View = Callable[[Array], Array]
_BASIC_INDICES = (int, slice, EllipsisType, NoneType)


class NotRecordable(Exception):
    """The work is more than a list of jobs can say."""


class Buffer:
    """The memory of one array: an input, or something that a runner has allocated."""

    def __init__(self, like: Array) -> None:
        self.shape, self.dtype, self.nbytes = like.shape, like.dtype, like.nbytes
        self.address = like.ctypes.data


class Placeholder(np.lib.mixins.NDArrayOperatorsMixin):
    """NumPy itself works out each view, on an array `like` it whose elements mean nothing.

    So a placeholder has just the strides that the real array will have, and lies within its buffer.
    """

    def __init__(self, buffer: Buffer, like: Array, views: tuple[View, ...] = ()) -> None:
        self.buffer, self.like = buffer, like
        self.views = views
        """Applied in turn, they make it from the buffer's own array."""
        self.shape, self.strides, self.dtype = like.shape, like.strides, like.dtype
        self.ndim, self.size, self.itemsize = like.ndim, like.size, like.itemsize
        self.flags = like.flags

    @property
    def offset(self) -> int:
        return int(self.like.ctypes.data - self.buffer.address)

    def viewed(self, view: View) -> "Placeholder":
        return Placeholder(self.buffer, view(self.like), (*self.views, view))

    def __len__(self) -> int:
        return len(self.like)

    def __getitem__(self, index: Any) -> "Placeholder":
        parts = index if type(index) is tuple else (index,)
        if not all(type(part) in _BASIC_INDICES for part in parts):
            raise NotRecordable("an index that copies")
        # Without an ellipsis, NumPy would give a single element by value.
        return self.viewed(itemgetter(parts if ... in parts else (*parts, ...)))

    def __setitem__(self, index: Any, source: Any) -> None:
        target = self[index]
        if type(source) in (bool, int, float):
            source = np.array(source, self.dtype)
            source.flags.writeable = False
        if source.dtype != self.dtype:
            raise NotRecordable("a conversion")
        if target.size:
            source = np.broadcast_to(source, target.shape)
            copy_job(target, source).run((target, source))

    def transpose(self, *axes: Any) -> "Placeholder":
        return self.viewed(methodcaller("transpose", *axes))

    T = property(transpose)

    def swapaxes(self, first: int, second: int) -> "Placeholder":
        return self.viewed(methodcaller("swapaxes", first, second))

    def reshape(self, *shape: Any, copy: bool | None = None) -> "Placeholder":
        view = methodcaller("reshape", *shape, copy=False)
        try:
            return (self.copy() if copy else self).viewed(view)
        except ValueError:
            if copy is False:
                raise
        return self.copy().viewed(view)

    def copy(self) -> "Placeholder":
        return cast(Placeholder, copied(self))

    def astype(self, dtype: DType, *, copy: bool = True) -> "Placeholder":
        if copy or dtype != self.dtype:
            raise NotRecordable("a conversion")
        return self

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function not in _FUNCTIONS:
            raise NotRecordable(function.__name__)
        return _FUNCTIONS[function](*arguments, **keywords)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotRecordable("a look at the elements")

    __array__ = __array_ufunc__ = __bool__ = _refuse


def _laid_out_as(model: Array) -> Placeholder:
    """A new array with the very strides of one that NumPy has just allocated."""
    new: Placeholder = buffers.empty(model.shape, model.dtype)
    if new.strides == (strides := model.strides):
        return new
    return new.viewed(lambda x: np.ndarray(x.shape, x.dtype, x, 0, strides))


def _concatenate(parts: Sequence[Any], axis: int) -> Placeholder:
    likes = [part.like if type(part) is Placeholder else part for part in parts]
    whole, start = _laid_out_as(np.concatenate(likes, axis)), 0
    for part in parts:
        stop = start + part.shape[axis]
        whole[(slice(None),) * (axis % whole.ndim) + (slice(start, stop),)] = part
        start = stop
    return whole


def _empty_like(x: Placeholder, dtype: DType | None = None) -> Placeholder:
    return _laid_out_as(np.empty_like(x.like, dtype))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.broadcast_to: lambda x, shape: x.viewed(partial(np.broadcast_to, shape=shape)),
    np.concatenate: _concatenate,
    np.copyto: lambda target, source: target.__setitem__(..., source),
    np.empty_like: _empty_like,
    np.may_share_memory: lambda a, b: getattr(a, "buffer", a) is getattr(b, "buffer", b),
}
