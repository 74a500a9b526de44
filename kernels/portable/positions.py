"""What the kernels of shape, index and reduction ops share."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, UNSIGNED, Array, DType, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Runner
from opsreg.core.opdef import Rule
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import Shape, TensorSpec

F = TypeVar("F", bound=Callable[..., Any])
Sizes = tuple[int, ...]


def planned(*ops: str, **derived: Callable[..., Any]) -> Callable[[F], F]:
    """Like `portable`, with keyword arguments that are worked out once for each signature.

    Each of `derived` asks for its parameters as a shape rule does, and may ask for `outputs`.
    The function gets only the keywords that it names.
    """
    rules = {name: Rule(function) for name, function in derived.items()}

    def register(function: F) -> F:
        kernel = function_kernel(PORTABLE, function, rounds=True)
        parameters = inspect.signature(function).parameters.values()
        keywords = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

        def bind(call: Call, device: Device) -> Runner | None:
            known = {**call.arguments, "outputs": call.outputs}
            values = {key: rules[key](known) if key in rules else known[key] for key in keywords}
            return kernel.bind(attrs.evolve(call, attributes=values), device)

        for op in ops or [function.__name__]:
            builtin_kernel(op, attrs.evolve(kernel, bind=bind))
        return function

    return register


def output_shape(outputs: Sequence[TensorSpec]) -> Shape:
    return outputs[0].shape


def zeros(xp: Any, shape: Sizes, dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return xp.full(shape, "", dtype) if dtype.hasobject else xp.zeros(shape, dtype)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis, counted from 0."""
    return (*[slice(None)] * axis, index)


def indices_along(xp: Any, size: int, axis: int, rank: int) -> Array:
    """0, 1, 2 ... along one axis, in a shape that broadcasts along the others."""
    return xp.arange(size).reshape(size, *[1] * (rank - 1 - axis % rank))


def diagonal_columns(xp: Any, shape: Sizes, k: int) -> Array:
    """The column in which each row of a matrix meets the diagonal [i, i + k]."""
    rows, columns = shape[-2:]
    return indices_along(xp, rows, 0, 2) + min(max(k, -rows), columns)


def strings_in(x: Array, name: str) -> list[str]:
    """The elements of an array of objects, which its dtype does not promise to be strings."""
    elements: list[str] = x.reshape(-1).tolist()
    for kind in set(map(type, elements)):
        if not issubclass(kind, str):
            raise Mismatch(name, "strings", f"an element of type {kind.__name__}")
    return elements


def wide(dtype: DType) -> DType:
    """The dtype that sums and products of this one are accumulated in."""
    if dtype in FLOATS:
        return FLOAT64
    if dtype in INTEGERS or dtype.kind == "b":
        return as_dtype("uint64") if dtype in UNSIGNED else INT64
    return as_dtype("complex128")


def within(values: Array, low: int, high: int, name: str) -> Array:
    """Integers as int64, once they are known to be from `low` to `high`. CuPy checks no index."""
    signed = values.astype(INT64, copy=False)
    if values.size == 1 and low <= values.item() <= high:  # as in shape arithmetic
        return signed
    # An unsigned value that turned negative was too large.
    outside = (signed < (max(low, 0) if values.dtype.kind == "u" else low)) | (signed > high)
    if outside.any():
        expected = f"values from {low} to {high}" if low <= high else "none, as the axis is empty"
        raise Mismatch(name, expected, int(values.reshape(-1)[int(outside.argmax())]))
    return signed


def positions(xp: Any, indices: Array, size: int) -> Array:
    """Checked indices into an axis, counted from 0."""
    indices = within(indices, -size, size - 1, "indices")
    return xp.where(indices < 0, indices + size, indices)


def element_positions(xp: Any, shape: Sizes, indices: Array, axis: int) -> Array:
    """The flat position in `shape` of each place in `indices`, moved along an axis to its index."""
    axis %= len(shape)
    flat = positions(xp, indices, shape[axis]) * math.prod(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size > 1:
            flat += indices_along(xp, size, other, len(shape)) * math.prod(shape[other + 1 :])
    return flat.reshape(-1)


def tuple_rows(xp: Any, shape: Sizes, indices: Array, batch_dims: int = 0) -> tuple[Sizes, Array]:
    """`shape` as a matrix with a row for each slice that a tuple can pick, and the rows picked."""
    depth, batches = indices.shape[-1], math.prod(shape[:batch_dims])
    tuples = indices.reshape(batches, math.prod(indices.shape[batch_dims:-1]), depth)
    rows = xp.broadcast_to(indices_along(xp, batches, 0, 2), tuples.shape[:2])
    for place, size in enumerate(shape[batch_dims : batch_dims + depth]):
        rows = rows * size + positions(xp, tuples[..., place], size)
    indexed = batch_dims + depth
    return (math.prod(shape[:indexed]), math.prod(shape[indexed:])), rows.reshape(-1)


def sum_into(xp: Any, size: int, index: Array, parts: Array, axis: int = 0) -> Array:
    """Undo a take: sum the slices of `parts` along an axis into the places that `index` gives."""
    rows = xp.moveaxis(parts, axis, 0)
    sums = xp.zeros((size, *rows.shape[1:]), FLOAT64)
    width = rows[:1].size
    xp.add.at(sums.reshape(-1), spread(xp, index, width), rows.astype(FLOAT64).reshape(-1))
    return xp.moveaxis(sums, 0, axis)


def spread(xp: Any, rows: Array, width: int) -> Array:
    """The flat position of each element in these rows. `ufunc.at` is only quick on vectors."""
    return (rows.reshape(-1, 1) * width + xp.arange(width)).reshape(-1)
