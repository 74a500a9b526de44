"""Patterns, constraints and checks of data that several areas of forms share."""

from collections.abc import Sequence
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, count_along, scan
from opsreg.core.dtypes import FLOAT32, FLOATS, INT64
from opsreg.core.opdef import Constraint, as_tuple
from opsreg.core.rules import constraint, differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import expect, ints

Spec = TensorSpec | None
"""What a constraint gets for an optional input."""

ALIKE = {"x y": "*shape"}
"""The patterns of a form whose y has the shape of x."""
BROADCAST = {"x y": "*#shape", "z": "*shape"}


def listed(name: str, spec: Spec, otherwise: Sequence[int] = ()) -> tuple[int, ...]:
    """`ints`, for a constraint."""
    return ints(spec and spec.contents, otherwise, name)


def no_negative_size(shape: Spec) -> None:
    """The sizes in shape are 0 or more."""
    sizes = listed("shape", shape)
    expect(min(sizes, default=0) >= 0, "shape", "sizes of 0 or more", sizes)


def one_size(x: TensorSpec, y: TensorSpec) -> None:
    """x and y have as many elements."""
    expect(not differ(x.size, y.size), "y", f"{x.size} elements, as in x", f"shape {y.shape}")


def both_or_neither(first: str, second: str) -> Constraint:
    def check(a: Spec, b: Spec) -> None:
        missing, given = (first, second) if a is None else (second, first)
        expect((a is None) == (b is None), missing, f"an input, to go with {given}", "none")

    doc = f"{first} and {second} are given together."
    return constraint("both_or_neither", doc, [first, second], check)


def over_time(step: Any, state: Any, xs: Any, axis: int = 0, reverse: bool = False) -> Any:
    expect(as_tuple(xs)[0].shape[axis] > 0, "x", "1 time step or more", "none")
    return scan(step, state, xs, axis, reverse)


def in_range(indices: Any, sizes: Any, argument: str = "indices") -> Any:
    """The indices in int64, checked when they are computed. libnd4j counts none from the end."""
    indices = as_dtype_of(indices, INT64)
    valid = (indices >= 0) & (indices < sizes)
    return ops.ensure(indices, valid, argument=argument, expected=f"indices within {sizes}")


def not_negative(x: Any, argument: str) -> Any:
    return ops.ensure(x, x >= 0, argument=argument, expected="numbers of 0 or more")


def largest_magnitude(x: Any, axes: Sequence[int], keepdims: bool = False) -> Any:
    return ops.maximum(ops.reduce_max(abs(x), axes=axes, keepdims=keepdims), 0)


def spread(reduce: Any, x: Any, axes: Sequence[int], unbiased: bool, keepdims: bool = False) -> Any:
    """A variance or a deviation. That of one element is 0, even if it is unbiased."""
    correction = int(unbiased and count_along(x, axes) > 1)
    return reduce(x, axes=axes, keepdims=keepdims, correction=correction)


def as_floats(x: Any) -> Any:
    return x if x.dtype in FLOATS else x.astype(FLOAT32)
