"""The node that a call leaves in PyTorch's autograd graph.

Its reverse- and forward-mode derivatives are calls of gradient ops. Those are operators too, so
PyTorch differentiates them in turn, to any order.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import attrs
import torch
from torch.autograd import forward_ad

from opsreg.core.errors import OpError
from opsreg.core.opdef import Definition, OpDef, Output, Rule, as_tuple
from opsreg.core.registry import cached_with_op
from opsreg.graph.autodiff.reverse import Gradient, gradient_of, why_no_gradient

_NO_FORWARD_MODE = "forward-mode differentiation is not possible: "


class Call(NamedTuple):
    """All but its tensors. Autograd alone keeps those, and notices if one is written to."""

    op: OpDef
    named: Mapping[str, Any]
    launch: Callable[[OpDef, Sequence[Any], Mapping[str, Any]], Sequence[Any]]
    """Runs an op's operator on arranged inputs, with these named arguments."""
    backward_half: Callable[[Sequence[Any]], Sequence[Any] | None] | None = None
    """If the call returns values to reuse after its outputs, what takes them. It may decline."""


class Node(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @classmethod
    def record(cls, call: Call, run: Callable[[], Any], inputs: Sequence[Any]) -> Sequence[Any]:
        """At the current level of `torch.func` only, as PyTorch's own operators are recorded."""
        return tuple(super(torch.autograd.Function, cls).apply(*inputs, call, run))

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        *inputs, call, run = arguments
        results = tuple(run())
        count = len(call.op.outputs) if call.backward_half else len(results)
        outputs, reused = results[:count], results[count:]
        ctx.set_materialize_grads(False)
        ctx.call, ctx.forms = call, [(y.shape, y.dtype, y.device) for y in outputs]
        ctx.gradient = gradient = gradient_for(call.op, inputs, count)
        if gradient is None:
            return outputs
        kept = [outputs[at] if at < count else None for at in gradient.kept]
        ctx.host = {at: x for at, x in enumerate(inputs) if isinstance(x, list | tuple)}
        for at in ctx.host:
            inputs[at] = None
        ctx.save_for_backward(*inputs, *kept, *reused)
        ctx.save_for_forward(*inputs, *kept)
        uncovered = [at for at in range(count) if at not in gradient.covered]
        ctx.mark_non_differentiable(*map(outputs.__getitem__, uncovered))
        ctx.cut_off = [at for at in uncovered if outputs[at].is_floating_point()]
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        call, gradient, needs = ctx.call, ctx.gradient, ctx.needs_input_grad
        if gradient is None:
            raise _refusal(call.op, why_no_gradient(call.op))
        saved, count = _saved(ctx), len(needs) - 2
        if call.backward_half and not torch.is_grad_enabled():
            dense = _upstream(gradient, given, ctx.forms, dense=True)
            if results := call.backward_half([*saved, *dense]):
                wanted = (at for at in gradient.sources if needs[at])
                return tuple(map(dict(zip(wanted, results, strict=True)).get, range(len(needs))))
        upstream = _upstream(gradient, given, ctx.forms)
        # A higher order must see how the saved values depend on the inputs: it computes them again.
        if torch.is_grad_enabled() and any(at in ctx.cut_off for at in gradient.kept):
            gradient = gradient._replace(op=call.op.declared_with[call.op.gradient], kept=())
        arguments = [*saved[: count + len(gradient.kept)], *upstream]
        found = _vjp(call, gradient, arguments, needs)
        return tuple(map(found.get, range(len(needs))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        found = {}
        if any(dtype.is_floating_point for _, dtype, _ in ctx.forms):
            # PyTorch turns forward mode off here, which would lose the tangents of outer levels.
            with forward_ad._set_fwd_grad_enabled(True):
                found = _jvp(ctx, tangents)
        return tuple(map(found.get, range(len(ctx.forms))))


def _saved(ctx: Any) -> list[Any]:
    return [ctx.host.get(at, x) for at, x in enumerate(ctx.saved_tensors)]


def _primal(x: Any) -> Any:
    is_float = torch.is_tensor(x) and x.is_floating_point()
    return forward_ad.unpack_dual(x, level=0).primal if is_float else x


def gradient_for(op: OpDef, inputs: Sequence[Any], output_count: int) -> Gradient | None:
    return gradient_of(op, tuple([x is not None for x in inputs]), output_count)


def _refusal(op: OpDef, message: str) -> OpError:
    return OpError(message, op=op.name, constraint="gradient")


def _upstream(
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


def _vjp(
    call: Call, gradient: Gradient, arguments: Sequence[Any], needs: Sequence[bool]
) -> dict[int, Any]:
    """The gradients of the inputs that need one, by position."""
    wanted = tuple(needs[at] for at in gradient.sources)
    if not any(wanted):
        return {}
    op = narrowed(gradient.op, wanted)
    results = call.launch(op, arguments, call.named)
    positions = gradient.sources if op is gradient.op else compress(gradient.sources, wanted)
    return {at: dx for at, dx in zip(positions, results, strict=True) if needs[at]}


def _jvp(ctx: Any, tangents: Sequence[Any]) -> dict[int, Any]:
    """The outputs' tangents, by position. A gradient op is linear in g: this is its transpose."""
    op, gradient = ctx.call.op, ctx.gradient
    if gradient is None:
        raise _refusal(op, _NO_FORWARD_MODE + why_no_gradient(op))
    for at in ctx.cut_off:
        problem = f"{op.name} has no gradient for its output {op.outputs[at].name}"
        raise _refusal(op, _NO_FORWARD_MODE + problem)
    saved, zeros = list(map(_primal, _saved(ctx))), [_zeros(*form) for form in ctx.forms]
    arguments = [*saved, *_upstream(gradient, zeros, ctx.forms)]
    second = gradient_for(gradient.op, arguments, len(gradient.sources))
    if second is None:
        raise _refusal(gradient.op, _NO_FORWARD_MODE + why_no_gradient(gradient.op))
    upstream = _upstream(second, [tangents[at] for at in gradient.sources], ())
    is_float = [g is not None and g.is_floating_point() for g in arguments[len(saved) :]]
    found = _vjp(ctx.call, second, [*arguments, *upstream], [False] * len(saved) + is_float)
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
