"""One optimised graph for all the calls of a definition that differ only in sizes and numbers."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import attrs

from opsreg.core import buffers
from opsreg.core.any_size import applied, current, pinned, refuse_recording
from opsreg.core.attributes import ExactKey
from opsreg.core.caches import Opaque
from opsreg.core.dtypes import FLOAT64, FLOATS, Array
from opsreg.core.kernel import Device
from opsreg.core.limits import LARGEST_BYTES
from opsreg.core.locks import Lock
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import Registry, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.formula.tracing import formula_of
from opsreg.graph.definitions.tape import Trace, frozen_array
from opsreg.graph.fused import Member, with_scalar_inputs
from opsreg.graph.ir import Graph, Identity, Node
from opsreg.graph.passes import PASSES, optimized
from opsreg.graph.passes.definitions import Flattened
from opsreg.graph.runtime.context import Runtime, constant_key
from opsreg.graph.runtime.placement import data_inputs
from opsreg.graph.runtime.plan import GraphPlan, Planner


class SharedGraph(Opaque):
    """A graph that declares every rank and dtype, after the passes."""

    def __init__(self, graph: Graph, variables: Collection[str], runtime: Runtime) -> None:
        self.graph = optimized(graph, [graph.specs[name] for name in graph.inputs], runtime)
        self.runtime = runtime
        self._planner = Planner(self.graph, variables, runtime)
        self._planning = Lock()

    def plan_with(self, specs: Sequence[TensorSpec], variables: Mapping[str, Array]) -> GraphPlan:
        """A plan for the first inputs, in which the others are constants."""
        # A planner remembers what it was given, which must not be symbols.
        planner = (
            Planner(self.graph, variables, self.runtime) if current.recording else self._planner
        )
        with self._planning:
            plan = planner.plan_for([*specs, *variables.values()], variables)
        plan.inputs = plan.inputs[: len(specs)]
        return plan


_graphs: weakref.WeakValueDictionary[Any, SharedGraph] = weakref.WeakValueDictionary()
"""Each lasts as long as a call's plan that uses it."""


def shared_graph(
    op: OpDef, trace: Trace, arity: int, scope: Any, backend: str, device: Device
) -> tuple[SharedGraph, tuple[tuple[str, Array], ...]]:
    """Its graph has the trace's inputs, and then the variables, whose values come with it."""
    trace, registry = _with_host_variables(trace, op.input_slots(arity)), scope[0]()
    flat, first_numbers = Flattened(registry), op.memo.setdefault(_for_any_numbers, {})
    outputs = flat.add(trace, "", [*map(str, range(arity))])
    flat.nodes = [_for_any_numbers(node, flat, first_numbers) for node in flat.nodes]
    graph, variables = _for_any_sizes(flat.graph(trace.graph.inputs, outputs), flat.variables)
    key = (
        (scope, backend, device, graph.outputs),
        tuple((name, graph.specs[name]) for name in graph.inputs),
        tuple((name, applied(constant_key, x, guard=True)) for name, x in graph.constants.items()),
        tuple(
            (_identity(x.op), x.inputs, x.outputs, ExactKey(x.attributes.values()))
            for x in graph.nodes
        ),
    )
    if (shared := _graphs.get(key)) is None:
        refuse_recording()
        runtime = Runtime(device, registry, LARGEST_BYTES, tuple(PASSES), kernel=backend)
        shared = _graphs[key] = buffers.using(None, SharedGraph, graph, set(variables), runtime)
    return shared, tuple(variables.items())


def _with_host_variables(trace: Trace, slots: Sequence[Input]) -> Trace:
    """A primitive's gradient rule has its host inputs as values. A plan takes them as constants."""
    graph: Any = trace.graph
    host = {name: graph.specs[name].value for name in graph.inputs if slots[int(name)].host}
    inputs = tuple(name for name in graph.inputs if name not in host)
    graph = attrs.evolve(graph, inputs=inputs, constants={**graph.constants, **host})
    return Trace(graph, trace.variables.union(host))


def _identity(op: Any) -> Any:
    """A key must not hold an op, whose registry holds the graph. The graph holds the op."""
    return op if isinstance(op, Identity) else id(op)


def _for_any_numbers(node: Node, flat: Flattened, first_numbers: dict[str, Any]) -> Node:
    """A formula takes its float attributes as variables, once they differ from its first ones."""
    op: Any = node.op
    names = formula_of(op).scalars if _may_take_scalars(node, flat.specs, flat.registry) else ()
    numbers, site = [node.attributes[name] for name in names], node.outputs[0]
    if site not in first_numbers and numbers:
        first_numbers[site] = pinned(numbers)
    if not numbers or numbers == first_numbers[site]:
        return attrs.evolve(node, attributes=dict(pinned([*node.attributes.items()])))
    scalars = [f"{site}/{name}" for name in names]
    for name, number in zip(scalars, numbers, strict=True):
        flat.constants[name] = applied(frozen_array, number, FLOAT64)
        flat.specs[name] = TensorSpec((), FLOAT64)
    flat.variables.update(scalars)
    fixed = pinned([*{**node.attributes, **dict.fromkeys(names, 1.0)}.items()])
    dtypes = (tuple(flat.specs[x].dtype for x in each) for each in (node.inputs, node.outputs))
    general = with_scalar_inputs(Member(op, tuple(fixed), (), *dtypes))
    return Node(general, (*node.inputs, *scalars), node.outputs, {}, node.name)


def _for_any_sizes(graph: Graph, varying: set[str]) -> tuple[Graph, dict[str, Array]]:
    """With the variables as further inputs. The passes need to know only which sizes are 1."""
    inputs, varying = graph.inputs, varying - _attention_scales(graph)
    variables = {name: x for name, x in graph.constants.items() if name in varying}
    graph = graph.between([*inputs, *variables], graph.outputs)
    data, specs = data_inputs(graph).union(inputs), cast(dict[str, Any], dict(graph.specs))
    for name in graph.inputs:  # the length of a shape is a rank
        shape = [None if name in data and n != 1 else int(n) for n in specs[name].shape]
        specs[name] = TensorSpec(shape, specs[name].dtype)
    return attrs.evolve(graph, specs=specs), variables


def _may_take_scalars(node: Node, specs: Mapping[str, Any], registry: Registry) -> bool:
    """Whether it is a plain formula of floats, whose attributes reach only its arithmetic."""
    op = node.op
    if not isinstance(op, OpDef) or op.formula is None or op.align or op.has_own_rules:
        return False
    formula = formula_of(op)
    dtypes = [getattr(specs[name], "dtype", bool) for name in node.inputs + node.outputs]
    return (
        not (formula.covers or formula.has_own_kernel or has_added_kernels(registry, op))
        and all(dtype in FLOATS for dtype in dtypes)
        and all(node.attributes[name] is not None for name in formula.scalars)
    )


def _attention_scales(graph: Graph) -> set[str]:
    """`fuse_attention` needs their values, so they stay constants."""
    if not any(node.calls("_softmax") for node in graph.nodes):
        return set()
    products = {node.outputs[0] for node in graph.nodes if node.calls("matmul")}
    scalings = (x for x in graph.nodes if x.calls("multiply", "divide"))
    return {name for x in scalings if products.intersection(x.inputs) for name in x.inputs}
