"""Reverse- and forward-mode derivatives of a call, as calls of gradient ops.

Those are operators too, so PyTorch differentiates them in turn, to any order.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import attrs
import torch

from opsreg.core.errors import OpError
from opsreg.core.opdef import Definition, OpDef, Output, Rule, as_tuple
from opsreg.core.registry import cached_with_op
from opsreg.graph.autodiff.reverse import Gradient, gradient_of, why_no_gradient

Launch = Callable[[OpDef, Sequence[Any], Mapping[str, Any]], Sequence[Any]]
"""Runs an op's operator on arranged inputs, with these named arguments."""


def gradient_for(op: OpDef, inputs: Sequence[Any], output_count: int) -> Gradient | None:
    return gradient_of(op, tuple([x is not None for x in inputs]), output_count)


def no_gradient(op: OpDef, prefix: str = "") -> OpError:
    return OpError(prefix + why_no_gradient(op), op=op.name, constraint="gradient")


def upstream_for(
    gradient: Gradient, given: Sequence[Any], forms: Sequence[Any], dense: bool = False
) -> list[Any]:
    """The last arguments of the gradient op. An unused output's is absent, or else zeros."""
    parts = gradient.op.inputs[-gradient.op.upstream :]

    def argument(index: int, at: int) -> Any:
        if at >= len(given):
            return None
        may_be_absent = not (dense or parts[0].variadic) and parts[index].optional
        return given[at] if given[at] is not None or may_be_absent else _zeros(*forms[at])

    return [argument(index, at) for index, at in enumerate(gradient.covered)]


def _zeros(shape: Any, dtype: Any, device: Any) -> Any:
    return torch.zeros(shape, dtype=dtype, device=device)


def vjp(
    launch: Launch,
    gradient: Gradient,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    needs: Sequence[bool],
) -> dict[int, Any]:
    """The gradients of the inputs that need one, by position."""
    wanted = tuple(needs[at] for at in gradient.sources)
    if not any(wanted):
        return {}
    op = narrowed(gradient.op, wanted)
    results = launch(op, arguments, named)
    positions = gradient.sources if op is gradient.op else compress(gradient.sources, wanted)
    return {at: dx for at, dx in zip(positions, results, strict=True) if needs[at]}


def jvp(
    launch: Launch,
    gradient: Gradient,
    saved: Sequence[Any],
    named: Mapping[str, Any],
    tangents: Sequence[Any],
    forms: Sequence[Any],
) -> dict[int, Any]:
    """The outputs' tangents, by position. A gradient op is linear in g: this is its transpose."""
    zeros = [_zeros(*form) for form in forms]
    arguments = [*saved, *upstream_for(gradient, zeros, forms)]
    second = gradient_for(gradient.op, arguments, len(gradient.sources))
    if second is None:
        raise no_gradient(gradient.op, "forward-mode differentiation is not possible: ")
    upstream = upstream_for(second, [tangents[at] for at in gradient.sources], ())
    is_float = [g is not None and g.is_floating_point() for g in arguments[len(saved) :]]
    found = vjp(launch, second, [*arguments, *upstream], named, [False] * len(saved) + is_float)
    return {gradient.covered[at - len(saved)]: tangent for at, tangent in found.items()}


@cached_with_op
def narrowed(op: OpDef, wanted: tuple[bool, ...]) -> OpDef:
    """A gradient op with only some of its results, if the compiler can leave the others out."""
    if all(wanted) or not (op.definition or op.formula):
        return op
    kept = [position for position, need in enumerate(wanted) if need]

    def picked(results: Any) -> list[Any]:
        return [as_tuple(results)[position] for position in kept]

    return attrs.evolve(
        op,
        name=f"{op.name}_{'_'.join(map(str, kept))}",
        synonyms=(),
        outputs=tuple(Output(f"gradient{position}") for position in kept),
        infer=Rule(lambda **arguments: picked(op.infer(arguments))),
        formula=None,
        definition=Definition(lambda *inputs, **attributes: picked(op(*inputs, **attributes))),
        gradient_of=None,
        unkeyed=None,
    )
