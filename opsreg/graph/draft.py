"""A graph under construction, in which every node is checked as it is added."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from opsreg.core import any_size
from opsreg.core.dtypes import INT64, Array
from opsreg.core.errors import Mismatch, OpError, Undecided
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import GLOBAL, Registry, as_registry, lookup
from opsreg.core.spec import TensorSpec
from opsreg.core.weights import shared
from opsreg.dispatch.arrays import as_array, as_specs
from opsreg.dispatch.binding import bind
from opsreg.dispatch.validation import resolve
from opsreg.graph.ir import (
    ABSENT,
    Construct,
    ContainerSpec,
    Graph,
    Identity,
    Node,
    Spec,
    Unknown,
    at_node,
    describe,
    frozen,
    spec_of_array,
)
from opsreg.graph.value import Value

__all__ = ["Draft", "Fold", "Mark", "Value", "redrafted"]

Fold: TypeAlias = Callable[[Node, "Draft"], Sequence[Array] | None]
"""Gives a node's results if they can be computed now."""

Inline: TypeAlias = Callable[[Node, "Draft"], Graph | None]
"""Gives the graph to put in a node's place. Its inputs are named after their positions."""


class Mark(NamedTuple):
    """How far a draft had come."""

    nodes: int
    values: int


class Draft:
    def __init__(
        self,
        registry: Registry | None = None,
        reserved: Collection[str] = (),
        fold: Fold | None = None,
        inline: Inline | None = None,
    ) -> None:
        """Made-up names avoid those in `reserved`."""
        self.registry = None if registry is None else as_registry(registry)
        self.inputs: list[str] = []
        self.nodes: list[Node] = []
        self.specs: dict[str, Spec] = {}
        self.constants: dict[str, Array] = {}
        self.defaults: dict[str, Array] = {}
        self.pinned: set[str] = set()
        self.origin = ""
        """The name that new nodes take. Without one, each is called after its output."""
        self.key: str | None = None
        """The input that decides the draws. Each call that may draw has its own place under it."""
        self._reserved = reserved
        self._fold = fold
        self._inline = inline
        self._serial = itertools.count()
        self._inferred: dict[Any, Sequence[Spec]] = {}

    @property
    def folds(self) -> bool:
        """Whether constants are final. Until then a run may still override one."""
        return self._fold is not None

    def graph(self, outputs: Sequence[str]) -> Graph:
        return Graph(
            inputs=tuple(self.inputs),
            outputs=tuple(outputs),
            nodes=tuple(self.nodes),
            specs=dict(self.specs),
            constants=dict(self.constants),
            defaults=dict(self.defaults),
            pinned=frozenset(self.pinned),
            registry=self.registry,
        )

    def fresh(self, stem: str) -> str:
        names = (f"{stem}:{serial}" for serial in self._serial)
        return next(name for name in names if name not in self.specs and name not in self._reserved)

    def _define(self, name: str, spec: Spec) -> Value:
        if not isinstance(name, str) or not name:
            raise OpError(f"expected a name, got {name!r}")
        if name in self.specs:
            raise OpError(f"the name {name!r} is given to two values")
        self.specs[name] = spec
        return Value(self, name)

    def input(self, name: str, spec: Spec, default: Array | None = None) -> Value:
        value = self._define(name, spec)
        self.inputs.append(name)
        if default is not None:
            self.defaults[name] = frozen(default)
        return value

    def constant(self, array: Array, name: str | None = None) -> Value:
        """Takes the array over: it is not copied, and becomes read-only."""
        value = self._define(self.fresh("constant") if name is None else name, spec_of_array(array))
        self.constants[value.name] = frozen(array)
        return value

    def value(self, name: str) -> Value | None:
        return None if name == ABSENT else Value(self, name)

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        """Add a call as `execute` takes it. Gives a value, or a tuple for several outputs."""
        op = lookup(self.registry or GLOBAL, op)
        arranged, bound = bind(op, inputs, attributes)
        names = self._operands(op, arranged)
        specs = self._infer(op, names, bound)
        fewest, most = op.output_count
        if not specs and fewest != most:
            computed = [name for name in names if name != ABSENT and name not in self.constants]
            least_known = min(computed, key=lambda name: isinstance(self.specs[name], TensorSpec))
            raise Unknown(least_known, "shape")
        outputs = self.append(op, names, len(specs) or fewest, bound)
        return op.returned(outputs)

    def construct(
        self, construct: Construct, inputs: Sequence[Value | None], count: int = 1
    ) -> tuple[Value, ...]:
        names = tuple(ABSENT if value is None else value.name for value in inputs)
        return self.append(construct, names, count, {})

    def append(
        self, op: OpDef | Construct, inputs: tuple[str, ...], count: int, bound: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        """Add a node with `count` outputs, and make up their names."""
        outputs = tuple(self.fresh(op.name) for _ in range(count))
        self.add(Node(op, inputs, outputs, bound, self.origin or outputs[0]))
        return tuple(Value(self, name) for name in outputs)

    def _operands(self, op: OpDef, arranged: Sequence[Any]) -> tuple[str, ...]:
        slots = list(zip(op.input_slots(len(arranged)), arranged, strict=True))
        if any(type(given) in (bool, int, float) and not part.host for part, given in slots):
            slots = _with_typed_numbers(op, slots)
        try:
            return tuple(self.operand(part, given) for part, given in slots)
        except Mismatch as mismatch:
            raise mismatch.within(op.name, "array") from None

    def operand(self, part: Input, given: Any) -> str:
        """The name of a value, or of a new constant for an array."""
        if given is None:
            return ABSENT
        if isinstance(given, list | tuple) and any(isinstance(x, Value) for x in given):
            raise Mismatch(part.name, "an array", "a list of values: unpack it, or use ops.stack")
        if not isinstance(given, Value):
            return self.constant(shared(as_array(attrs.evolve(part, host=True), given))).name
        if given.draft is not self or given.name not in self.specs:
            self.meets(given.draft)
            given.draft.meets(self)
            raise Mismatch(part.name, "a value of this graph", f"{given.name!r} of another")
        return given.name

    def meets(self, other: Any) -> None:
        """Is told of a call that mixes its values with another draft's, before that is refused."""

    def add(self, node: Node) -> None:
        """Add a node under its own names, or the constants or plainer nodes that it comes to."""
        specs: Sequence[Spec]
        if isinstance(node.op, OpDef):
            specs = self._infer(node.op, node.inputs, node.attributes)
        else:
            mark = self.mark()
            if (values := node.op.expand(self, [*map(self.value, node.inputs)])) is not None:
                self.name(values, node.outputs, mark)
                return
            specs = node.op.infer([self.specs.get(name) for name in node.inputs])
        if self._fold is not None and (results := self._fold(node, self)) is not None:
            for name, array in zip(node.outputs, results, strict=True):
                self.constant(array, name)
            return
        if self._inline is not None and specs and (graph := self._inline(node, self)) is not None:
            mark, nodes = self.mark(), tuple(attrs.evolve(x, name=node.name) for x in graph.nodes)
            inputs = [self.value(node.inputs[int(position)]) for position in graph.inputs]
            self.name(self.inline(attrs.evolve(graph, nodes=nodes), inputs), node.outputs, mark)
            return
        for name, spec in itertools.zip_longest(node.outputs, specs):
            self._define(name, spec)
        self.nodes.append(node)

    def _infer(self, op: OpDef, names: Sequence[str], bound: Mapping[str, Any]) -> Sequence[Spec]:
        """The outputs' specs, or none while too little is known."""
        specs: list[TensorSpec | None] = []
        for part, name in zip(op.input_slots(len(names)), names, strict=True):
            spec = self.specs.get(name)
            if isinstance(spec, ContainerSpec):
                raise Mismatch(part.name, "a tensor", describe(spec)).within(op.name, "array")
            if isinstance(spec, TensorSpec):
                contents = self.constants.get(name) if part.host else None
                specs.append(spec if contents is None else attrs.evolve(spec, value=contents))
            elif name == ABSENT:
                specs.append(None)
            else:
                return ()
        key = object() if any_size.current.recording else (op, *specs, *bound.values())
        if (outputs := self._inferred.get(key)) is None:
            try:
                outputs = resolve(op, specs, bound).outputs
            except Undecided:
                outputs = ()
            self._inferred[key] = outputs
        return outputs

    def mark(self) -> Mark:
        return Mark(len(self.nodes), len(self.specs))

    def roll_back(self, mark: Mark) -> None:
        del self.nodes[mark.nodes :]
        while len(self.specs) > mark.values:
            self.constants.pop(self.specs.popitem()[0], None)

    @contextmanager
    def all_or_nothing(self) -> Iterator[Mark]:
        """If the block raises, what it added is taken back."""
        mark, origin, key = self.mark(), self.origin, self.key
        try:
            yield mark
        except BaseException:
            self.roll_back(mark)
            raise
        finally:
            self.origin, self.key = origin, key

    def name(self, values: Sequence[Value | None], names: Sequence[str], since: Mark) -> None:
        """Give values these names. One from before the mark keeps its own name too."""
        new = set(itertools.islice(reversed(self.specs), len(self.specs) - since.values))
        renamed: dict[str, str] = {}
        aliases = []
        for value, name in zip(values, names, strict=False):
            if value is None or name == ABSENT:
                continue
            if value.name in new and value.name not in renamed:
                self._define(name, self.specs[value.name])
                del self.specs[value.name]
                if value.name in self.constants:
                    self.constants[name] = self.constants.pop(value.name)
                renamed[value.name] = name
            else:
                aliases.append((renamed.get(value.name, value.name), name))
        self.nodes[since.nodes :] = [node.rewired(renamed) for node in self.nodes[since.nodes :]]
        for source, name in aliases:
            self.add(Node(Identity(), (source,), (name,), {}, self.origin or name))

    def inline(self, graph: Graph, inputs: Sequence[Value | None]) -> list[Value]:
        """Add a copy of a graph's nodes, working on `inputs`, and give its outputs."""
        names = {name: self.fresh("inlined") for name in graph.specs}
        for name, value in zip(graph.inputs, inputs, strict=True):
            names[name] = ABSENT if value is None else value.name
        for name, array in graph.constants.items():
            self.constant(array, names[name])
        self.extend([node.rewired(names) for node in graph.nodes])
        return [Value(self, names[name]) for name in graph.outputs]

    def extend(self, nodes: Sequence[Node]) -> None:
        outer = self.origin
        for node in nodes:
            self.origin = node.name
            try:
                self.add(node)
            except OpError as error:
                raise at_node(node.name, error) from None
        self.origin = outer


def _with_typed_numbers(op: OpDef, slots: Sequence[tuple[Input, Any]]) -> list[tuple[Input, Any]]:
    """Python's numbers as arrays, in the dtypes that `execute` would give them."""
    typed = [
        TensorSpec((), INT64 if part.host else given.dtype) if isinstance(given, Value) else given
        for part, given in slots
    ]
    with np.errstate(all="ignore"):
        return [
            (part, np.array(given, spec.dtype) if spec and np.isscalar(given) else given)
            for (part, given), spec in zip(slots, as_specs(op, typed), strict=True)
        ]


def redrafted(
    graph: Graph,
    specs: Sequence[Spec] | None = None,
    fold: Fold | None = None,
    inline: Inline | None = None,
) -> Draft:
    """A draft of the same graph, checked and inferred anew from these specs of its inputs."""
    draft = Draft(graph.registry, graph.specs, fold, inline)
    draft.pinned.update(graph.pinned)
    for position, name in enumerate(graph.inputs):
        spec = graph.specs[name] if specs is None else specs[position]
        draft.input(name, spec, graph.defaults.get(name))
    for name, array in graph.constants.items():
        draft.constant(array, name)
    draft.extend(graph.nodes)
    return draft
