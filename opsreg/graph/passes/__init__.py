"""Rewrites that make a graph quicker, and keep the meaning of each of its values.

A pass is `function(graph, runtime) -> graph`. It sees the dtype and rank of every value that does
not depend on data. It keeps the inputs, and the order of the outputs, but may rename any output.
It gives each new value a spec, and derives new weights through `runtime.once`.
"""

from collections.abc import Callable, Sequence

import attrs

from opsreg.graph.draft import redrafted
from opsreg.graph.ir import Graph, Spec
from opsreg.graph.passes.attention import fuse_attention
from opsreg.graph.passes.constants import fold_constants
from opsreg.graph.passes.definitions import inliner, with_wanted_gradients
from opsreg.graph.passes.duplicates import remove_duplicates
from opsreg.graph.passes.fusion import fuse_epilogues, fuse_formulas
from opsreg.graph.passes.gelu import rewrite_gelu
from opsreg.graph.passes.integers import multiply_integers
from opsreg.graph.passes.joins import fuse_joins
from opsreg.graph.passes.padding import fold_pads
from opsreg.graph.passes.tapes import share_tapes
from opsreg.graph.runtime.context import Runtime


def remove_dead_nodes(graph: Graph, runtime: Runtime) -> Graph:
    return graph.between(graph.inputs, graph.outputs)


_PASSES = (
    multiply_integers,
    fold_constants,
    remove_duplicates,
    rewrite_gelu,
    fold_pads,
    remove_dead_nodes,
    share_tapes,
    fuse_attention,
    fuse_formulas,
    fuse_epilogues,
    fuse_joins,
)
PASSES: dict[str, Callable[[Graph, Runtime], Graph]] = {each.__name__: each for each in _PASSES}
"""By name, in the order in which they run."""


def optimized(graph: Graph, specs: Sequence[Spec], runtime: Runtime) -> Graph:
    """The graph for inputs of these specs, after the runtime's passes."""
    given = dict(zip(graph.inputs, specs, strict=True))
    graph = attrs.evolve(graph, specs={**graph.specs, **given})
    if remove_dead_nodes.__name__ in runtime.passes:
        graph = with_wanted_gradients(graph, graph.registry)
    if fold_constants.__name__ not in runtime.passes:  # which infers as it goes
        graph = redrafted(graph, inline=inliner(runtime)).graph(graph.outputs)
    for name, rewrite in PASSES.items():
        if name in runtime.passes:
            graph = rewrite(graph, runtime)
    return graph
