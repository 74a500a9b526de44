"""Chooses which formulas to fuse, such that no path leaves a group and comes back into it."""

import graphlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.formula.tracing import formula_of
from opsreg.graph.ir import Graph, Node

MOST_MEMBERS = 64
MOST_ARRAYS = 20
"""A group with more gains little, and would outgrow the registers."""
MOST_UNCUT_MEMBERS = 192
"""For a group that a cut would only give more arrays, as it does a gradient with its forward."""
MOST_UNCUT_REDUCTIONS = 6
"""Each takes temporaries, of which a compiled kernel can have only so many."""


def may_align(node: Node, position: int) -> bool:
    """An op with an alignment views its other inputs in a new shape, to fit them to the first."""
    op = node.op
    return isinstance(op, OpDef) and bool(op.align) and 0 < position < len(op.inputs) - op.upstream


def reduces(node: Node) -> bool:
    assert isinstance(node.op, OpDef)
    return any(root.reduces for root in formula_of(node.op).trace(node.attributes))


def widens(node: Node, graph: Graph) -> bool:
    """Whether it turns bytes into something larger. If they are stored anyway, that can wait."""
    if not node.calls("cast"):
        return False
    x, y = (getattr(graph.specs.get(n[0]), "dtype", None) for n in (node.inputs, node.outputs))
    return x is not None and y is not None and x.itemsize == 1 < y.itemsize


def joins_in(graph: Graph) -> list[list[Node]]:
    """Each concat of a few parts, and each running sum of the gradients of one value's slices."""
    uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    concats, sums, fed = [], dict[str, list[Node]](), set(graph.inputs)
    for node in (x for x in graph.nodes if x.calls("concat", "strided_slice_bp", "add")):
        op: Any = node.op
        specs: list[Any] = [graph.specs.get(name) for name in (*node.inputs, *node.outputs) if name]
        if {*map(type, specs)} != {TensorSpec} or has_added_kernels(graph.registry or GLOBAL, op):
            continue
        # A feed may be a cache that grows, and the formulas would be planned for each length.
        if op.name == "concat" and len(node.inputs) <= MOST_ARRAYS and fed.isdisjoint(node.inputs):
            concats.append([node])
        elif op.name == "strided_slice_bp" and specs[-2].dtype == specs[-1].dtype:
            sums[node.outputs[0]] = [node]
        elif op.name == "add" and all(name in sums and uses[name] == 1 for name in node.inputs):
            earlier, (term, *more) = (sums[name] for name in node.inputs)
            would_round_twice = len(earlier) > 1 and specs[-1].dtype.itemsize == 2
            if earlier[0].inputs[0] == term.inputs[0] and not (more or would_round_twice):
                sums[node.outputs[0]] = [*sums.pop(node.inputs[0]), term, node]
    return [*concats, *(nodes for nodes in sums.values() if len(nodes) > 1)]


def grouped(graph: Graph, fusable: Collection[Node]) -> list[list[Node]]:
    """Every node, alone or in a group, with each group after those that it reads."""
    grouping = _Grouping(graph, fusable)
    grouping.join_equally_deep()
    grouping.join_sole_readers()
    members = defaultdict(list)
    for node in graph.nodes:
        members[grouping.leader(node)].append(node)
    parts = [
        part
        for group in members.values()
        for part in ([group] if grouping.is_best_whole(group) else _cut(group, graph))
    ]
    return _in_order(parts, graph)


class _Grouping:
    def __init__(self, graph: Graph, fusable: Collection[Node]) -> None:
        self._graph, self._fusable = graph, fusable
        self._leaders: dict[Node, Node] = {}
        self._depth: dict[Node, int] = {}
        """How many times data must pass through memory on the longest way to a node."""
        self._readers: dict[Node, list[tuple[Node, bool]]] = defaultdict(list)
        """With whether each could take the value straight from a register."""
        self._uses = Counter([*graph.outputs, *(n for node in graph.nodes for n in node.inputs)])
        producers: dict[str, tuple[Node, int]] = {}
        stored = {name for node in graph.nodes if node not in fusable for name in node.inputs}
        for node in graph.nodes:
            self._depth[node] = 0
            for position, name in enumerate(node.inputs):
                if name in producers:
                    source, output = producers[name]
                    is_direct = source in fusable and node in fusable
                    is_direct &= not may_align(node, position) and not may_align(source, output)
                    is_direct &= not (name in stored and widens(node, graph))
                    self._readers[source].append((node, is_direct))
                    depth = self._depth[source] + (not is_direct)
                    self._depth[node] = max(self._depth[node], depth)
            producers.update((name, (node, i)) for i, name in enumerate(node.outputs))

    def leader(self, node: Node) -> Node:
        path = []
        while node in self._leaders:
            path.append(node)
            node = self._leaders[node]
        self._leaders.update(dict.fromkeys(path, node))
        return node

    def _join(self, node: Node, other: Node) -> None:
        if self.leader(node) is not self.leader(other):
            self._leaders[self.leader(node)] = self.leader(other)

    def join_equally_deep(self) -> None:
        """A formula joins its readers. Reductions of one value join, as do readers of one slice."""
        first: dict[tuple[str, int], Node] = {}
        slices = {x.outputs[0] for x in self._graph.nodes if x.calls("strided_slice")}
        for node in filter(self._fusable.__contains__, self._graph.nodes):
            for reader, _ in self._readers[node]:
                if self._depth[reader] == self._depth[node]:
                    self._join(node, reader)
            for name in node.inputs[:1] if reduces(node) else slices.intersection(node.inputs):
                self._join(node, first.setdefault((name, self._depth[node]), node))

    def join_sole_readers(self) -> None:
        """A group that only one other group reads can wait for it."""
        groups = defaultdict(list)
        for node in filter(self._fusable.__contains__, self._graph.nodes):
            groups[self.leader(node)].append(node)
        for leader in sorted(groups, key=self._depth.__getitem__, reverse=True):
            outside = {
                (self.leader(reader), is_direct)
                for node in groups[leader]
                for reader, is_direct in self._readers[node]
                if self.leader(reader) is not leader
            }
            for reader, is_direct in outside if len(outside) == 1 else ():
                if is_direct:
                    self._join(leader, reader)

    def is_best_whole(self, group: Sequence[Node]) -> bool:
        """Whether few arrays enter and leave it.

        Values that outgrow the registers then cost a vector each on the stack, where a cut would
        cost a whole array each.
        """
        if len(group) == 1 or len(group) > MOST_UNCUT_MEMBERS:
            return len(group) == 1
        made = {name for node in group for name in node.outputs}
        read = Counter(name for node in group for name in _arrays_read(node, self._graph))
        arrays = len(read.keys() - made) + sum(self._uses[name] > read[name] for name in made)
        return arrays <= MOST_ARRAYS and sum(map(reduces, group)) <= MOST_UNCUT_REDUCTIONS


def _arrays_read(node: Node, graph: Graph) -> Iterator[str]:
    """A constant number becomes an attribute."""
    return (n for n in node.inputs if n not in graph.constants or graph.constants[n].ndim)


def _cut(group: list[Node], graph: Graph) -> Iterator[list[Node]]:
    """Into consecutive parts that keep the limits."""
    last_reader = {name: node for node in group for name in node.inputs}
    read = {*last_reader, *graph.outputs}
    part: list[Node] = []
    inputs, pending, made = set[str](), set[str](), set[str]()
    for node in group:
        if len(part) >= MOST_MEMBERS or len(inputs) + len(pending) >= MOST_ARRAYS:
            yield part
            part, inputs, pending, made = [], set(), set(), set()
        part.append(node)
        inputs.update(name for name in _arrays_read(node, graph) if name not in made)
        pending.difference_update(name for name in node.inputs if last_reader[name] is node)
        pending.update(name for name in node.outputs if name in read)
        made.update(node.outputs)
    yield part


def _in_order(groups: Sequence[list[Node]], graph: Graph) -> list[list[Node]]:
    """As near to the graph's own order as the groups allow."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    by_last = {position[group[-1]]: group for group in groups}
    maker = {name: key for key, group in by_last.items() for node in group for name in node.outputs}
    sorter = graphlib.TopologicalSorter[int]()
    for key, group in by_last.items():
        sorter.add(key, *{maker.get(name, key) for node in group for name in node.inputs} - {key})
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, key)
        ordered.append(by_last[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered
