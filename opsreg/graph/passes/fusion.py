"""Joins nodes so that their intermediate values never reach memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from opsreg.core.dtypes import FLOAT32, FLOATS
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, GLOBAL, registered_kernels
from opsreg.core.spec import TensorSpec
from opsreg.graph.fused import Member, fused_formula, with_epilogue
from opsreg.graph.ir import Graph, Node
from opsreg.graph.runtime.context import Runtime

MOST_MEMBERS = 16
"""A longer formula gains little, and would outgrow the registers."""
TAKE_AN_EPILOGUE = ("matmul", "conv")


def fuse_formulas(graph: Graph, runtime: Runtime) -> Graph:
    """A formula joins the one after it if nothing else reads its result."""
    readers = _readers(graph)
    group_of: dict[Node | None, list[Node]] = {}
    groups = []
    for node in reversed(graph.nodes):
        group: list[Node] = []
        if _is_formula(node, graph):
            group = _group_to_join(node, readers[node.outputs[0]], group_of, graph) or group
            group_of[node] = group
        if not group:
            groups.append(group)
        group.append(node)
    nodes = [_fused(g[::-1]) if len(g) > 1 else g[0] for g in reversed(groups)]
    return attrs.evolve(graph, nodes=tuple(nodes))


def fuse_epilogues(graph: Graph, runtime: Runtime) -> Graph:
    """A formula runs on each block of a product or convolution while that is still in cache."""
    readers = _readers(graph)
    replaced: dict[Node, Node | None] = {}
    for head in graph.nodes:
        if not isinstance(head.op, OpDef) or head.op.name not in TAKE_AN_EPILOGUE:
            continue
        result = head.outputs[0]
        tail, *others = readers[result] or [None]
        if others or tail is None or tail in replaced or not _is_formula(tail, graph):
            continue
        if _spec(graph, result).dtype == FLOAT32 and _streams_into(tail, result, graph):
            replaced[head], replaced[tail] = None, _with_epilogue(head, tail)
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(filter(None, nodes)))


def _readers(graph: Graph) -> defaultdict[str, list[Node | None]]:
    """The nodes that read each value, with None for the graph's caller."""
    readers: defaultdict[str, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for name in set(node.inputs):
            readers[name].append(node)
    for name in graph.outputs:
        readers[name].append(None)
    return readers


def _spec(graph: Graph, name: str) -> TensorSpec:
    spec = graph.specs[name]
    assert isinstance(spec, TensorSpec)
    return spec


def _is_formula(node: Node, graph: Graph) -> bool:
    """A formula of one result, all in one float dtype, which no user has given a kernel."""
    op = node.op
    if not isinstance(op, OpDef) or op.formula is None or len(node.outputs) != 1:
        return False
    specs = [graph.specs.get(name) for name in node.inputs + node.outputs]
    dtypes = {spec.dtype if isinstance(spec, TensorSpec) else None for spec in specs}
    is_own = registered_kernels(graph.registry or GLOBAL, op) == registered_kernels(BUILTINS, op)
    return is_own and len(dtypes) == 1 and all(d is not None and d in FLOATS for d in dtypes)


def _group_to_join(
    node: Node,
    readers: Sequence[Node | None],
    group_of: dict[Node | None, list[Node]],
    graph: Graph,
) -> list[Node] | None:
    group = group_of.get(readers[0]) if readers else None
    if group is None or len(group) >= MOST_MEMBERS:
        return None
    fits = all(
        reader and group_of.get(reader) is group and _streams_into(reader, node.outputs[0], graph)
        for reader in readers
    )
    return group if fits else None


def _streams_into(reader: Node, name: str, graph: Graph) -> bool:
    """Whether each element is used once, as far as is known. A broadcast would repeat its work."""
    if any(name == each and _may_align(reader, i) for i, each in enumerate(reader.inputs)):
        return False
    own, whole = _spec(graph, name).shape, _spec(graph, reader.outputs[0]).shape
    padded = (1,) * (len(whole) - len(own)) + own
    return all(dim != 1 or size == 1 for dim, size in zip(padded, whole, strict=False))


def _may_align(node: Node, position: int) -> bool:
    """An op with an alignment fits its other inputs to the first."""
    return isinstance(node.op, OpDef) and node.op.align is not None and position > 0


def _fused(group: Sequence[Node], first: str | None = None) -> Node:
    """One node for a group, whose inputs start with `first` if that is given."""
    inner = [node.outputs[0] for node in group]
    keys = [
        [(name, (node, i) if _may_align(node, i) else None) for i, name in enumerate(node.inputs)]
        for node in group
    ]
    given = [key for each in keys for key in each if key[0] not in inner]
    inputs = sorted(dict.fromkeys(given), key=lambda key: key[0] != first)
    places = {key: i for i, key in enumerate([*inputs, *((name, None) for name in inner)])}
    members = tuple(
        _member(node, map(places.__getitem__, each)) for node, each in zip(group, keys, strict=True)
    )
    op = fused_formula(members, len(inputs))
    attributes = {each.name: each.default for each in op.attributes}
    return Node(op, tuple(name for name, _ in inputs), group[-1].outputs, attributes, _name(group))


def _with_epilogue(head: Node, tail: Node) -> Node:
    formula = _fused([tail], first=head.outputs[0])
    fused = with_epilogue(_member(head, range(len(head.inputs))), formula.op)
    return Node(fused, head.inputs + formula.inputs[1:], tail.outputs, {}, _name([head, tail]))


def _member(node: Node, operands: Iterable[int]) -> Member:
    assert isinstance(node.op, OpDef)
    return Member(node.op, tuple(node.attributes.items()), tuple(operands))


def _name(nodes: Sequence[Node]) -> str:
    return " + ".join(dict.fromkeys(node.name for node in nodes))
