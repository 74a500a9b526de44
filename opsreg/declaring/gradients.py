"""What an author's gradient asks for, beside the inputs and the upstream gradients."""

import functools
import inspect
from typing import Any

from opsreg.core.errors import OpError
from opsreg.core.opdef import Definition, OpDef
from opsreg.declaring.options import Function


def _keywords(op: OpDef, function: Function | None) -> set[str]:
    """Its keyword-only parameters that are not attributes."""
    try:
        parameters = inspect.signature(function).parameters.values() if function else ()
    except ValueError:  # a function written in C
        return set()
    names = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    return names - {each.name for each in op.attributes}


def _asked_outputs(op: OpDef, function: Function | None) -> tuple[int, ...]:
    names = _keywords(op, function)
    asked = tuple(at for at, part in enumerate(op.outputs) if part.name in names)
    if any(op.outputs[at].variadic for at in asked):
        raise OpError("a gradient cannot ask for a variadic output")
    return asked


def gradient_definition(
    op: OpDef, function: Function | None, written: Function | None, *, has_kernels: bool = False
) -> Definition:
    """That of `NAME_bp`. `function` passes its keywords on to the rule as it was `written`."""
    asked, asks_wanted = _asked_outputs(op, written), "wanted" in _keywords(op, written)
    return Definition(function, op, has_kernels=has_kernels, outputs=asked, asks_wanted=asks_wanted)


def calling_saved(op: OpDef, kernel: Function) -> Definition | None:
    """If a gradient's kernel asks for outputs, `NAME_bp` is the op and then `_NAME_bp`."""
    asked = _asked_outputs(op, kernel)

    def rule(*inputs: Any, **keywords: Any) -> Any:
        saved = [keywords.pop(op.outputs[at].name) for at in asked]
        saving = op.declared_with[f"_{op.gradient}"]
        own, upstream = inputs[: -saving.upstream], inputs[-saving.upstream :]
        return saving(*own, *saved, *upstream, **keywords)

    return Definition(rule, op, outputs=asked, wraps_a_kernel=True) if asked else None


def for_inputs_of(gradient: OpDef, op: OpDef, kernel: Function) -> Function | None:
    """The author's kernel as one of `NAME_bp` or `_NAME_bp`. None if that lacks its outputs."""
    plain = op.declared_with[str(op.gradient)]
    asked = _asked_outputs(op, kernel)
    saved = plain.definition.outputs if plain.definition and gradient is not plain else ()
    if not saved or not set(asked) <= set(saved):
        return None if asked else kernel

    @functools.wraps(kernel)
    def with_outputs(*arrays: Any, **attributes: Any) -> Any:
        first, end = -gradient.upstream - len(saved), -gradient.upstream
        given = zip(saved, arrays[first:end], strict=True)
        outputs = {op.outputs[at].name: y for at, y in given if at in asked}
        return kernel(*arrays[:first], *arrays[end:], **outputs, **attributes)

    return with_outputs
