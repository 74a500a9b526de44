"""Checks of what a shape pattern cannot say, and arithmetic on sizes that may be open."""

from collections.abc import Sequence
from typing import Any

from opsreg.core.dtypes import DType, DTypes, as_dtypes, promote
from opsreg.core.errors import Mismatch, Undecided
from opsreg.core.opdef import Constraint
from opsreg.core.rules import constraint, exceeds, normal_axis, shapes_differ, with_dim
from opsreg.core.spec import Dim, Shape, TensorSpec

INDEX_DTYPES = as_dtypes(["int32", "int64"])
"""The dtypes of an input that holds positions or lengths."""


def expect_shape(name: str, spec: TensorSpec | None, shape: Shape, meaning: str) -> None:
    """An input, if it is given, has `shape`. `meaning` spells the axes out for the error."""
    if spec is not None and shapes_differ(spec.shape, shape):
        raise Mismatch(name, f"shape ({meaning}) = {shape}", f"shape {spec.shape}")


def broadcastable(axes: Sequence[str]) -> list[str]:
    """The patterns of the shapes that broadcast to these axes from the right."""
    words = [axis if axis in ("1", "_") else f"#{axis}" for axis in axes]
    return [" ".join(words[start:]) for start in range(len(words) + 1)]


def expect_multiple(name: str, size: Dim, factor: Dim, what: str) -> None:
    if isinstance(size, int) and isinstance(factor, int) and (factor < 1 or size % factor):
        raise Mismatch(name, f"{what} to be a multiple of {factor}", size)


def quotient(size: Dim, divisor: Dim) -> Dim:
    return size // divisor if isinstance(size, int) and isinstance(divisor, int) else None


def common_dtype(*specs: TensorSpec | None) -> DType:
    """What the dtypes of the inputs that are given promote to."""
    return promote(*(spec.dtype for spec in specs if spec is not None))


def known_number(spec: TensorSpec) -> Any:
    """The number in a host input of one element, or None while it is not known."""
    return None if spec.value is None else spec.value.item()


def one_number(name: str, least: int | None = None) -> Constraint:
    """The constraint that a host input, if it is given, holds a single number."""
    expected = "one number" if least is None else f"one number, {least} or more"

    def check(spec: TensorSpec | None) -> None:
        if spec is None:
            return
        if spec.size not in (1, None):
            raise Mismatch(name, expected, f"shape {spec.shape}")
        if least is not None and not spec.contents.item() >= least:
            raise Mismatch(name, expected, spec.contents.item())

    return constraint(f"{name}_valid", f"{name} is {expected}.", [name], check)


def dtype_among(dtypes: DTypes, name: str = "dtype") -> Constraint:
    """The constraint on a dtype attribute, which may also be None."""

    def check(dtype: DType | None) -> None:
        if dtype is not None and dtype not in dtypes:
            raise Mismatch(name, f"one of {dtypes}", dtype)

    return constraint(f"{name}_allowed", f"{name} is one of {dtypes}.", [name], check)


def axis_or_none_in_range(x: TensorSpec, axis: int | None) -> None:
    """axis is an axis of x, or None."""
    if axis is not None:
        normal_axis(axis, x.rank)


def indices_fit_inside(x: TensorSpec, indices: TensorSpec, axis: int) -> None:
    """indices has the rank of x, and is no larger apart from axis."""
    if indices.rank != x.rank or any(map(exceeds, indices.shape, with_dim(x.shape, axis, None))):
        expected = f"a shape within {x.shape}, apart from axis {axis}"
        raise Mismatch("indices", expected, f"shape {indices.shape}")


def require_index_tuples(shape: Shape, indices: TensorSpec) -> None:
    if indices.rank == 0 or exceeds(indices.shape[-1], len(shape)):
        expected = f"a last axis of size {len(shape)} or less, to index axes of shape {shape}"
        raise Mismatch("indices", expected, f"shape {indices.shape}")


def indexed_slices(shape: Shape, indices: TensorSpec) -> Shape:
    """The shape of what the tuples along the last axis of `indices` pick from an array."""
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise Undecided("the result's rank depends on the size of the last axis of indices")
    return indices.shape[:-1] + shape[depth:]
