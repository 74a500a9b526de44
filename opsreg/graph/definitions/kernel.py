"""The kernels of a definition: its graph, fused and planned as in a Session."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.memory import detached
from opsreg.dispatch.plan import LARGEST_OUTPUT_BYTES
from opsreg.formula.tracing import formula_of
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
        self._launch: Runner = self._first_launch

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
            return self._launch(inputs, outs)
        except OpError as error:
            raise inside(self._op, error) from None

    def _first_launch(
        self, inputs: Sequence[Array], outs: Sequence[Array] | None
    ) -> tuple[Array, ...]:
        positions = [int(name) for name in self._executor.graph.inputs]
        plan = self._executor.plan([inputs[position] for position in positions])
        self._launch = _as_one_kernel(plan, len(inputs)) or partial(
            self._run_plan, plan, gatherer(positions)
        )
        return self._launch(inputs, outs)

    def _run_plan(
        self, plan: GraphPlan, gather: Any, inputs: Sequence[Array], outs: Sequence[Array] | None
    ) -> tuple[Array, ...]:
        results = plan.run(gather(inputs))
        if self._device is not CPU:
            results = moved(results, self._device)
        if outs is not None:
            return fill(self._device.xp, outs, results)
        return detached(results, (*inputs, *plan.constants.values()))


def _as_one_kernel(plan: GraphPlan, arity: int) -> Runner | None:
    """Where the whole definition is fused, its kernel writes straight into the caller's outputs."""
    if len(plan.steps) != 1 or plan.steps[0].outputs != plan.outputs:
        return None
    node, launch, gather, *_ = plan.steps[0]
    if not isinstance(node.op, OpDef) or node.op.formula is None or formula_of(node.op).covers:
        return None  # another kernel might return a view
    constants = tuple(plan.constants.values())
    positions = {name: int(name) for name in plan.inputs} | {
        key: i for i, key in enumerate(plan.constants, arity)
    }
    chosen = list(gather(positions))
    if chosen == list(range(arity)):
        return launch
    pick = gatherer(chosen)
    return lambda inputs, outs: launch(pick((*inputs, *constants)), outs)
