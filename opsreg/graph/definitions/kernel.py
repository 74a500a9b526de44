"""The kernels of a definition: its graph, fused and planned as in a Session."""

from collections.abc import Sequence
from functools import partial

import attrs

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.registry import BUILTINS, Registry
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.memory import detached
from opsreg.dispatch.plan import LARGEST_OUTPUT_BYTES
from opsreg.graph.definitions.tracing import inside, traced
from opsreg.graph.ir import Graph
from opsreg.graph.passes import PASSES
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.executor import Executor
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.tasks import gatherer


def definition_kernel(backend: str, registry: Registry) -> Kernel:
    """A portable one runs only portable kernels. Any other lets each step choose its best."""
    devices = ("cpu", "cuda") if backend == PORTABLE else (backend,)
    return Kernel(backend, devices, partial(_bind, backend, registry))


def _bind(backend: str, registry: Registry, call: Call, device: Device) -> Runner:
    op = call.op
    graph = traced(op, call.inputs, call.attributes)
    _require_declared_outputs(call, graph)
    runtime = Runtime(
        device,
        BUILTINS if op.home is BUILTINS else registry,
        LARGEST_OUTPUT_BYTES,
        tuple(PASSES),
        kernel=backend,
    )
    return _Runner(
        call, Executor(attrs.evolve(graph, registry=runtime.registry), runtime), device
    ).run


def _require_declared_outputs(call: Call, graph: Graph) -> None:
    given = [graph.specs[name] for name in graph.outputs]
    if len(given) != len(call.outputs) or any(
        isinstance(spec, TensorSpec)
        and (spec.dtype != declared.dtype or shapes_differ(spec.shape, declared.shape))
        for spec, declared in zip(given, call.outputs, strict=True)
    ):
        message = f"{call.op.name}: its definition must return {list(call.outputs)}, got {given}"
        raise OpError(message, op=call.op.name, constraint="kernel_result")


class _Runner:
    def __init__(self, call: Call, executor: Executor, device: Device) -> None:
        self._op = call.op
        self._executor = executor
        self._device = device
        self._gather = gatherer([int(name) for name in executor.graph.inputs])
        self._plan: GraphPlan | None = None

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        feeds = self._gather(inputs)
        try:
            plan = self._plan = self._plan or self._executor.plan(feeds)
            results = plan.run(feeds)
        except OpError as error:
            raise inside(self._op, error) from None
        if self._device is not CPU:
            results = moved(results, self._device)
        return detached(results, inputs) if outs is None else fill(self._device.xp, outs, results)
