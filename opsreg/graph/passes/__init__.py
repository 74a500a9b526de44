"""Rewrites that may change a graph's rounding and speed, and nothing else.

A pass is `function(graph, runtime) -> graph`. It sees the dtype and rank of every value that does
not depend on data. It keeps the inputs, and the order of the outputs, but may rename any output.
It gives each new value a spec, and derives new weights through `runtime.once`.
"""

from collections.abc import Callable, Sequence

import attrs

from opsreg.graph.draft import rebuilt
from opsreg.graph.ir import Graph, Spec
from opsreg.graph.passes.constants import fold_constants
from opsreg.graph.passes.dead import remove_dead_nodes
from opsreg.graph.passes.duplicates import remove_duplicates
from opsreg.graph.runtime import Runtime

PASSES: dict[str, Callable[[Graph, Runtime], Graph]] = {
    each.__name__: each for each in (fold_constants, remove_duplicates, remove_dead_nodes)
}
"""By name, in the order in which they run."""


def optimized(graph: Graph, specs: Sequence[Spec], runtime: Runtime) -> Graph:
    """The graph for inputs of these specs, after the runtime's passes."""
    graph = attrs.evolve(
        graph, specs={**graph.specs, **dict(zip(graph.inputs, specs, strict=True))}
    )
    if fold_constants.__name__ not in runtime.passes:  # which infers as it goes
        graph = rebuilt(graph)
    for name, rewrite in PASSES.items():
        if name in runtime.passes:
            graph = rewrite(graph, runtime)
    return graph
