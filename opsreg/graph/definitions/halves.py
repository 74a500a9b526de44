"""Splits a definition's call and its gradient in two, so that costly steps run only once.

The forward half also returns what the backward half would otherwise compute again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import EVERY_DTYPE
from opsreg.core.opdef import Definition, Input, OpDef, Output, Rule, function_of
from opsreg.core.registry import Registry
from opsreg.core.spec import TensorSpec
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


def halves(
    op: OpDef,
    gradient: OpDef,
    covered: Sequence[int],
    specs: Sequence[TensorSpec | None],
    attributes: Mapping[str, Any],
    registry: Registry,
) -> tuple[OpDef, OpDef] | None:
    """Two ops for this one call, or None if nothing is worth saving.

    The first takes `op`'s inputs, and gives its outputs and then the saved values. The second
    takes those inputs, the saved values, and the upstream gradients of the `covered` outputs.
    """
    joint, settings = Flattened(registry), ExactKey(attributes.items())
    inputs = [ABSENT if spec is None else str(at) for at, spec in enumerate(specs)]
    outputs = joint.add(trace_of(_as_steps(op), tuple(specs), settings), "forward/", inputs)
    costly = [name for node in joint.nodes if _is_costly(node) for name in node.outputs]
    if not costly:
        return None
    upstream = {f"g{at}": joint.specs[outputs[at]] for at in covered}
    backward = trace_of(_as_steps(gradient), (*specs, *upstream.values()), settings)
    results = joint.add(backward, "backward/", [*inputs, *upstream])
    # The gradient repeats the forward steps. Of equal constants, one that does not vary is kept.
    joint.constants = dict(sorted(joint.constants.items(), key=lambda x: x[0] in joint.variables))
    graph = remove_duplicates(joint.graph((), [*outputs, *results]), None)
    graph = share_tapes(graph, None)
    costly += [name for name in graph.specs if name not in joint.specs]
    outputs, results = list(graph.outputs[: len(outputs)]), list(graph.outputs[len(outputs) :])
    rest = graph.between([*filter(None, inputs), *costly, *upstream], results)
    read = {name for node in rest.nodes for name in node.inputs}.union(results)
    if not (saved := [name for name in costly if name in read]):
        return None
    whole = Trace(graph, frozenset(joint.variables))
    forward = _cut(whole, op, inputs, [*outputs, *saved])
    return forward, _cut(whole, gradient, [*inputs, *saved, *upstream], results)


def _as_steps(op: OpDef) -> OpDef:
    """An op that has kernels is one step, whatever its definition."""
    if op.runs_as_definition:
        return op
    return attrs.evolve(op, definition=Definition(lambda *inputs, **named: op(*inputs, **named)))


def _is_costly(node: Node) -> bool:
    op = node.op
    return isinstance(op, OpDef) and op.formula is None and op.family in _COSTLY_FAMILIES


def _cut(whole: Trace, like: OpDef, inputs: Sequence[str], outputs: Sequence[str]) -> OpDef:
    """The op that computes some of the values from others. Errors give the name of `like`."""
    names = {name: str(at) for at, name in enumerate(inputs) if name != ABSENT}
    specs: dict[str, Any] = {names.get(name, name): x for name, x in whole.graph.specs.items()}
    nodes = tuple(node.rewired(names) for node in whole.graph.nodes)
    graph = attrs.evolve(whole.graph, nodes=nodes, specs=specs)
    graph = graph.between(list(names.values()), [names.get(name, name) for name in outputs])
    trace = Trace(graph, whole.variables.intersection(graph.constants))
    results = [TensorSpec(specs[name].shape, specs[name].dtype) for name in graph.outputs]
    return OpDef(
        name=like.name,
        family=like.family,
        doc=like.doc,
        inputs=tuple(Input(f"x{at}", EVERY_DTYPE, optional=True) for at in range(len(inputs))),
        outputs=tuple(Output(f"y{at}", EVERY_DTYPE) for at in range(len(outputs))),
        infer=Rule(lambda: results),
        definition=Definition(function_of(like), trace=trace),
        home=like.home,
    )
