"""The kernels of a definition: its graph, fused and planned as in a Session."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from opsreg.core import buffers, limits
from opsreg.core.any_size import effect, for_any_size, weakly_held
from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import CPU, PORTABLE, Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry, cached_with_op, has_added_kernels
from opsreg.core.spec import TensorSpec, shared_spec
from opsreg.dispatch.memory import detached
from opsreg.dispatch.plan import copy_of_view, make_plan
from opsreg.formula.tracing import formula_of
from opsreg.graph.definitions.one_call import OneCall, one_call
from opsreg.graph.definitions.sharing import SharedGraph, shared_graph
from opsreg.graph.definitions.tracing import inside, trace_of
from opsreg.graph.fused import WithEpilogue
from opsreg.graph.ir import Graph, Node, Spec, conflict
from opsreg.graph.runtime.placement import moved, resident, with_one_wait
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.steps import gatherer
from opsreg.graph.runtime.stretches import is_own


def definition_kernel(backend: str, registry: Registry) -> Kernel:
    """A portable one runs no tuned kernel of opsreg's. Any other lets each step choose its best."""
    devices = ("cpu", "cuda") if backend == PORTABLE else (backend,)
    return Kernel(backend, devices, partial(_bind, backend, registry), takes_symbols=True)


def _bind(backend: str, registry: Registry, call: Call, device: Device) -> Runner:
    op = call.op
    if one := one_call(op, call.inputs, call.attributes):
        constants = {name: resident(array, device) for name, array in one.constants.items()}
        return _passed_on(one._replace(constants=constants), len(call.inputs), backend, device)
    registry = BUILTINS if op.home is BUILTINS else registry
    # A registry's plans are replaced when a kernel is added.
    scope = weakref.ref(registry), weakref.ref(registry._plans), limits.current.limit
    try:
        found = _optimised(op, call.inputs, call.attributes, scope, backend, device)
        if found.outputs != call.outputs:
            _require_declared_outputs(call, found.outputs)
        if found.is_one_formula:
            return _OneFormula(call, found, backend).run
        return buffers.using(None, _Steps, call, found).run
    except OpError as error:
        raise inside(op, error) from None


class _Optimised(NamedTuple):
    outputs: tuple[Any, ...]
    shared: SharedGraph
    variables: tuple[tuple[str, Array], ...]
    gather: Callable[[Any], Sequence[Any]]
    """Picks the graph's first inputs from the call's."""
    is_one_formula: bool


@partial(for_any_size, runs_rules=False)
def _optimised(op: OpDef, specs: Any, attributes: Any, *settings: Any) -> _Optimised:
    trace = trace_of(op, specs, ExactKey(attributes.items()))
    graph, slots = trace.graph, op.input_slots(len(specs))
    outputs = tuple(graph.specs[name] for name in graph.outputs)
    gather = gatherer([at for at in map(int, graph.inputs) if not slots[at].host])
    shared, variables = shared_graph(op, trace, len(specs), *settings)
    is_one_formula = _is_one_formula(shared.graph)
    return _Optimised(outputs, weakly_held(shared), variables, gather, is_one_formula)


def _is_one_formula(graph: Graph) -> bool:
    if [node.outputs for node in graph.nodes] != [graph.outputs]:
        return False
    (node,), registry = graph.nodes, graph.registry or BUILTINS
    return _makes_new_arrays(node) and not has_added_kernels(registry, cast(OpDef, node.op))


def _require_declared_outputs(call: Call, given: Sequence[Spec]) -> None:
    pairs = zip(given, call.outputs, strict=False)
    if len(given) != len(call.outputs) or any(
        isinstance(spec, TensorSpec) and conflict(spec, declared) for spec, declared in pairs
    ):
        message = f"{call.op.name}: its definition must return {[*call.outputs]}, got {[*given]}"
        raise OpError(message, op=call.op.name, constraint="kernel_result")


def _passed_on(one: OneCall, arity: int, backend: str, device: Device) -> Runner:
    """The inner call's kernel, on the arrays of the outer one. The constants are on the device."""
    call, keys, arrays = one.call, list(one.constants), tuple(one.constants.values())
    attributes = ExactKey(call.attributes.items())
    launch = _launch_of(call.op, call.inputs, attributes, call.outputs, backend, device)
    positions = [arity + keys.index(key) if key in keys else int(key) for key in one.operands]
    if positions == list(range(arity)):
        return launch
    pick = gatherer(positions)
    return lambda inputs, outs: launch(pick((*inputs, *arrays)), outs)


@cached_with_op
def _launch_of(
    op: OpDef, inputs: Any, attributes: Any, outputs: Any, backend: str, device: Device
) -> Runner:
    """Calls that differ only in their constants share a kernel."""
    call = Call(op, inputs, dict(attributes), outputs)
    forced = PORTABLE if backend == PORTABLE else None
    return make_plan(call, device, BUILTINS, forced, may_grow=True).run


def _makes_new_arrays(node: Node) -> bool:
    """A formula's kernels do. One that covers only some calls has other kernels, which may not."""
    op = node.op
    return isinstance(op, OpDef) and op.formula is not None and not formula_of(op).covers


class _OneFormula:
    """It needs no plan, and can write straight into the caller's outputs."""

    def __init__(self, call: Call, found: _Optimised, backend: str) -> None:
        self._shared = shared = found.shared
        """It is held so that calls at other sizes find it."""
        (node,), runtime = shared.graph.nodes, shared.runtime
        known = {**shared.graph.constants, **dict(found.variables)}
        constants = {name: runtime.uploaded(known[name]) for name in node.inputs if name in known}
        specs = {name: shared_spec(known[name].shape, known[name].dtype) for name in constants}
        inputs = tuple([specs.get(name) or call.inputs[int(name)] for name in node.inputs])
        own = Call(cast(OpDef, node.op), inputs, node.attributes, found.outputs)
        one = OneCall(own, node.inputs, constants)
        self._launch = _passed_on(one, len(call.inputs), backend, runtime.device)

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        return self._launch(inputs, outs)


class _Steps:
    def __init__(self, call: Call, found: _Optimised) -> None:
        self._op, self._gather = call.op, found.gather
        self._shared = found.shared
        """It is held so that calls at other sizes find it."""
        self._plan = found.shared.plan_with(found.gather(call.inputs), dict(found.variables))
        self._are_new = _are_new(self._plan)

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        try:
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
        return tuple(effect(detached, results, (*inputs, *plan.constants.values()), copy))


def _are_new(plan: GraphPlan) -> bool:
    """Whether each output is, or is a plain view of, an array of its own that a step made."""
    sources: dict[str, str | None] = {}
    registry = plan.runtime.registry or BUILTINS
    for step in plan.steps:
        op = step.node.op
        is_product = step.node.calls("matmul", "conv") or isinstance(op, WithEpilogue)
        if _makes_new_arrays(step.node) or (is_product and is_own(op, registry)):
            sources.update({name: name for name in step.outputs})
        elif step.node.calls("squeeze", "expand_dims", "reshape", "transpose"):
            sources[step.outputs[0]] = sources.get(step.node.inputs[0])
    found = [sources.get(name) for name in plan.outputs]
    return None not in found and len(set(found)) == len(found)
