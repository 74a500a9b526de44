"""Runs nodes in Python, one by one."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opsreg.core import buffers
from opsreg.core.caches import Cache, Opaque
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, Device, Runner
from opsreg.core.opdef import OpDef
from opsreg.graph.ir import ABSENT, Node, at_node
from opsreg.graph.runtime.context import Bound, Runtime, operands_key
from opsreg.graph.runtime.placement import host_positions, moved, reads_only_shapes, stand_in

Observer: TypeAlias = Callable[[Node, Runner, Sequence[Any]], Sequence[Any]]
"""Launches a node's kernel on its inputs, and gives the results."""


class Step(NamedTuple):
    node: Any
    """None for a stretch of steps, which names its own nodes in errors."""
    launch: Runner
    gather: Callable[[Any], Sequence[Any]]
    outputs: tuple[str, ...]
    last_uses: Sequence[Any]
    """The values to free after it."""


def run_steps(
    steps: Iterable[Step], values: dict[Any, Any], observer: Observer | None = None
) -> None:
    """Each step reads its inputs from `values`, and leaves its results there."""
    for node, launch, gather, outputs, last_uses in steps:
        try:
            if observer is None:
                results: Sequence[Any] = launch(gather(values), None)
            else:
                results = observer(node, launch, gather(values))
        except Exception as error:
            if node is None:
                raise
            if isinstance(error, OpError):
                raise at_node(node.name, error) from None
            error.add_note(f"in node {node.name!r}")  # a kernel's or a hook's keeps its traceback
            raise
        if len(outputs) == 1:
            values[outputs[0]] = results[0]
        else:
            values.update(zip(outputs, results, strict=True))
        del results
        for name in last_uses:
            del values[name]


class Task(Opaque):
    """A node made ready to run on arrays of any shape."""

    def __init__(self, node: Node, device: Device, runtime: Runtime) -> None:
        self.node, self._runtime = node, runtime
        self.device = device
        """Where it should run. Dtypes that the device cannot hold still send it to the CPU."""
        self.hosts: tuple[int, ...] = ()
        """The positions of the host inputs that are present."""
        self.reads_only_shapes = reads_only_shapes(node.op)
        self._calls: Cache | None = None
        if isinstance(node.op, OpDef):
            hosts = host_positions(node.op, len(node.inputs))
            self.hosts = tuple(at for at in hosts if node.inputs[at] != ABSENT)
        else:
            self._construct: Any = node.op.bind(runtime)

    def run_construct(self, inputs: Sequence[Any], outs: Any) -> Any:
        return self._construct(inputs)

    def bind_and_run(self, inputs: Sequence[Any], outs: Any) -> tuple[Any, ...]:
        """For an op whose inputs only a run can show."""
        runtime, node = self._runtime, self.node
        if runtime.device is not CPU:
            inputs = self._with_host_inputs(inputs)
        calls = self._calls = self._calls or runtime.late_calls(node, self.device)
        launch: Runner | None = calls.entries.get(key := operands_key(inputs, self.hosts))
        if launch is None:
            # What a kernel makes as it binds outlasts the run, and so takes none of its buffers.
            bound = buffers.using(None, runtime.bind, node.op, inputs, node.attributes, self.device)
            launch = bound.launch if runtime.device is CPU else placing(bound, self.hosts)
            if calls.add({key: launch}):
                runtime.forget_calls()
        return launch(inputs, outs)

    def _with_host_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.reads_only_shapes:
            return [x if isinstance(x, np.ndarray | list | None) else stand_in(x) for x in inputs]
        return [moved(x, CPU) if i in self.hosts else x for i, x in enumerate(inputs)]


def gatherer(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    if len(keys) > 1:
        return itemgetter(*keys)
    if not keys:
        return lambda values: ()
    (key,) = keys
    return lambda values: (values[key],)


def placing(bound: Bound, hosts: Sequence[int]) -> Runner:
    """The kernel, after moving any input that is on the wrong side."""

    def launch(inputs: Sequence[Any], outs: Any) -> tuple[Any, ...]:
        placed = [moved(x, CPU if i in hosts else bound.device) for i, x in enumerate(inputs)]
        return bound.launch(placed, outs)

    return launch
