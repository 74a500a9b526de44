"""A graph: named values, and the nodes that compute them in order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.caches import Opaque
from opsreg.core.draws import KEY_COUNT, PLACE, generator, keyed
from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, INT64, Array, DType
from opsreg.core.errors import Mismatch, OpError, Undecided, suggestion
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import BUILTINS, GLOBAL, Registry, builtin_names, is_internal, lookup
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.core.weights import declare_weight
from opsreg.dispatch.arrays import as_array

ABSENT = ""
"""In place of a name: an optional input that is left out."""


@attrs.frozen
class UnrankedSpec:
    """A tensor of which only the dtype is known."""

    dtype: DType


@attrs.frozen
class SequenceSpec:
    """A list of tensors."""

    element: "Spec" = None


@attrs.frozen
class OptionalSpec:
    """A value or None."""

    element: "Spec" = None


@attrs.frozen
class MapSpec:
    """A dict of numbers or strings."""

    key: DType
    value: DType


class Map(dict[Any, Any]):
    """A dict that was fed, with the dtypes that were declared for it."""

    spec: MapSpec


def is_maps(value: Any) -> bool:
    """Whether it is a map or a sequence of maps, and so holds no array."""
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


Spec: TypeAlias = TensorSpec | UnrankedSpec | SequenceSpec | OptionalSpec | MapSpec | None
"""What is known about a value. None is nothing."""
ContainerSpec: TypeAlias = SequenceSpec | OptionalSpec | MapSpec


def describe(spec: Spec) -> str:
    if isinstance(spec, TensorSpec):
        dims = ("?" if dim is None else str(dim) for dim in spec.shape)
        return f"{spec.dtype}[{', '.join(dims)}]"
    if isinstance(spec, SequenceSpec | OptionalSpec):
        kind = "sequence" if isinstance(spec, SequenceSpec) else "optional"
        return f"{kind}({describe(spec.element)})"
    if isinstance(spec, MapSpec):
        return f"map({spec.key}, {spec.value})"
    return "unknown" if spec is None else f"{spec.dtype}[...]"


def conflict(a: Spec, b: Spec) -> bool:
    """Whether no one value can fit both."""
    if isinstance(a, TensorSpec) and isinstance(b, TensorSpec):
        return a.dtype != b.dtype or shapes_differ(a.shape, b.shape)
    if isinstance(a, TensorSpec | UnrankedSpec) and isinstance(b, TensorSpec | UnrankedSpec):
        return a.dtype != b.dtype
    if isinstance(a, OptionalSpec) or isinstance(b, OptionalSpec):
        return conflict(*(x.element if isinstance(x, OptionalSpec) else x for x in (a, b)))
    if isinstance(a, SequenceSpec) and isinstance(b, SequenceSpec):
        return conflict(a.element, b.element)
    return a is not None and b is not None and a != b


Run: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class Construct:
    """What a node does when that is no registry op: control flow, or work on sequences."""

    domain = ""
    """Where ONNX has the operator of its name."""
    random = False

    @property
    def graphs(self) -> Sequence["Graph"]:
        """Its branches, or its body."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        """The specs of the leading outputs. Nothing is known about the rest."""
        return ()

    def expand(self, draft: Any, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Add plainer nodes to a `Draft` and give its outputs, or None while it must stay."""
        return None

    def bind(self, runtime: Any) -> Run:
        """The function from inputs to outputs for a `Runtime`. Arrays may be on either side."""
        raise NotImplementedError


@attrs.frozen
class Identity(Construct):
    """A second name for a value of any kind."""

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return specs

    def bind(self, runtime: Any) -> Run:
        return tuple


@attrs.frozen
class Key(Construct):
    """Gives another key for random ops each time that it runs."""

    stream: str | None = None
    """With a name, the keys count from 0 in each Session. Without one they are random."""
    random = True

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [TensorSpec((), INT64)]

    def bind(self, runtime: Any) -> Run:
        if self.stream is None:
            return lambda _: [np.array(generator().integers(KEY_COUNT), INT64)]
        keys = runtime.streams.setdefault(self.stream, itertools.count())
        return lambda _: [np.array(next(keys), INT64)]


@attrs.frozen(eq=False)
class Node(Opaque):
    """One step. An op's inputs are in declared order, and its attributes complete and canonical."""

    op: OpDef | Construct
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    name: str = ""
    """What errors and profiles call it. Nodes made from one ONNX node share that node's name."""

    def calls(self, *names: str) -> bool:
        """Whether its op is one of these built-in ones."""
        return self.op.name in names and self.op is lookup(BUILTINS, self.op.name)

    def rewired(self, names: Mapping[str, str]) -> "Node":
        """This node with some of its values renamed."""
        inputs = tuple([names.get(name, name) for name in self.inputs])
        outputs = tuple([names.get(name, name) for name in self.outputs])
        if inputs == self.inputs and outputs == self.outputs:
            return self
        return Node(self.op, inputs, outputs, self.attributes, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """An op travels by name, as a function does."""
        op: Any = self.op
        if isinstance(op, OpDef):
            if op.name not in GLOBAL or lookup(GLOBAL, op.name) is not (op.unkeyed or op):
                raise OpError(f"cannot pickle op {op.name!r}: it is not in the global registry")
            op = op.name
        return _unpickled_node, (op, self.inputs, self.outputs, dict(self.attributes), self.name)


def _unpickled_node(op: str | Construct, *fields: Any) -> Node:
    node = Node(lookup(GLOBAL, op) if isinstance(op, str) else op, *fields)
    if isinstance(node.op, OpDef) and PLACE.name in node.attributes:
        return attrs.evolve(node, op=keyed(node.op))
    return node


def at_node(name: str, error: OpError) -> OpError:
    """`error`, saying in which node it arose. A pass may have put `_lstm` in place of `lstm`."""
    if error.op and is_internal(error.op) and error.op[1:] in builtin_names():
        error = error.renamed(error.op[1:])
    prefix = f"node {name!r}: "
    message = str(error) if str(error).startswith(prefix) else f"{prefix}{error}"
    return OpError(message, op=error.op, argument=error.argument, constraint=error.constraint)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Graph:
    """A computation. It never changes: `Builder`, `gradients` and `onnx.load` make new ones."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    """Each comes after the nodes that compute its inputs."""
    specs: Mapping[str, Spec]
    """What is known about every value, by name."""
    constants: Mapping[str, Array]
    """Read-only NumPy arrays."""
    defaults: Mapping[str, Array] = attrs.field(factory=dict)
    """The values of the inputs that need not be fed."""
    pinned: frozenset[str] = frozenset()
    """Constants whose contents decided which nodes there are, so that nothing may replace them."""
    registry: Registry | None = None
    """Where its ops and kernels are found, if not in the global registry."""

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(name, str) or name not in self.specs:
                hint = suggestion(name, list(self.specs)[:5000])
                raise OpError(f"the graph has no value named {name!r}.{hint}")

    def nested(self) -> Iterator["Graph"]:
        """This graph, and the branches and bodies in it at any depth."""
        yield self
        for node in self.nodes:
            for body in node.op.graphs if isinstance(node.op, Construct) else ():
                yield from body.nested()

    @property
    def weights(self) -> dict[str, Array]:
        """The stored arrays that can be trained: floats with an axis, which nodes read as data."""
        data = {name for node in self.nodes for name in node.inputs} - self._structural()
        stored = {**self.constants, **self.defaults}
        return {n: x for n, x in stored.items() if n in data and x.ndim and x.dtype in FLOATS}

    def _structural(self) -> set[str]:
        """The constants whose contents decided which nodes there are, or may decide shapes."""
        names = set(self.pinned)
        for node in self.nodes:
            slots = node.op.input_slots(len(node.inputs)) if isinstance(node.op, OpDef) else ()
            names.update(n for part, n in zip(slots, node.inputs, strict=False) if part.host)
        return names & self.constants.keys()

    def with_weights(self, weights: Mapping[str, Any]) -> "Graph":
        """The graph with copies of these arrays in place of its constants or defaults.

        An input that has no default becomes a constant.
        """
        if not isinstance(weights, Mapping):
            raise Mismatch("weights", "a dict of arrays by name", type(weights).__name__)
        self.require(weights)
        for name in self._structural().intersection(weights):
            raise OpError(f"cannot replace {name!r}: its contents decided the graph's structure")
        arrays = {name: frozen(self._replacement(name, x)) for name, x in weights.items()}
        fixed = {name: x for name, x in arrays.items() if name not in self.defaults}
        return attrs.evolve(
            self,
            inputs=tuple(name for name in self.inputs if name not in fixed),
            specs={**self.specs, **{name: spec_of_array(x) for name, x in fixed.items()}},
            constants={**self.constants, **fixed},
            defaults={name: arrays.get(name, x) for name, x in self.defaults.items()},
        )

    def _replacement(self, name: str, given: Any) -> Array:
        if name not in self.constants and name not in self.inputs:
            raise OpError(f"cannot replace {name!r}: it is computed, and is no weight or input")
        spec = self.specs[name]
        part = Input(
            f"weight {name!r}",
            [spec.dtype] if isinstance(spec, TensorSpec) else EVERY_DTYPE,
            host=True,
        )
        array = np.array(as_array(part, given), order="C")
        if conflict(spec, spec_of_array(array)):
            raise Mismatch(part.name, describe(spec), describe(spec_of_array(array)))
        return array

    def between(self, inputs: Sequence[str], outputs: Sequence[str]) -> "Graph":
        """The part that computes `outputs` from `inputs`, which may be any values.

        Any other input that it needs becomes a constant if it has a default, or else comes last.
        """
        given = set(inputs)
        needed = set(outputs) - given
        nodes = []
        specs = {}
        for node in reversed(self.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            needed.update(name for name in node.inputs if name not in given)
            if not given.isdisjoint(node.outputs):  # it still runs, for the sake of another output
                kept = tuple(f"{name}\0" if name in given else name for name in node.outputs)
                node = attrs.evolve(node, outputs=kept)
            specs.update({name: self.specs.get(name) for name in node.outputs})
            nodes.append(node)
        stored = {**self.constants, **self.defaults}
        constants = {name: array for name, array in stored.items() if name in needed}
        unfed = [name for name in self.inputs if name in needed and name not in stored]
        specs.update({name: self.specs[name] for name in (*inputs, *unfed)})
        specs.update({name: spec_of_array(array) for name, array in constants.items()})
        return attrs.evolve(
            self,
            inputs=(*inputs, *unfed),
            outputs=tuple(outputs),
            nodes=tuple(reversed(nodes)),
            specs=specs,
            constants=constants,
            defaults={},
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.registry is not None:
            raise OpError("cannot pickle a graph that has a registry of its own")
        return _unpickled_graph, (attrs.asdict(self, recurse=False),)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.inputs), ", ".join(self.outputs)
        return f"<Graph ({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"


def _unpickled_graph(fields: dict[str, Any]) -> Graph:
    for array in (*fields["constants"].values(), *fields["defaults"].values()):
        frozen(array)
    return Graph(**fields)


def spec_of_array(array: Array) -> TensorSpec:
    return TensorSpec(array.shape, array.dtype)


def frozen(array: Array) -> Array:
    """Make an array of ours read-only. That is also how an output is known to alias a weight."""
    view = array
    while isinstance(view, np.ndarray):
        view.flags.writeable = False
        view = view.base
    if array.ndim > 1:
        declare_weight(array)
    return array


class Unknown(Undecided):
    """More is asked about the value of this name than is known yet."""

    def __init__(self, name: str, what: str = "") -> None:
        super().__init__(f"the {what} of {name!r} cannot be known before the graph runs")
        self.name = name
