"""The feeds of a comparison."""

import numbers
from collections.abc import Mapping
from typing import Any

import attrs

from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import CPU
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph
from opsreg.graph.runtime.feeds import checked_feeds, random_feeds
from opsreg.graph.runtime.placement import moved

OPEN_SIZE = 32
"""For a dimension that the model leaves open. Along an axis of size 1, most faults do not show."""


def feeds_for(
    graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int], limit: int
) -> dict[str, Any]:
    """`given`, checked, and seeded random arrays for the other inputs that have no default."""
    for argument, mapping in {"inputs": given, "dims": dims}.items():
        if not isinstance(mapping, Mapping):
            raise Mismatch(argument, "a dict by name", type(mapping).__name__)
    for name in given.keys() - graph.inputs:
        raise OpError(f"the model has no input named {name!r}.{suggestion(name, graph.inputs)}")
    specs = {n: spec for n in graph.inputs if isinstance(spec := graph.specs[n], TensorSpec)}
    sizes: dict[Any, int] = {
        d: OPEN_SIZE for s in specs.values() for d in s.shape if isinstance(d, str)
    }
    for name, size in dims.items():
        if name not in sizes or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise Mismatch("dims", f"sizes for names in {sorted(sizes)}", f"{name!r}: {size!r}")
    sizes.update({spec.shape[0]: 1 for spec in specs.values() if spec.rank > 1})  # the batch
    sizes.update({name: int(size) for name, size in dims.items()})
    made_up = {name: _without_unnamed(spec) for name, spec in specs.items() if name not in given}
    feeds = random_feeds(attrs.evolve(graph, specs={**graph.specs, **made_up}), given, sizes, limit)
    return {name: moved(feed, CPU) for name, feed in checked_feeds(feeds, graph.specs).items()}


def _without_unnamed(spec: TensorSpec) -> TensorSpec:
    sizes = [1 if axis == 0 and spec.rank > 1 else OPEN_SIZE for axis in range(spec.rank)]
    shape = [size if dim is None else dim for dim, size in zip(spec.shape, sizes, strict=True)]
    return TensorSpec(tuple(shape), spec.dtype)
