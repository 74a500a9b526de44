"""What the constructs that run a graph of their own have in common.

A body takes its own inputs, and then the values that it captures from around it. The captured
values are the last inputs of the node.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.rules import normal_axis
from opsreg.core.spec import Dim, TensorSpec
from opsreg.graph.draft import Value, redrafted
from opsreg.graph.ir import Graph, Spec, UnrankedSpec, spec_of_array


@attrs.frozen
class Body:
    graph: Graph
    captures: int
    declared: tuple[Spec, ...]
    """What the model says about the outputs, for when no iteration runs to show it."""
    declared_inputs: tuple[Spec, ...] = ()
    """What it says about the body's own inputs."""

    @classmethod
    def of(cls, graph: Graph, captures: int) -> "Body":
        """Its inputs' specs are dropped, since each use gives its own."""
        graph = attrs.evolve(graph, specs={**graph.specs, **dict.fromkeys(graph.inputs)})
        return cls(graph, captures, (None,) * len(graph.outputs))

    @property
    def arity(self) -> int:
        return len(self.graph.inputs) - self.captures

    def require(self, inputs: int, outputs: range) -> None:
        if self.arity != inputs or len(self.graph.outputs) not in outputs:
            least = "" if len(outputs) == 1 else " or more"
            raise OpError(
                f"expected a subgraph with {inputs} inputs and {outputs.start}{least} outputs, "
                f"got {self.arity} and {len(self.graph.outputs)}"
            )

    def output_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        inferred = redrafted(self.graph, specs).specs
        return [inferred[name] for name in self.graph.outputs]

    def with_constants(self, captured: Sequence[Value]) -> tuple["Body", list[Value]]:
        """The body that holds its captured constants itself, to fold them; and what is left."""
        graph = self.graph
        pairs = list(zip(graph.inputs[self.arity :], captured, strict=True))
        constants = {name: value.contents for name, value in pairs if value.is_constant}
        inputs = tuple(name for name in graph.inputs if name not in constants)
        graph = attrs.evolve(graph, inputs=inputs, constants={**graph.constants, **constants})
        rest = [value for value in captured if not value.is_constant]
        return attrs.evolve(self, graph=graph, captures=len(rest)), rest

    def no_steps(self, specs: Sequence[Spec], first: int, axes: Sequence[int]) -> list[Array]:
        """What the outputs from `first` on stack up to when the body never runs."""
        empty = []
        pairs = zip(self.output_specs(specs)[first:], self.declared[first:], axes, strict=True)
        for inferred, declared, axis in pairs:
            spec = inferred if isinstance(inferred, TensorSpec) else declared
            if not isinstance(spec, TensorSpec | UnrankedSpec):
                raise OpError("no iteration ran, and the type of a scan output is not declared")
            dims = spec.shape if isinstance(spec, TensorSpec) else ()
            shape = [dim if isinstance(dim, int) else 0 for dim in dims]
            shape.insert(axis % (len(shape) + 1), 0)
            empty.append(np.empty(shape, spec.dtype))
        return empty


def specs_of(values: Sequence[Array]) -> list[Spec]:
    return [spec_of_array(value) if hasattr(value, "shape") else None for value in values]


def common_spec(a: Spec, b: Spec) -> Spec:
    """What holds for a value that is described by one of the two."""
    if not isinstance(a, TensorSpec) or not isinstance(b, TensorSpec):
        return a if a == b else None
    if a.rank != b.rank or a.dtype != b.dtype:
        return None
    shape = [m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)]
    return TensorSpec(tuple(shape), a.dtype)


def any_size(spec: Spec) -> Spec:
    return TensorSpec((None,) * spec.rank, spec.dtype) if isinstance(spec, TensorSpec) else None


def any_shape(spec: Spec) -> Spec:
    return UnrankedSpec(spec.dtype) if isinstance(spec, TensorSpec) else spec


def step_spec(spec: Spec, axis: int) -> Spec:
    """That of one slice along an axis."""
    if not isinstance(spec, TensorSpec):
        return None
    axis = normal_axis(axis, spec.rank)
    return TensorSpec(spec.shape[:axis] + spec.shape[axis + 1 :], spec.dtype)


def stacked_spec(spec: Spec, axis: int, length: Dim = None) -> Spec:
    if not isinstance(spec, TensorSpec):
        return None
    shape = list(spec.shape)
    shape.insert(axis % (spec.rank + 1), length)
    return TensorSpec(tuple(shape), spec.dtype)
