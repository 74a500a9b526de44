"""The kernels to launch for one signature of a graph's inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, Device, Runner
from opsreg.core.opdef import OpDef
from opsreg.dispatch.arrays import device_of
from opsreg.graph.ir import ABSENT, Graph, Node, at_node, frozen, spec_of_array
from opsreg.graph.runtime.context import Bound, Runtime
from opsreg.graph.runtime.placement import stand_in
from opsreg.graph.runtime.tasks import Task, gatherer, placing

FOLDED_ELEMENTS = 1024
"""The largest value that a plan computes beforehand and keeps."""

Observer: TypeAlias = Callable[[Node, Runner, Sequence[Any]], Sequence[Any]]
"""Launches a node's kernel on its inputs, and gives the results."""


class Step(NamedTuple):
    node: Node
    launch: Runner
    gather: Callable[[Any], Sequence[Any]]
    outputs: tuple[str, ...]
    last_uses: Sequence[Any]
    """The values to free after it."""


@attrs.frozen
class GraphPlan:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[Any, Any]
    steps: list[Step]

    def run(self, feeds: Sequence[Any], observer: Observer | None = None) -> list[Any]:
        values = self.constants.copy()
        values.update(zip(self.inputs, feeds, strict=True))
        try:
            for node, launch, gather, outputs, last_uses in self.steps:
                if observer is None:
                    results: Sequence[Any] = launch(gather(values), None)
                else:
                    results = observer(node, launch, gather(values))
                if len(outputs) == 1:
                    values[outputs[0]] = results[0]
                else:
                    values.update(zip(outputs, results, strict=True))
                del results
                for name in last_uses:
                    del values[name]
        except OpError as error:
            raise at_node(node.name, error) from None
        except Exception as error:  # a fault of a kernel or a hook keeps its traceback
            error.add_note(f"in node {node.name!r}")
            raise
        return [values[name] for name in self.outputs]


class _Pending(NamedTuple):
    task: Task
    launch: Runner
    keys: tuple[Any, ...]
    """Its inputs: names, or (name, device) for the device's copy of a constant."""


def plan_for(
    graph: Graph, tasks: Sequence[Task], feeds: Sequence[Any], runtime: Runtime
) -> GraphPlan:
    planner = _Planner(graph, feeds, runtime)
    for task in tasks:
        try:
            planner.add(task)
        except OpError as error:
            raise at_node(task.node.name, error) from None
    return planner.plan(graph)


class _Planner:
    """Follows shapes through the graph, as far as they do not depend on data."""

    def __init__(self, graph: Graph, feeds: Sequence[Any], runtime: Runtime) -> None:
        self.runtime = runtime
        self.folds = "fold_constants" in runtime.passes
        self.pending: list[_Pending] = []
        self.known: dict[str, Any] = {ABSENT: None, **graph.constants}
        """An array where the contents are known, a TensorSpec where only the shape is."""
        self.devices: dict[str, Device] = {}
        for name, feed in zip(graph.inputs, feeds, strict=True):
            if hasattr(feed, "shape"):
                self.known[name] = spec_of_array(feed)
                self.devices[name] = device_of(feed)

    def add(self, task: Task) -> None:
        node = task.node
        operands = self._operands(task)
        if operands is None or not isinstance(node.op, OpDef):
            self._launch_later(task, task.launch, task.device)
            return
        if task.reads_only_shapes:
            operands = [x if x is None else stand_in(x) for x in operands]
        if self.folds and self._folded(node, node.op, operands):
            return
        bound = self.runtime.bind(node.op, operands, node.attributes, task.device)
        self._launch_later(task, self._launcher(task, bound), bound.device)
        if bound.is_static:
            self.known.update(zip(node.outputs, bound.outputs, strict=True))
            self.devices.update(dict.fromkeys(node.outputs, bound.device))

    def _operands(self, task: Task) -> Sequence[Any] | None:
        try:
            operands = task.gather(self.known)
        except KeyError:
            return None
        return operands if all(type(operands[i]) is np.ndarray for i in task.hosts) else None

    def _folded(self, node: Node, op: OpDef, operands: Sequence[Any]) -> bool:
        if op.random or not all(x is None or type(x) is np.ndarray for x in operands):
            return False
        bound = self.runtime.bind(op, operands, node.attributes, CPU, folding=True)
        if any((spec.size or 0) > FOLDED_ELEMENTS for spec in bound.outputs):
            return False
        results = bound.launch(operands, None)
        self.known.update(zip(node.outputs, map(frozen, results), strict=True))
        return True

    def _launcher(self, task: Task, bound: Bound) -> Runner:
        if self.runtime.device is CPU:
            return bound.launch
        if task.reads_only_shapes:
            return task.launch
        inputs = (name for i, name in enumerate(task.node.inputs) if i not in task.hosts)
        in_place = all(self.devices.get(name, bound.device) == bound.device for name in inputs)
        return bound.launch if in_place else placing(bound, task.hosts)

    def _launch_later(self, task: Task, launch: Runner, device: Device) -> None:
        keys: tuple[Any, ...] = task.node.inputs
        if device is not CPU:
            keys = tuple(
                (name, device)
                if i not in task.hosts and type(self.known.get(name)) is np.ndarray
                else name
                for i, name in enumerate(keys)
            )
        self.pending.append(_Pending(task, launch, keys))

    def plan(self, graph: Graph) -> GraphPlan:
        """Walks backwards, so that the first sight of a value is its last use."""
        live: set[Any] = set(graph.outputs)
        steps = []
        for task, launch, keys in reversed(self.pending):
            node = task.node
            if live.isdisjoint(node.outputs):  # only its shape was needed
                continue
            last_uses = [key for key in dict.fromkeys(keys + node.outputs) if key not in live]
            live.update(keys)
            gather = task.gather if keys is node.inputs else gatherer(keys)
            steps.append(Step(node, launch, gather, node.outputs, last_uses))
        constants: dict[Any, Any] = {ABSENT: None}
        for key in live:
            if isinstance(key, tuple):
                constants[key] = self.runtime.uploaded(self.known[key[0]])
            elif type(self.known.get(key)) is np.ndarray:
                constants[key] = self.known[key]
        return GraphPlan(graph.inputs, graph.outputs, constants, steps[::-1])
