"""Finds the axes across which a definition of formulas and reductions is independent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.rules import broadcast_shapes, broadcasts_conflict
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.dispatch.validation import resolve
from opsreg.formula.expr import REDUCTIONS, walk
from opsreg.graph.definitions.tracing import traced
from opsreg.graph.passes import optimized
from opsreg.graph.runtime.context import Runtime, contents_key

_PASSES = ("fold_constants", "remove_duplicates", "remove_dead_nodes", "fuse_formulas")


class Independence(NamedTuple):
    shape: tuple[int, ...]
    """What the inputs broadcast to."""
    mixed: tuple[int, ...]
    outputs: list[tuple[int, ...]]
    """Their shapes, with any reduced axes kept."""


def forward_call(call: Call) -> Call:
    """The call itself, or the one that it is the gradient of."""
    forward = call.op.definition.forward if call.op.definition else None
    if forward is None:
        return call
    return resolve(forward, call.inputs[: len(call.inputs) - call.op.upstream], call.attributes)


def independence(call: Call) -> Independence | None:
    """None unless all its steps broadcast alike, and every output spans some unreduced axis."""
    slots = call.op.input_slots(len(call.inputs))
    if any(spec and part.host for part, spec in zip(slots, call.inputs, strict=True)):
        return None
    graph = traced(call.op, call.inputs, call.attributes)
    graph = optimized(graph, [graph.specs[name] for name in graph.inputs], Runtime(passes=_PASSES))
    shapes = [sizes_of(spec) for spec in call.inputs if spec]
    if any(broadcasts_conflict(a, b) for a in shapes for b in shapes):
        return None
    shape: Any = broadcast_shapes(*shapes)
    read = {name for node in graph.nodes for name in node.inputs}
    mixed, unsqueezed = set[int](), {}
    for node in graph.nodes:
        if node.calls("squeeze") and node.outputs[0] not in read:
            unsqueezed[node.outputs[0]] = node.inputs[0]
        elif isinstance(node.op, OpDef) and node.op.formula and not node.op.align:
            steps = walk(node.op.formula.trace(node.attributes))
            if node.op.gradient_of or any(step.kind == "sum_like" for step in steps):
                return None
            mixed.update(axis for step in steps if step.kind in REDUCTIONS for axis in step.value)
        else:
            return None
    specs: Any = graph.specs
    outputs = [sizes_of(specs[unsqueezed.get(name, name)]) for name in graph.outputs]
    free = [axis for axis in range(-len(shape), 0) if axis not in mixed]
    if not free or any(len(y) != len(shape) or y[a] != shape[a] for y in outputs for a in free):
        return None
    return Independence(shape, tuple(sorted(axis + len(shape) for axis in mixed)), outputs)


def does_the_same(call: Call, block: Sequence[TensorSpec | None]) -> bool:
    """Whether a block gets the steps and the constants that the whole does: no cut size is used."""

    def steps(specs: Sequence[TensorSpec | None]) -> Any:
        graph = traced(call.op, specs, call.attributes)
        constants = {name: (x.shape, contents_key(x)) for name, x in graph.constants.items()}
        return [(node.op, node.inputs, node.attributes) for node in graph.nodes], constants

    return bool(steps(call.inputs) == steps(block))
