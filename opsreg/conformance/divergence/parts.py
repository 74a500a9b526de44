"""Cuts parts out of a graph, and runs them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import CPU
from opsreg.graph.ir import (
    Graph,
    Map,
    OptionalSpec,
    SequenceSpec,
    Spec,
    UnrankedSpec,
    is_maps,
    spec_of_array,
)
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.session import Session

Values: TypeAlias = Mapping[str, Any]
"""By name, an array, a map, a list of either, or None for an empty optional."""

_RANDOM_OPERATORS = ("Bernoulli", "Dropout", "Multinomial", "RandomNormalLike", "RandomUniformLike")
"""Those that may still be ONNX nodes in a graph, waiting for the type of their input."""


class Cutter:
    """`Graph.between` for when the inputs are to be found, in time that suits many small cuts."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._producers = {name: i for i, node in enumerate(graph.nodes) for name in node.outputs}

    def part(self, outputs: Sequence[str], available: Collection[str]) -> Graph:
        """What computes `outputs` from the nearest values in `available`."""
        graph = self._graph
        inputs: dict[str, None] = {}
        constants, positions = {}, set()
        pending = list(reversed(outputs))
        while pending:
            name = pending.pop()
            if name in graph.constants:
                constants[name] = graph.constants[name]
            elif name in available:
                inputs[name] = None
            elif name and (position := self._producers[name]) not in positions:
                positions.add(position)
                pending.extend(reversed(graph.nodes[position].inputs))
        nodes = tuple(graph.nodes[position] for position in sorted(positions))
        near = attrs.evolve(graph, inputs=(), nodes=nodes, constants=constants)
        return near.between(list(inputs), outputs)


def is_random(graph: Graph) -> bool:
    ops = (node.op for each in graph.nested() for node in each.nodes)
    return any(op.random or op.name in _RANDOM_OPERATORS for op in ops)


def spec_of_value(value: Any, declared: Spec) -> Spec:
    """A tensor's own spec. The elements of a sequence may differ in shape, or be none."""
    if isinstance(declared, OptionalSpec):
        return OptionalSpec(spec_of_value(value, declared.element))
    if value is None or is_maps(value):
        return declared
    if isinstance(value, list):
        return SequenceSpec(UnrankedSpec(value[0].dtype)) if value else declared or SequenceSpec()
    return spec_of_array(value)


def fitted(part: Graph, values: Values) -> Graph:
    """The part, declared to take exactly these values."""
    specs = {name: spec_of_value(values[name], part.specs[name]) for name in part.inputs}
    specs.update({name: OptionalSpec() for name, spec in specs.items() if spec is None})
    return attrs.evolve(part, specs={**part.specs, **specs})


@attrs.frozen
class Engine:
    """One way for opsreg to run a part."""

    device: str
    max_tensor_bytes: int
    optimizes_bodies: bool = False
    """A subgraph is optimised when it runs, so cutting up an optimised graph does not cover it."""

    def __call__(self, part: Graph, values: Values) -> list[Any]:
        session = Session(
            fitted(part, values),
            device=self.device,
            optimize=self.optimizes_bodies and len(list(part.nested())) > 1,
            max_tensor_bytes=self.max_tensor_bytes,
        )
        results = session.run({name: values[name] for name in part.inputs})
        return [moved(results[name], CPU) for name in part.outputs]


def tensors(names: Sequence[str], values: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """Every array among the values, with what to call it."""
    for name, value in zip(names, values, strict=True):
        if isinstance(value, list):
            yield from tensors([f"{name}[{index}]" for index in range(len(value))], value)
        elif value is not None:
            yield name, values_of(value) if isinstance(value, dict) else value


def values_of(mapping: dict[Any, Any]) -> Array:
    """In the order of their keys. Only a map that is fed can hold anything but float32."""
    dtype = mapping.spec.value if isinstance(mapping, Map) else FLOAT32
    return np.array([mapping[key] for key in sorted(mapping)], dtype)
