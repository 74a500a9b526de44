"""What the kernels of shape, index and reduction ops share."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, UNSIGNED, Array, DType, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import fill, function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import Rule
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import Shape, TensorSpec

F = TypeVar("F", bound=Callable[..., Any])
Sizes = tuple[int, ...]
Box = tuple[slice, ...]
"""A start and a stop along each axis."""

SCRATCH_BYTES = 2**25
"""What a kernel that works a box at a time may use for its temporaries."""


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
            return kernel.bind(Call(call.op, call.inputs, values, call.outputs), device)

        for op in ops or [function.__name__]:
            builtin_kernel(op, attrs.evolve(kernel, bind=bind))
        return function

    return register


def viewing(*ops: str, by: Callable[..., Any]) -> Callable[[F], F]:
    """Register `function(xp, x, parameter)`, which rearranges its first input and cannot fail.

    `by` works the parameter out, as for `planned`. Graphs have many such nodes, so a call is lean.
    """
    rule = Rule(by)

    def register(function: F) -> F:
        def bind(call: Call, device: Device) -> Runner:
            xp, parameter = device.xp, rule({**call.arguments, "outputs": call.outputs})

            def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
                y = function(xp, inputs[0], parameter)
                return (y,) if outs is None else fill(xp, outs, (y,))

            return run

        for op in ops or [function.__name__]:
            builtin_kernel(op, Kernel(PORTABLE, ("cpu", "cuda"), bind, returns_views=True))
        return function

    return register


def output_shape(outputs: Sequence[TensorSpec]) -> Shape:
    return outputs[0].shape


def zeros(xp: Any, shape: Sizes, dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return xp.full(shape, "", dtype) if dtype.hasobject else xp.zeros(shape, dtype)


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The number of elements before an axis, along it, and after it."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis, counted from 0."""
    return (*[slice(None)] * axis, index)


def taken(x: Array, index: Array, axis: int) -> Array:
    # `take` is the quicker, but it first copies the whole of an array that is not contiguous.
    return x.take(index, axis=axis) if x.flags.c_contiguous else x[along(axis % x.ndim, index)]


def indices_along(xp: Any, size: int, axis: int, rank: int) -> Array:
    """0, 1, 2 ... along one axis, in a shape that broadcasts along the others."""
    return xp.arange(size).reshape(size, *[1] * (rank - 1 - axis % rank))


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


def boxes(shape: Sequence[int], scratch: int, room: int | None = None) -> Iterator[Box]:
    """Cover a shape, in C order, for work that takes `scratch` temporary bytes for each element."""
    most = max((room or SCRATCH_BYTES) // max(scratch, 1), 1)
    whole = tuple(slice(0, size) for size in shape)
    if math.prod(shape) <= most:
        yield whole
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            cut = slice(start, min(start + step, shape[axis]))
            yield (*(slice(i, i + 1) for i in outer), cut, *whole[axis + 1 :])


def part_in(x: Array, box: Box) -> Array:
    """A view of the part of x that broadcasts to a box."""
    spans = zip(x.shape, box[len(box) - x.ndim :], strict=True)
    return x[*(slice(None) if n == 1 else span for n, span in spans), ...]


def assembled(
    xp: Any, shape: Sizes, dtype: DType, scratch: int, part: Callable[[Box], Array]
) -> Array:
    """The array that holds `part(box)` in each of its boxes."""
    if math.prod(shape) * scratch <= SCRATCH_BYTES:
        return xp.asarray(part(tuple(slice(0, size) for size in shape)), dtype, order="C")
    y = xp.empty(shape, dtype)
    for box in boxes(shape, scratch):
        y[box] = part(box)
    return y
