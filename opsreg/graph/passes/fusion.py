"""Joins nodes so that their intermediate values never reach memory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opsreg.core.dtypes import FLOAT32, NUMBERS, DType
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.formula.specialising import is_covered
from opsreg.formula.tracing import formula_of
from opsreg.graph.fused import Joined, Member, Number, WithEpilogue, fused_formula, joined_op
from opsreg.graph.ir import Graph, Node
from opsreg.graph.passes.groups import grouped, joins_in, may_align, reduces
from opsreg.graph.passes.views import with_axes_kept
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.placement import reads_only_shapes

TAKE_AN_EPILOGUE = (
    *("matmul", "matmul_low_bit", "matmul_integer"),
    *("conv", "conv_transpose", "conv_integer"),
)

Readers: TypeAlias = Mapping[str, Sequence[Node | None]]
"""The nodes that read each value, with None for the graph's caller."""


def fuse_formulas(graph: Graph, runtime: Runtime) -> Graph:
    """Formulas and reductions that feed each other become one node, which may have many outputs."""
    graph = with_axes_kept(graph, fusable_nodes(graph))
    joins = joins_in(graph) if "fuse_joins" in runtime.passes else []
    fusable, readers = fusable_nodes(graph).difference(*joins), readers_of(graph)
    # In the graph's order, a lone node's results need no rearranging.
    places = {name: place for place, name in enumerate(graph.outputs)}

    def as_one(group: list[Node]) -> Node:
        inside = set(group)
        names = [name for node in group for name in node.outputs]
        outputs = [name for name in names if not inside.issuperset(readers[name])] or names
        is_whole = len(group) == 1 and (outputs == names or group[0] not in fusable)
        outputs = sorted(outputs, key=lambda name: places.get(name, -1))
        return group[0] if is_whole else fused_node(group, outputs, graph)

    return attrs.evolve(graph, nodes=tuple(map(as_one, grouped(graph, fusable))))


def fuse_epilogues(graph: Graph, runtime: Runtime) -> Graph:
    """A formula runs on each block of a product or convolution while that is still in cache."""
    readers = readers_of(graph)
    replaced: dict[Node, Node | None] = {}
    for head in graph.nodes:
        if not isinstance(head.op, OpDef) or head.op.name not in TAKE_AN_EPILOGUE:
            continue
        tail, *others = readers[head.outputs[0]] or [None]
        if others or tail is None or tail in replaced or not _is_formula(tail, graph):
            continue
        if _is_epilogue(tail, head.outputs[0], graph):
            formula = fused_node([tail], tail.outputs, graph, first=head.outputs[0])
            replaced |= {head: None, tail: joined_node(WithEpilogue, [head, formula], tail.outputs)}
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(filter(None, nodes)))


def readers_of(graph: Graph) -> Readers:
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


def fusable_nodes(graph: Graph) -> set[Node]:
    """Arithmetic on shapes is left out, since a plan works it out beforehand."""
    from_shapes = set(graph.constants)
    fusable = set()
    for node in graph.nodes:
        is_known = reads_only_shapes(node.op) or from_shapes.issuperset(filter(None, node.inputs))
        if is_known and not getattr(node.op, "random", False):
            from_shapes.update(node.outputs)
        if _is_formula(node, graph) and (not is_known or _spec(graph, node.outputs[0]).rank > 1):
            fusable.add(node)
    return fusable


def _is_formula(node: Node, graph: Graph) -> bool:
    """Whether its formula is how it would run anyway."""
    op = node.op
    if not isinstance(op, OpDef) or op.formula is None:
        return False
    specs = [graph.specs.get(name) for name in node.inputs + node.outputs]
    known = tuple(x for x in specs if isinstance(x, TensorSpec) and x.dtype in NUMBERS)
    if len(known) < len(specs) or formula_of(op).has_own_kernel:
        return False
    call = Call(op, known[: len(node.inputs)], node.attributes, known[len(node.inputs) :])
    return is_covered(call) and not has_added_kernels(graph.registry or GLOBAL, op)


def _is_epilogue(tail: Node, name: str, graph: Graph) -> bool:
    """Whether it uses each element once, as far as is known, and gives one in its place."""
    if len(tail.outputs) > 1 or reduces(tail):
        return False
    if any(name == each and may_align(tail, i) for i, each in enumerate(tail.inputs)):
        return False
    own, whole = _spec(graph, name), _spec(graph, tail.outputs[0])
    padded = (1,) * (whole.rank - own.rank) + own.shape
    is_repeated = any(dim == 1 != size for dim, size in zip(padded, whole.shape, strict=False))
    return (own.dtype == whole.dtype == FLOAT32 or own.dtype == "int32") and not is_repeated


def _number(node: Node, position: int, graph: Graph) -> Number | None:
    """The operand as an attribute, if it is a constant that one can hold."""
    constant = graph.constants.get(node.inputs[position])
    if constant is None or constant.ndim or may_align(node, position):
        return None
    value = float(constant)
    is_exact = value == constant.item() and (value != 0 or math.copysign(1, value) > 0)
    has_arrays = not graph.constants.keys() >= set(node.inputs)
    return Number(value, constant.dtype) if is_exact and has_arrays else None


def fused_node(
    group: Sequence[Node], outputs: Sequence[str], graph: Graph, first: str | None = None
) -> Node:
    """One node for a group, whose inputs start with `first` if that is given."""
    inner = [name for node in group for name in node.outputs]
    keys = [
        [
            _number(node, i, graph) or (name, (node, i) if may_align(node, i) else None)
            for i, name in enumerate(node.inputs)
        ]
        for node in group
    ]
    given = [key for each in keys for key in each if type(key) is tuple and key[0] not in inner]
    inputs = sorted(dict.fromkeys(given), key=lambda key: key[0] != first)
    places = {key: i for i, key in enumerate([*inputs, *((name, None) for name in inner)])}
    members = tuple(
        _member(node, [key if isinstance(key, Number) else places[key] for key in each])._replace(
            input_dtypes=_dtypes(node.inputs, graph), output_dtypes=_dtypes(node.outputs, graph)
        )
        for node, each in zip(group, keys, strict=True)
    )
    op = fused_formula(members, len(inputs), tuple(map(inner.index, outputs)))
    attributes = {each.name: each.default for each in op.attributes}
    return Node(
        op, tuple(str(name) for name, _ in inputs), tuple(outputs), attributes, _joined_name(group)
    )


def _dtypes(names: Sequence[str], graph: Graph) -> tuple[DType, ...]:
    return tuple(_spec(graph, name).dtype for name in names)


def joined_node(
    kind: type[Joined], nodes: Sequence[Node], outputs: Sequence[str], **fields: Any
) -> Node:
    """One node that takes, in order, what these read from outside."""
    inner = {name: at for at, name in enumerate(y for node in nodes for y in node.outputs)}
    inputs = tuple(name for node in nodes for name in node.inputs if name not in inner)
    arity, positions = len(inputs), itertools.count()
    members = tuple(
        _member(node, [arity + inner[x] if x in inner else next(positions) for x in node.inputs])
        for node in nodes
    )
    op = joined_op(members, kind, arity, tuple(map(inner.get, outputs)), tuple(fields.items()))
    return Node(op, inputs, tuple(outputs), {}, _joined_name(nodes))


def _member(node: Node, operands: Iterable[int | Number]) -> Member:
    assert isinstance(node.op, OpDef)
    return Member(node.op, tuple(node.attributes.items()), tuple(operands))


def _joined_name(nodes: Sequence[Node]) -> str:
    return " + ".join(dict.fromkeys(node.name for node in nodes))
