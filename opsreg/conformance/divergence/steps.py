"""Divides a model into the steps that both sides replay, and runs them in order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import onnx

from opsreg.conformance.divergence.parts import Cutter, Values
from opsreg.conformance.divergence.results import Skip
from opsreg.core.errors import OpError
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import any_size, specs_of
from opsreg.graph.ir import Graph, MapSpec
from opsreg.graph.passes import optimized
from opsreg.graph.runtime.context import Runtime
from opsreg.onnx.structure import in_order, label, names_read


@attrs.frozen
class Step:
    name: str
    op: str
    plain: Graph
    """The unoptimised part of the graph. Its outputs are the ones to compare."""
    ours: Graph
    """What the first side runs: `plain`, or what optimisation made of it."""
    inputs: tuple[str, ...]
    """All the computed or fed values that either side reads."""
    proto: onnx.NodeProto | None = None
    """The ONNX node, if the step is exactly one."""


def node_steps(model: onnx.ModelProto, graph: Graph) -> Iterator[Step | Skip]:
    """A step for each node of the main graph that an output depends on."""
    nodes = in_order(model.graph.node, graph.specs)
    used = set(graph.outputs)
    for node in reversed(nodes):
        used.update(() if used.isdisjoint(node.output) else names_read(node))
    cutter, available = Cutter(graph), set(graph.inputs)
    for node in nodes:
        outputs = [name for name in node.output if name in used]
        if unused := [repr(name) for name in node.output if name and name not in used]:
            reason = f"unused output {', '.join(unused)}" if outputs else "its results are unused"
            yield Skip(label(node), node.op_type, reason)
        if outputs:
            part = cutter.part(outputs, available)
            read = [name for name in names_read(node) if name not in graph.constants]
            yield Step(label(node), node.op_type, part, part, (*read, *part.inputs), node)
            available.update(outputs)


def optimized_steps(graph: Graph, feeds: Values, runtime: Runtime) -> Iterator[Step]:
    """A step for each node that optimisation leaves, against all the nodes that it stands for.

    Folded and merged nodes are checked with the nodes that read them, since the unoptimised side
    computes those values again. So are nodes whose results the unoptimised graph has no name for.
    """
    fed = zip(graph.inputs, specs_of([*map(feeds.get, graph.inputs)]), strict=True)
    declared = {n: x for n in graph.inputs if isinstance(x := graph.specs[n], TensorSpec | MapSpec)}
    specs = [declared[name] if name in declared else any_size(actual) for name, actual in fed]
    fast = optimized(graph.between(graph.inputs, graph.outputs), specs, runtime)
    plain_cutter, fast_cutter, available = Cutter(graph), Cutter(fast), set(graph.inputs)

    def step(name: str, op: str, outputs: Sequence[str], renamed: Sequence[str]) -> Step:
        plain, ours = plain_cutter.part(outputs, available), fast_cutter.part(renamed, available)
        return Step(name, op, plain, ours, plain.inputs + ours.inputs)

    for node in fast.nodes:
        if outputs := [name for name in node.outputs if name in graph.specs]:
            yield step(node.name, node.op.name, outputs, outputs)
            available.update(outputs)
    for name, renamed in zip(graph.outputs, fast.outputs, strict=True):
        if name != renamed or name not in available:
            yield step(name, "output", [name], [renamed])


RunStep: TypeAlias = Callable[[Step, Values], Sequence[Any] | None]
"""Gives a step's results, or None if they cannot be had."""


class StepFailed(Exception):
    """Carries an error up to the code that knows which inputs were made up."""

    args: tuple[Step, OpError]


def walk(steps: Sequence[Step], feeds: Values, run: RunStep) -> Iterator[tuple[str, Any]]:
    """Each value that the steps compute, by name. It is kept only while a later step needs it."""
    last_uses = {name: step for step in steps for name in step.inputs}
    values = dict(feeds)
    for step in steps:
        if not all(name in values for name in step.inputs):
            continue
        try:
            results = run(step, values)
        except OpError as error:
            raise StepFailed(step, error) from None
        if results is not None:
            values.update(zip(step.plain.outputs, results, strict=True))
            yield from zip(step.plain.outputs, results, strict=True)
        for name in (*step.inputs, *step.plain.outputs):
            if last_uses.get(name, step) is step:
                values.pop(name, None)
