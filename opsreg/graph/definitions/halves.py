"""Splits a definition's call and its gradient in two, so that costly steps run only once.

The forward half also returns what the backward half would otherwise compute again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import EVERY_DTYPE
from opsreg.core.errors import OpError
from opsreg.core.opdef import Definition, Input, OpDef, Output, Rule, function_of
from opsreg.core.registry import Registry, cached_in_bytes
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.validation import resolve
from opsreg.graph.definitions.shapes import output_specs
from opsreg.graph.definitions.tape import Trace
from opsreg.graph.definitions.tracing import trace_of
from opsreg.graph.ir import ABSENT, Node
from opsreg.graph.passes.definitions import Flattened
from opsreg.graph.passes.duplicates import remove_duplicates
from opsreg.graph.passes.tapes import share_tapes

_COSTLY_FAMILIES = {
    *("linalg", "contractions", "convolution", "attention", "recurrent"),
    *("factorizations", "signal", "random", "distributions"),
}
"""Other steps fuse with their readers, so computing them again beats a trip through memory."""


class Halves:
    """Two ops in place of an op and its gradient op, for calls of any size.

    `forward` takes the op's inputs, and gives its outputs and then the saved values. `backward`
    takes those inputs, the saved values, and the upstream gradients of the `covered` outputs.
    """

    def __init__(
        self, op: OpDef, gradient: OpDef, covered: Sequence[int], registry: Registry
    ) -> None:
        self._op, self._gradient = _as_steps(op), _as_steps(gradient)
        self._covered, self._registry = covered, registry
        rest = Input("_rest", EVERY_DTYPE, variadic=True)
        self.forward = self._half(op, self._forward_trace, op.inputs)
        self.backward = self._half(gradient, self._backward_trace, (*op.inputs, rest))

    def _half(self, like: OpDef, trace: Callable[..., Trace], inputs: tuple[Input, ...]) -> OpDef:
        """Errors give the name of `like`."""

        def infer(**arguments: Any) -> Sequence[TensorSpec]:
            specs = [arguments[part.name] for part in self._op.inputs]
            resolve(self._op, specs, {x.name: arguments[x.name] for x in self._op.attributes})
            return output_specs(half, arguments)

        half = OpDef(
            name=like.name,
            family=like.family,
            doc=like.doc,
            inputs=inputs,
            outputs=(Output("results", EVERY_DTYPE, variadic=True),),
            attributes=self._op.attributes,
            infer=Rule(infer),
            has_own_rules=self._op.has_own_rules,
            definition=Definition(function_of(like), trace=trace),
            home=like.home,
        )
        return half

    def saves(self, specs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
        """Whether a call has anything that is worth saving."""
        return _split(self.forward, self, tuple(specs), ExactKey(attributes.items())).saves

    def _forward_trace(self, specs: tuple[Any, ...], attributes: Any) -> Trace:
        try:
            return _split(self.forward, self, specs, attributes).forward
        except OpError:  # if it is the gradient's, it is for the backward pass to raise
            return trace_of(self._op, specs, attributes)

    def _backward_trace(self, specs: tuple[Any, ...], attributes: Any) -> Trace:
        return _split(self.forward, self, specs[: len(self._op.inputs)], attributes).backward


class _Split(NamedTuple):
    forward: Trace
    backward: Trace
    saves: bool


@cached_in_bytes
def _split(owner: OpDef, halves: Halves, specs: tuple[Any, ...], attributes: Any) -> _Split:
    """Puts a call and its gradient in one graph, and cuts that after the costly steps."""
    flat = Flattened(halves._registry)
    inputs = [ABSENT if spec is None else str(at) for at, spec in enumerate(specs)]
    outputs = flat.add(trace_of(halves._op, specs, attributes), "forward/", inputs)
    costly = [name for node in flat.nodes if _is_costly(node) for name in node.outputs]
    upstream = {f"g{at}": flat.specs[outputs[at]] for at in halves._covered}
    whole = trace_of(halves._gradient, (*specs, *upstream.values()), attributes)
    gradients = flat.add(whole, "backward/", [*inputs, *upstream])
    # The gradient repeats the forward steps. Of equal constants, one that is fixed is kept.
    flat.constants = dict(sorted(flat.constants.items(), key=lambda x: x[0] in flat.variables))
    graph = share_tapes(remove_duplicates(flat.graph((), [*outputs, *gradients]), None), None)
    costly += [name for name in graph.specs if name not in flat.specs]
    outputs, gradients = [*graph.outputs[: len(outputs)]], [*graph.outputs[len(outputs) :]]
    rest = graph.between([*filter(None, inputs), *costly, *upstream], gradients)
    read = {name for node in rest.nodes for name in node.inputs}.union(gradients)
    saved = [name for name in costly if name in read]
    joint = Trace(graph, frozenset(flat.variables))
    forward = _cut(joint, inputs, [*outputs, *saved])
    return _Split(forward, _cut(joint, [*inputs, *saved, *upstream], gradients), bool(saved))


def _as_steps(op: OpDef) -> OpDef:
    """An op that has kernels is one step, whatever its definition."""
    if op.runs_as_definition:
        return op
    return attrs.evolve(op, definition=Definition(lambda *inputs, **named: op(*inputs, **named)))


def _is_costly(node: Node) -> bool:
    op = node.op
    return isinstance(op, OpDef) and op.formula is None and op.family in _COSTLY_FAMILIES


def _cut(whole: Trace, inputs: Sequence[str], outputs: Sequence[str]) -> Trace:
    """The steps that compute some of the values from others."""
    names = {name: str(at) for at, name in enumerate(inputs) if name != ABSENT}
    specs: dict[str, Any] = {names.get(name, name): x for name, x in whole.graph.specs.items()}
    nodes = tuple(node.rewired(names) for node in whole.graph.nodes)
    graph = attrs.evolve(whole.graph, nodes=nodes, specs=specs)
    graph = graph.between(list(names.values()), [names.get(name, name) for name in outputs])
    return Trace(graph, whole.variables.intersection(graph.constants))
