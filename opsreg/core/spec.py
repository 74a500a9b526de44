"""What is known about an array without its data."""

import math
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.any_size import BUILDERS, Recorded
from opsreg.core.dtypes import Array, DType, as_dtype
from opsreg.core.errors import OpError, Undecided

Dim: TypeAlias = int | str | None
"""A size, the name of a size, or an unknown size."""
Shape: TypeAlias = tuple[Dim, ...]
_SIZES = (int, Recorded)
is_size = int.__instancecheck__
"""Whether a dimension is known."""


def _as_dim(dim: Any) -> Dim:
    if type(dim) in _SIZES and isinstance(dim, int) and dim >= 0:
        return dim
    if dim is None or isinstance(dim, str):
        return dim
    if isinstance(dim, bool) or operator.index(dim) < 0:
        raise TypeError
    return operator.index(dim)


def _as_shape(shape: Iterable[Any]) -> Shape:
    try:
        if isinstance(shape, str):
            raise TypeError
        return tuple(map(_as_dim, shape))
    except TypeError:
        message = f"expected a shape of sizes (0 or more), names or None, got {shape!r}"
        raise OpError(message) from None


def _as_contents(value: Any) -> Array | None:
    return value if value is None or hasattr(value, "dtype") else np.asarray(value)


def _contents_key(value: Array | None) -> tuple[Any, ...] | bytes | None:
    if value is None:
        return None
    return tuple(value.flat) if value.dtype.hasobject else bytes(value.tobytes())


@attrs.frozen(repr=False)
class TensorSpec:
    """A shape and a dtype. A dimension is a size, a name such as "N", or None for unknown.

    `value` holds the contents of a host input (a target shape, say), where they are known.
    """

    shape: Shape = attrs.field(converter=_as_shape)
    dtype: DType = attrs.field(converter=as_dtype)
    value: Array | None = attrs.field(
        default=None, kw_only=True, converter=_as_contents, eq=_contents_key
    )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, or None while that is not known."""
        return element_count(self.shape)

    @property
    def contents(self) -> Array:
        """`value`, for a rule that cannot do without it. The rule runs again once it is known."""
        if self.value is None:
            raise Undecided("the result depends on the contents of a host input")
        return self.value

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype.name!r})"


shared_spec = lru_cache(maxsize=1024)(TensorSpec)
"""For the shape and dtype of an actual array. The calls of a graph meet the same few."""
BUILDERS[TensorSpec] = shared_spec


def element_count(shape: Iterable[Dim]) -> int | None:
    dims: Any = tuple(shape)
    if all(map(is_size, dims)):
        return math.prod(dims)
    return 0 if 0 in filter(is_size, dims) else None


def sizes_of(spec: TensorSpec) -> tuple[int, ...]:
    """The shape of a spec that describes an actual array."""
    if not all(map(is_size, spec.shape)):
        raise Undecided(f"the shape {spec.shape} is not known yet")
    return spec.shape  # type: ignore[return-value]
