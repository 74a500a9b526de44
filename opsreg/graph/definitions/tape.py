"""A record of one trace, from which the graph for other sizes and float attributes is made.

It holds what the function computed from those numbers, and each way in which it depended on them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from opsreg.core.any_size import applied
from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array, DType
from opsreg.core.opdef import OpDef
from opsreg.graph.draft import Draft
from opsreg.graph.ir import Graph, Node, Spec, frozen, spec_of_array
from opsreg.graph.runtime.context import contents_key

Outline: TypeAlias = Callable[[Node, Draft], Any]
"""What the rest of a trace may have relied on about a node, such as its outputs' ranks."""


class Trace(NamedTuple):
    graph: Graph
    variables: frozenset[str] = frozenset()
    """The constants that follow from sizes and float attributes."""


def are_alike(first: Graph, second: Graph) -> bool:
    """Whether two traces took the same steps with the same numbers."""

    def outline(graph: Graph) -> Any:
        steps = [(node.op.name, node.inputs, repr(node.attributes)) for node in graph.nodes]
        return steps, graph.outputs, [(name, x.shape) for name, x in graph.constants.items()]

    pairs = zip(first.constants.values(), second.constants.values(), strict=True)
    return outline(first) == outline(second) and all(
        a is b or contents_key(a) == contents_key(b) for a, b in pairs
    )


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """`given`, with a function applied to all that its lists, tuples, slices and dicts hold."""
    kind = type(given)
    if kind is list or kind is tuple:
        return kind([mapped(function, each) for each in given])
    if kind is dict:
        return {name: mapped(function, each) for name, each in given.items()}
    if kind is slice:
        return slice(*mapped(function, (given.start, given.stop, given.step)))
    return function(given)


def leaves(given: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, given)
    return found


def kind_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(kind_of, value))
    return (value.dtype, value.ndim) if isinstance(value, np.ndarray) else type(value)


def frozen_array(given: Any, dtype: DType) -> Array:
    return frozen(np.array(given, dtype))


class SizeOf(NamedTuple):
    value: str
    axis: int


class AttributeOf(NamedTuple):
    name: str


@attrs.frozen(eq=False)
class Computed:
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    kind: Any


class Guard(NamedTuple):
    """The function saw this value, so the rest of the tape holds for no other."""

    source: Any
    value: Any


class Variable(NamedTuple):
    name: str
    source: Any
    dtype: DType


class Call(NamedTuple):
    node: Node
    outline: Any


@attrs.define(eq=False)
class Tape:
    outline: Outline
    steps: list[Computed | Guard | Variable | Call] = attrs.Factory(list)
    constants: dict[str, Array] = attrs.Factory(dict)
    attributes: dict[int, Mapping[str, Any]] = attrs.Factory(dict)
    """The sources of those that vary, by the id of a node's mapping. Its gradient has the same."""
    is_reusable: bool = True

    def trace(self, graph: Graph) -> Trace:
        names = {step.name for step in self.steps if isinstance(step, Variable)}
        return Trace(graph, frozenset(names & graph.constants.keys()))

    def replayed(self, first: Trace, specs: Sequence[Spec], attributes: Any) -> Trace | None:
        """`first`, the trace that it recorded, for another call. None if that goes another way."""
        graph, replay = first.graph, _Replay(self, attributes)
        replay.specs.update({name: specs[int(name)] for name in graph.inputs})
        try:
            with np.errstate(all="ignore"):
                if not all(map(replay.follows, self.steps)):
                    return None
        except Exception:  # the function may catch it, or else raises it in its own words
            return None
        nodes = tuple(replay.changed.get(node, node) for node in graph.nodes)
        known = {name: replay.specs[name] for name in graph.specs}
        constants = {name: replay.constants[name] for name in graph.constants}
        graph = attrs.evolve(graph, nodes=nodes, specs=known, constants=constants)
        return Trace(graph, first.variables)


class _Replay(Draft):
    def __init__(self, tape: Tape, attributes: Mapping[str, Any]) -> None:
        super().__init__()
        self._tape, self._attributes = tape, attributes
        self._results: dict[Computed, Any] = {}
        self.changed: dict[Node, Node] = {}
        for name, array in tape.constants.items():
            self.constant(array, name)

    def _value(self, source: Any) -> Any:
        match source:
            case SizeOf(name, axis):
                return self.specs[name].shape[axis]  # type: ignore[union-attr]
            case AttributeOf(name):
                return self._attributes[name]
            case Computed():
                return self._results[source]
        return source

    def follows(self, step: Computed | Guard | Variable | Call) -> bool:
        match step:
            case Computed():
                self._results[step] = applied(step.function, *mapped(self._value, step.operands))
                return bool(applied(kind_of, self._results[step], guard=True) == step.kind)
            case Guard(source, value):
                return repr(self._value(source)) == repr(value)  # -0.0 is not 0.0
            case Variable(name, source, dtype):
                self.constants[name] = applied(frozen_array, mapped(self._value, source), dtype)
                self.specs[name] = spec_of_array(self.constants[name])
                return True
        if not all(map(self._is_unchanged, getattr(step.node.op, "graphs", ()))):
            return False
        node = self._with_attributes(step.node)
        self.add(node)
        return bool(self._tape.outline(node, self) == step.outline)

    def _is_unchanged(self, body: Graph) -> bool:
        """A body holds the attributes and host inputs that its nodes had when they were traced."""
        pairs = [(x.attributes, self.changed.get(x, x).attributes) for x in body.nodes]
        return all(ExactKey(a.values()) == ExactKey(b.values()) for a, b in pairs) and all(
            np.array_equal(x, self.constants[name]) for name, x in body.constants.items()
        )

    def _with_attributes(self, node: Node) -> Node:
        sources = self._tape.attributes.get(id(node.attributes))
        if sources is None or not isinstance(node.op, OpDef):
            return node
        given = mapped(self._value, sources)
        varying = [each for each in node.op.attributes if each.name in given]
        values = {each.name: applied(each.convert, given[each.name]) for each in varying}
        self.changed[node] = attrs.evolve(node, attributes={**node.attributes, **values})
        return self.changed[node]
