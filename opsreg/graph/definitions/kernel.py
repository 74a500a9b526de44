"""The kernels of a definition: its graph, fused and planned as in a Session."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from opsreg.core.any_size import for_any_size
from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry, is_internal
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.memory import detached
from opsreg.dispatch.plan import copy_of_view, make_plan
from opsreg.dispatch.validation import resolve
from opsreg.formula.tracing import formula_of
from opsreg.graph.definitions.one_call import OneCall, one_call
from opsreg.graph.definitions.sharing import shared_executor
from opsreg.graph.definitions.tracing import inside, traced
from opsreg.graph.ir import Graph, Node
from opsreg.graph.passes.patterns import is_builtin
from opsreg.graph.runtime.placement import moved, resident
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.tasks import gatherer

_VIEWS = ("squeeze", "expand_dims", "reshape")


def definition_kernel(backend: str, registry: Registry) -> Kernel:
    """A portable one runs no tuned kernel of opsreg's. Any other lets each step choose its best."""
    devices = ("cpu", "cuda") if backend == PORTABLE else (backend,)
    return Kernel(backend, devices, partial(_bind, backend, registry))


def _bind(backend: str, registry: Registry, call: Call, device: Device) -> Runner:
    specs, arity = (*call.inputs, *call.outputs), len(call.inputs)
    if one := one_call(call.op, call.inputs, call.attributes):
        return _passed_on(one, arity, backend, device)
    inputs, is_lone = _outline(call.op, specs, call.attributes, arity)
    if is_lone:
        return _passed_on(_lone_block(call), arity, backend, device)
    registry = BUILTINS if call.op.home is BUILTINS else registry
    return _Runner(call.op, inputs, partial(shared_executor, call, registry, backend), device).run


@partial(for_any_size, runs_rules=False)
def _outline(op: OpDef, specs: Any, attributes: Any, arity: int) -> tuple[Sequence[int], bool]:
    """Which inputs its graph reads, and whether that is one built-in formula."""
    graph = traced(op, specs[:arity], attributes)
    _require_declared_outputs(Call(op, specs[:arity], attributes, specs[arity:]), graph)
    is_lone = [node.outputs for node in graph.nodes] == [graph.outputs] and all(
        _makes_new_arrays(node) and is_internal(node.op.name) for node in graph.nodes
    )
    slots = op.input_slots(arity)
    return tuple(at for at in map(int, graph.inputs) if not slots[at].host), is_lone


def _require_declared_outputs(call: Call, graph: Graph) -> None:
    given = [graph.specs[name] for name in graph.outputs]
    if len(given) != len(call.outputs) or any(
        isinstance(spec, TensorSpec)
        and (spec.dtype != declared.dtype or shapes_differ(spec.shape, declared.shape))
        for spec, declared in zip(given, call.outputs, strict=True)
    ):
        message = f"{call.op.name}: its definition must return {list(call.outputs)}, got {given}"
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
    def __init__(
        self, op: OpDef, inputs: Sequence[int], share: Callable[..., Any], device: Device
    ) -> None:
        self._op = op
        self._share = share
        self._device = device
        self._gather = gatherer(inputs)
        self._launch: Runner | None = None

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
            if self._launch is None:
                self._launch = self._planned(inputs)
            return self._launch(inputs, outs)
        except OpError as error:
            raise inside(self._op, error) from None

    def _planned(self, inputs: Sequence[Array]) -> Runner:
        # The executor is held, so that calls at other sizes find it. The trace is let go.
        shared = self._share(self._device)
        self._executor, variables = shared
        self._share = lambda _: shared
        plan = self._executor.plan_with(self._gather(inputs), variables)
        if not (are_new := _are_new(plan)) or [x.outputs for x in plan.steps] != [plan.outputs]:
            return partial(self._run_plan, plan, are_new)
        # All is fused, so the one kernel can write straight into the caller's outputs.
        _, launch, gather, *_ = plan.steps[0]
        operands = gather({key: key for key in (*plan.inputs, *plan.constants)})
        return _on_the_callers_arrays(launch, operands, plan.constants, len(inputs))

    def _run_plan(
        self, plan: GraphPlan, are_new: bool, inputs: Sequence[Array], outs: Sequence[Array] | None
    ) -> tuple[Array, ...]:
        results = plan.run(self._gather(inputs))
        if self._device is not CPU:
            results = moved(results, self._device)
        if outs is not None:
            return fill(self._device.xp, outs, results)
        if are_new:
            return tuple(results)
        copy = partial(copy_of_view, plan.runtime.kernel == "cpu")
        return detached(results, (*inputs, *plan.constants.values()), copy)


def _are_new(plan: GraphPlan) -> bool:
    """Whether each output is, or is a plain view of, an array of its own that a formula made."""
    sources: dict[str, str | None] = {}
    for step in plan.steps:
        if _makes_new_arrays(step.node):
            sources.update({name: name for name in step.outputs})
        elif any(is_builtin(step.node, view) for view in _VIEWS):
            sources[step.outputs[0]] = sources.get(step.node.inputs[0])
    found = [sources.get(name) for name in plan.outputs]
    return None not in found and len(set(found)) == len(found)
