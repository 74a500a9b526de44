"""The kernels of a definition: its graph, fused and planned as in a Session."""

import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from opsreg.core import buffers, limits
from opsreg.core.any_size import for_any_size
from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry, is_internal
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.memory import detached
from opsreg.dispatch.plan import copy_of_view, make_plan
from opsreg.dispatch.validation import resolve
from opsreg.formula.tracing import formula_of
from opsreg.graph.definitions.one_call import OneCall, one_call
from opsreg.graph.definitions.sharing import SharedExecutor, shared_executor
from opsreg.graph.definitions.tracing import inside, trace_of, traced
from opsreg.graph.ir import Node, Spec, conflict
from opsreg.graph.runtime.placement import moved, resident, with_one_wait
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.steps import gatherer


def definition_kernel(backend: str, registry: Registry) -> Kernel:
    """A portable one runs no tuned kernel of opsreg's. Any other lets each step choose its best."""
    devices = ("cpu", "cuda") if backend == PORTABLE else (backend,)
    return Kernel(backend, devices, partial(_bind, backend, registry))


def _bind(backend: str, registry: Registry, call: Call, device: Device) -> Runner:
    op, arity = call.op, len(call.inputs)
    if one := one_call(op, call.inputs, call.attributes):
        return _passed_on(one, arity, backend, device)
    registry = BUILTINS if op.home is BUILTINS else registry
    # A registry's plans are replaced when a kernel is added.
    scope = weakref.ref(registry), weakref.ref(registry._plans), limits.current.limit
    try:
        outputs, shared = _optimised(op, call.inputs, call.attributes, scope, backend, device)
        if outputs != call.outputs:
            _require_declared_outputs(call, outputs)
        if shared:
            return buffers.using(None, _Runner, call, *shared).run
    except OpError as error:
        raise inside(op, error) from None
    return _passed_on(_lone_block(call), arity, backend, device)


@partial(for_any_size, runs_rules=False)
def _optimised(op: OpDef, specs: Any, attributes: Any, *settings: Any) -> tuple[Any, Any]:
    """Its outputs' specs and what a `_Runner` takes, unless it is one built-in formula."""
    trace = trace_of(op, specs, ExactKey(attributes.items()))
    graph, slots = trace.graph, op.input_slots(len(specs))
    outputs = tuple(graph.specs[name] for name in graph.outputs)
    if [node.outputs for node in graph.nodes] == [graph.outputs] and all(
        _makes_new_arrays(node) and is_internal(node.op.name) for node in graph.nodes
    ):
        return outputs, None
    gather = gatherer([at for at in map(int, graph.inputs) if not slots[at].host])
    return outputs, (gather, *shared_executor(op, trace, len(specs), *settings))


def _require_declared_outputs(call: Call, given: Sequence[Spec]) -> None:
    pairs = zip(given, call.outputs, strict=False)
    if len(given) != len(call.outputs) or any(
        isinstance(spec, TensorSpec) and conflict(spec, declared) for spec, declared in pairs
    ):
        message = f"{call.op.name}: its definition must return {[*call.outputs]}, got {[*given]}"
        raise OpError(message, op=call.op.name, constraint="kernel_result")


def _lone_block(call: Call) -> OneCall:
    graph = traced(call.op, call.inputs, call.attributes)
    (node,) = graph.nodes
    op: Any = node.op
    specs: Any = tuple(graph.specs[name] for name in node.inputs)
    return OneCall(Call(op, specs, node.attributes, call.outputs), node.inputs, graph.constants)


def _passed_on(one: OneCall, arity: int, backend: str, device: Device) -> Runner:
    """Calls that differ only in the constants share a kernel."""
    call = one.call
    launch = _launch_of(call.op, call.inputs, ExactKey(call.attributes.items()), backend, device)
    constants = {name: resident(array, device) for name, array in one.constants.items()}
    return _on_the_callers_arrays(launch, one.operands, constants, arity)


@lru_cache(maxsize=1024)
def _launch_of(
    op: OpDef, specs: tuple[TensorSpec, ...], attributes: Any, backend: str, device: Device
) -> Runner:
    forced = PORTABLE if backend == PORTABLE else None
    call = resolve(op, specs, dict(attributes))
    return make_plan(call, device, BUILTINS, forced, may_grow=True).run


def _makes_new_arrays(node: Node) -> bool:
    """A formula's kernels do. One that covers only some calls has other kernels, which may not."""
    op = node.op
    return isinstance(op, OpDef) and op.formula is not None and not formula_of(op).covers


def _on_the_callers_arrays(
    launch: Runner, operands: Sequence[Any], constants: Mapping[Any, Array], arity: int
) -> Runner:
    """An operand is the key of a constant, or else the position of an input, as text."""
    keys, arrays = list(constants), tuple(constants.values())
    positions = [arity + keys.index(key) if key in constants else int(key) for key in operands]
    if positions == list(range(arity)):
        return launch
    pick = gatherer(positions)
    return lambda inputs, outs: launch(pick((*inputs, *arrays)), outs)


class _Runner:
    def __init__(self, call: Call, gather: Any, executor: SharedExecutor, variables: Any) -> None:
        self._op, self._gather = call.op, gather
        self._executor = executor
        """It is held so that calls at other sizes find it."""
        self._plan = plan = executor.plan_with(gather(call.inputs), dict(variables))
        self._are_new = _are_new(plan)
        self._fused: Runner | None = None
        """If all is fused, the one kernel, which can write straight into the caller's outputs."""
        if self._are_new and [x.outputs for x in plan.steps] == [plan.outputs]:
            _, launch, pick, *_ = plan.steps[0]
            operands = pick({key: key for key in (*plan.inputs, *plan.constants)})
            self._fused = _on_the_callers_arrays(launch, operands, plan.constants, len(call.inputs))

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
            if self._fused:
                return self._fused(inputs, outs)
            plan, runtime, feeds = self._plan, self._plan.runtime, self._gather(inputs)
            results = plan.run(feeds) if runtime.device is CPU else with_one_wait(plan.run, feeds)
        except OpError as error:
            raise inside(self._op, error) from None
        if runtime.device is not CPU:
            results = moved(results, runtime.device)
        if outs is not None:
            return fill(runtime.device.xp, outs, results)
        if self._are_new:
            return tuple(results)
        copy = partial(copy_of_view, runtime.kernel == "cpu")
        return detached(results, (*inputs, *plan.constants.values()), copy)


def _are_new(plan: GraphPlan) -> bool:
    """Whether each output is, or is a plain view of, an array of its own that a formula made."""
    sources: dict[str, str | None] = {}
    for step in plan.steps:
        if _makes_new_arrays(step.node):
            sources.update({name: name for name in step.outputs})
        elif step.node.calls("squeeze", "expand_dims", "reshape"):
            sources[step.outputs[0]] = sources.get(step.node.inputs[0])
    found = [sources.get(name) for name in plan.outputs]
    return None not in found and len(set(found)) == len(found)
