"""Walks over ONNX protos: subgraphs, the order of nodes, and the attributes of a function call."""

import graphlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from opsreg.core.errors import OpError, suggestion
from opsreg.onnx.package import onnx


def label(node: onnx.NodeProto) -> str:
    """What to call a node: its name, or else its first output's."""
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {name for node in graph.node for name in node.output}
    names.update(value.name for value in graph.input)
    names.update(tensor.name for tensor in graph.initializer)
    return names | {tensor.values.name for tensor in graph.sparse_initializer}


def captured_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph takes from the graphs around it."""
    used = [name for node in graph.node for name in names_read(node)]
    defined = defined_names(graph)
    used += [value.name for value in graph.output if value.name]
    return [name for name in dict.fromkeys(used) if name not in defined]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs capture."""
    captured = (name for graph in subgraphs(node) for name in captured_names(graph))
    return [name for name in (*node.input, *captured) if name]


def in_order(nodes: Sequence[onnx.NodeProto], given: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes, each after those that it needs. An order that is right already is kept."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise OpError(f"node {label(node)!r}: the name {name!r} is given to two values")
            producers[name] = position
    before: dict[int, list[int]] = {position: [] for position in range(len(nodes))}
    for position, node in enumerate(nodes):
        for name in names_read(node):
            if name in producers:
                before[position].append(producers[name])
            elif name not in given:
                hint = suggestion(name, map(str, [*given, *producers][:5000]))
                raise OpError(f"node {label(node)!r}: nothing defines its input {name!r}.{hint}")
    if all(earlier < i for i, needed in before.items() for earlier in needed):
        return list(nodes)
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        cycle = [repr(label(nodes[i])) for i in error.args[1][:10]]
        raise OpError(f"the nodes {' -> '.join(cycle)} form a cycle") from None


def copy_of(node: onnx.NodeProto) -> onnx.NodeProto:
    """A copy that does not keep the whole model's memory alive."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A node of a function's body, with the call's attributes where it refers to them."""
    if not any(
        each.ref_attr_name or each.type == onnx.AttributeProto.GRAPH for each in node.attribute
    ):
        return node
    result = copy_of(node)
    for inner in list(all_nodes([result])):
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            name, argument = attribute.name, arguments.get(attribute.ref_attr_name)
            if argument is None:
                inner.attribute.remove(attribute)
            else:
                attribute.CopyFrom(argument)
                attribute.name = name
    return result
