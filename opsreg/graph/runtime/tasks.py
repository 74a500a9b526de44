"""A node made ready to run on arrays of any shape."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np

from opsreg.core.caches import Cache, Opaque
from opsreg.core.kernel import CPU, Device, Runner
from opsreg.core.opdef import OpDef
from opsreg.graph.ir import ABSENT, Node
from opsreg.graph.runtime.context import Bound, Runtime, operands_key
from opsreg.graph.runtime.placement import host_positions, moved, reads_only_shapes, stand_in


class Task(Opaque):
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
            bound = runtime.bind(cast(OpDef, node.op), inputs, node.attributes, self.device)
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
