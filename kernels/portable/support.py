"""How a portable kernel is registered, and the helpers that several families need."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT64, FLOATS, Array, DType, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.function_kernel import fill, function_kernel
from opsreg.core.kernel import PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import Rule
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import Shape, TensorSpec

F = TypeVar("F", bound=Callable[..., Any])
Sizes = tuple[int, ...]


def registering(ops: Sequence[str], kernel_of: Callable[[Any], Kernel]) -> Callable[[F], F]:
    """A decorator that registers a function's kernel for the named ops, or for its own name."""

    def register(function: F) -> F:
        for op in ops or [function.__name__]:
            builtin_kernel(op, kernel_of(function))
        return function

    return register


def portable(*ops: str) -> Callable[[F], F]:
    """Register `function(xp, *inputs, **attributes)`.

    Its results are rounded to the declared dtypes, and may be views of the inputs.
    """
    return registering(ops, lambda function: function_kernel(PORTABLE, function, rounds=True))


def planned(*ops: str, **derived: Callable[..., Any]) -> Callable[[F], F]:
    """Like `portable`, with keyword arguments that are worked out once for each signature.

    Each of `derived` asks for its parameters as a shape rule does, and may ask for `outputs`.
    The function gets only the keywords that it names.
    """
    rules = {name: Rule(function) for name, function in derived.items()}

    def kernel_of(function: Callable[..., Any]) -> Kernel:
        kernel = function_kernel(PORTABLE, function, rounds=True)
        keywords = inspect.getfullargspec(function).kwonlyargs

        def bind(call: Call, device: Device) -> Runner | None:
            known = {**call.arguments, "outputs": call.outputs}
            values = {key: rules[key](known) if key in rules else known[key] for key in keywords}
            return kernel.bind(Call(call.op, call.inputs, values, call.outputs), device)

        return attrs.evolve(kernel, bind=bind)

    return registering(ops, kernel_of)


def viewing(*ops: str, by: Callable[..., Any]) -> Callable[[F], F]:
    """Register `function(xp, x, parameter)`, which rearranges its first input and cannot fail.

    `by` works the parameter out, as for `planned`. Graphs have many such nodes, so a call is lean.
    """
    rule = Rule(by)

    def kernel_of(function: Callable[..., Any]) -> Kernel:
        def bind(call: Call, device: Device) -> Runner:
            xp, parameter = device.xp, rule({**call.arguments, "outputs": call.outputs})

            def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
                y = function(xp, inputs[0], parameter)
                return (y,) if outs is None else fill(xp, outs, (y,))

            return run

        return Kernel(PORTABLE, ("cpu", "cuda"), bind, returns_views=True, takes_symbols=True)

    return registering(ops, kernel_of)


def output_shape(outputs: Sequence[TensorSpec]) -> Shape:
    return outputs[0].shape


def zeros(xp: Any, shape: Sizes, dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return xp.full(shape, "", dtype) if dtype.hasobject else xp.zeros(shape, dtype)


def strings_in(x: Array, name: str) -> list[str]:
    """The elements of an array of objects, which its dtype does not promise to be strings."""
    elements: list[str] = x.reshape(-1).tolist()
    for kind in set(map(type, elements)):
        if not issubclass(kind, str):
            raise Mismatch(name, "strings", f"an element of type {kind.__name__}")
    return elements


def allocator(xp: Any) -> Callable[[Sequence[int], DType], Array]:
    """`xp.empty`, which on the host takes a running Session's buffers."""
    return buffers.empty if xp is np else xp.empty


def widened(x: Array) -> Array:
    """A 16-bit float array in float32. Any other as it is."""
    return x.astype(compute_dtype(x.dtype), copy=False)


def in_float64(x: Array) -> Array:
    return x.astype(FLOAT64, copy=False)


def sum_to_shape(x: Array, shape: Sequence[int]) -> Array:
    """Undo a broadcast from `shape` by summing. Floats are summed in float64."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    if axes:
        x = (in_float64(x) if x.dtype in FLOATS else x).sum(axis=axes, keepdims=True)
    return x.reshape(shape)


def on_host(xp: Any, x: Array) -> Array:
    return x if xp is np else xp.asnumpy(x)


def checked_on_host(xp: Any, name: str, integers: Array, highest: int) -> Array:
    """Indices or lengths as a NumPy array of int64, once they are known to be in range."""
    values = on_host(xp, integers)
    wrong = values[(values < 0) | (values > highest)]
    if wrong.size:
        raise Mismatch(name, f"values from 0 to {highest}", wrong[0])
    return values.astype(np.int64)
