"""Kernels made of a function from arrays to arrays."""

import contextvars
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import Call, Device, Kernel, Runner, missing_library
from opsreg.core.opdef import Rule
from opsreg.core.rules import shapes_differ

# NumPy keeps its error state in a context variable. Running in a copy of this context silences
# floating-point warnings at a tenth of the cost of entering `np.errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


def function_kernel(
    name: str,
    function: Callable[..., Any],
    *,
    devices: tuple[str, ...] | None = None,
    usable: Callable[[Call], bool] | None = None,
    rounds: bool = False,
) -> Kernel:
    """The kernel for `function(*inputs, **attributes)`.

    A function whose first parameter is `xp` gets NumPy or CuPy there, and serves both devices.
    With `rounds`, its results are converted to the declared dtypes; otherwise they must have them.
    """
    try:
        takes_xp = [*(Rule(function).needs or inspect.signature(function).parameters)][:1] == ["xp"]
    except ValueError:  # a function written in C
        takes_xp = False

    def bind(call: Call, device: Device) -> Runner | None:
        if usable is not None and not usable(call):
            return None
        bound = partial(function, *[device.xp] * takes_xp, **call.attributes)
        return runner_of(name, bound, call, device.xp, rounds)

    return Kernel(name, devices or (("cpu", "cuda") if takes_xp else ("cpu",)), bind, True)


def runner_of(name: str, function: Callable[..., Any], call: Call, xp: Any, rounds: bool) -> Runner:
    """For `function(*inputs)`."""
    declared = [(spec.shape, spec.dtype) for spec in call.outputs]

    def compute(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        previous = {"previous": _previous(call, outs)} if call.op.reads_out else {}
        returned = function(*inputs, **previous)
        if type(returned) is xp.ndarray and [(returned.shape, returned.dtype)] == declared:
            return (returned,)
        return _as_declared(name, returned, call, xp, rounds)

    # A user's function may need the caller's context variables, which QUIET does not have.
    quietly = compute if rounds else np.errstate(all="ignore")(compute)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
            results = QUIET.copy().run(compute, inputs, outs) if rounds else quietly(inputs, outs)
        except OpError as error:
            is_size = error.constraint == "max_tensor_bytes"
            raise error.within(call.op.name, "max_tensor_bytes" if is_size else "data") from None
        except Exception as error:
            if xp is not np and (missing := missing_library(error)):
                raise missing.within(call.op.name, "library") from error
            error.add_note(f"in kernel {name!r} of op {call.op.name!r}")
            raise
        if outs is None:
            return results
        for out, result in zip(outs, results, strict=True):
            if out.shape != result.shape:  # only a shape that depends on the data can differ here
                mismatch = Mismatch("out", f"shape {result.shape}", f"shape {out.shape}")
                raise mismatch.within(call.op.name, "out")
        return fill(xp, outs, results)

    return run


def _previous(call: Call, outs: Sequence[Array] | None) -> Array | None:
    """What `out` holds, for an op that reads it."""
    name = call.op.reads_out or ""
    if outs is None and call.attributes[name]:
        raise Mismatch("out", f"an array, since {name} is not 0", None).within(call.op.name, "out")
    return outs[0] if outs else None


def _as_declared(name: str, returned: Any, call: Call, xp: Any, rounds: bool) -> tuple[Array, ...]:
    def wrong(expected: object, actual: object) -> OpError:
        message = f"{call.op.name}: kernel {name!r} must return {expected}, got {actual}"
        return OpError(message, op=call.op.name, constraint="kernel_result")

    given = returned if isinstance(returned, tuple | list) else [returned]
    if len(given) != len(call.outputs):
        raise wrong(f"{len(call.outputs)} arrays", len(given))
    results, is_real = [], not buffers.recorder()
    for result, spec in zip(given, call.outputs, strict=True):
        if result is None and call.op.upstream:  # an input that is not trained
            result = xp.zeros(spec.shape, spec.dtype)
        if is_real and (rounds or (xp is np and isinstance(result, np.generic))):
            result = xp.asarray(result, dtype=spec.dtype if rounds else None)
        if is_real and not isinstance(result, xp.ndarray):
            raise wrong(f"a {xp.__name__} array", type(result).__name__)
        if result.dtype != spec.dtype or shapes_differ(result.shape, spec.shape):
            raise wrong(f"{spec.dtype} {spec.shape}", f"{result.dtype} {result.shape}")
        results.append(result)
    return tuple(results)


def fill(xp: Any, outs: Sequence[Array], results: Sequence[Array]) -> tuple[Array, ...]:
    """Copy results into outputs."""
    if len(outs) > 1:  # a result may be a view of an input that an earlier output overwrites
        results = [
            result.copy() if any(xp.may_share_memory(result, out) for out in outs) else result
            for result in results
        ]
    for out, result in zip(outs, results, strict=True):
        xp.copyto(out, result)
    return tuple(outs)
