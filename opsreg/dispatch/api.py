"""The public functions that look ops up, infer their outputs and give them kernels."""

from collections.abc import Callable
from typing import Any

from opsreg.core.errors import Mismatch, OpError
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import PORTABLE, Call
from opsreg.core.opdef import OpDef, Rule
from opsreg.core.registry import GLOBAL, Registry, add_kernel, all_ops, as_registry, lookup
from opsreg.declaring.family import Family
from opsreg.dispatch.arrays import as_specs
from opsreg.dispatch.binding import bind
from opsreg.dispatch.plan import kernels_of
from opsreg.dispatch.validation import resolve

_USER = Family("user", GLOBAL, is_builtin=False)
declare = _USER.declare
define = _USER.define
elementwise = _USER.elementwise


def get_op(name: str, *, registry: Registry | None = None) -> OpDef:
    """The declaration of the op with this name or synonym."""
    return lookup(as_registry(registry), name)


def list_ops(*, registry: Registry | None = None) -> list[OpDef]:
    """Every op's declaration, once, in order of name."""
    return all_ops(as_registry(registry))


def infer(
    op: str | OpDef, /, *inputs: Any, registry: Registry | None = None, **attributes: Any
) -> Any:
    """Check a call without running it, and give its output's spec, or a tuple for several.

    An input is a `TensorSpec` or an array. A check that depends on an unknown size is left open.
    """
    op = lookup(as_registry(registry), op)
    arranged, bound = bind(op, inputs, attributes)
    return op.returned(resolve(op, as_specs(op, arranged), bound).outputs)


def register_kernel(
    op: str | OpDef,
    function: Callable[..., Any],
    *,
    name: str = PORTABLE,
    device: str | None = None,
    usable: Callable[..., bool] | None = None,
    registry: Registry | None = None,
    replace: bool = False,
) -> None:
    """Give an op the kernel `function(*inputs, **attributes)`.

    The newest kernel is tried first, but the one named "portable" last.
    `device` is "cpu" or "cuda". Without it, a function whose first parameter is `xp` serves both
    and any other the CPU. `usable` asks for specs and attributes by name, like a constraint;
    where it returns False the next kernel runs.
    """
    registry = as_registry(registry)
    op = lookup(registry, op)
    if device not in (None, "cpu", "cuda"):
        raise Mismatch("device", "'cpu' or 'cuda'", repr(device)).within(op.name, "kernel")
    rule = Rule(usable or (lambda: True))
    arguments = op.argument_names
    for unknown in set(rule.needs or ()) - set(arguments):
        mismatch = Mismatch("usable", f"parameters among {', '.join(arguments)}", repr(unknown))
        raise mismatch.within(op.name, "kernel")

    def is_usable(call: Call) -> bool:
        return bool(rule(call.arguments))

    devices = (device,) if device else None
    kernel = function_kernel(name, function, devices=devices, usable=is_usable)
    # opsreg's tuned kernels are named after their device. No other name is worth importing them.
    for kind in () if replace else kernel.devices:
        if any(each.name == name for each in kernels_of(op, kind, registry, tuned=name == kind)):
            message = f"{op.name} has a kernel named {name!r}: pass replace=True or another name"
            raise OpError(message, op=op.name)
    add_kernel(registry, op, kernel)
