"""The node that a call leaves in PyTorch's autograd graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.torch.derivatives import Launch, gradient_for, jvp, no_gradient, upstream_for, vjp


class Call(NamedTuple):
    """All but its tensors. Autograd alone keeps those, and notices if one is written to."""

    op: OpDef
    named: Mapping[str, Any]
    launch: Launch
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
            raise no_gradient(call.op)
        saved, count = _saved(ctx), len(needs) - 2
        if call.backward_half and not torch.is_grad_enabled():
            dense = upstream_for(gradient, given, ctx.forms, dense=True)
            if results := call.backward_half([*saved, *dense]):
                wanted = (at for at in gradient.sources if needs[at])
                return tuple(map(dict(zip(wanted, results, strict=True)).get, range(len(needs))))
        upstream = upstream_for(gradient, given, ctx.forms)
        # A higher order must see how the saved values depend on the inputs: it computes them again.
        if torch.is_grad_enabled() and any(at in ctx.cut_off for at in gradient.kept):
            gradient = gradient._replace(op=call.op.declared_with[call.op.gradient], kept=())
        arguments = [*saved[: count + len(gradient.kept)], *upstream]
        found = vjp(call.launch, gradient, arguments, call.named, needs)
        return tuple(map(found.get, range(len(needs))))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        call, found = ctx.call, {}
        if any(dtype.is_floating_point for _, dtype, _ in ctx.forms):
            _require_tangents(ctx)
            # PyTorch turns forward mode off here, which would lose the tangents of outer levels.
            with forward_ad._set_fwd_grad_enabled(True):
                saved = list(map(_primal, _saved(ctx)))
                found = jvp(call.launch, ctx.gradient, saved, call.named, tangents, ctx.forms)
        return tuple(map(found.get, range(len(ctx.forms))))


def _saved(ctx: Any) -> list[Any]:
    return [ctx.host.get(at, x) for at, x in enumerate(ctx.saved_tensors)]


def _primal(x: Any) -> Any:
    is_float = torch.is_tensor(x) and x.is_floating_point()
    return forward_ad.unpack_dual(x, level=0).primal if is_float else x


def _require_tangents(ctx: Any) -> None:
    op, prefix = ctx.call.op, "forward-mode differentiation is not possible: "
    if ctx.gradient is None:
        raise no_gradient(op, prefix)
    if ctx.cut_off:
        message = (
            f"{prefix}{op.name} has no gradient for its output {op.outputs[ctx.cut_off[0]].name}"
        )
        raise OpError(message, op=op.name, constraint="gradient")
