"""Recognises the normal distribution's CDF in a decomposed GELU."""

import math

from opsreg.core.dtypes import BOOL, FLOATS
from opsreg.core.registry import Registry
from opsreg.declaring.family import Family
from opsreg.formula import normal_cdf
from opsreg.formula.expr import Expr
from opsreg.graph.ir import Graph, Node
from opsreg.graph.passes.patterns import Found, Op, replaced, scalar
from opsreg.graph.runtime.context import Runtime

_ARGUMENT = [Op("divide", "x", "divisor"), Op("multiply", "x", "factor")]
_GATE = Op("add", Op("erf", _ARGUMENT), "one")
_CONSTANTS = {"one": 1, "divisor": math.sqrt(2), "factor": math.sqrt(0.5)}


@Family("fused", Registry()).elementwise(derivative=False, replace=True)
def gelu_gate(x: Expr) -> Expr:
    return 2 * normal_cdf(x)


def rewrite_gelu(graph: Graph, runtime: Runtime) -> Graph:
    """1 + erf(x / sqrt(2)) becomes one step, which is quicker and does not cancel below 0.

    The products around it come in any order, and are left for `fuse_formulas`.
    """

    def is_right(name: str, x: str, expected: float) -> bool:
        dtype = graph.constants[name].dtype if name in graph.constants else BOOL
        return dtype in FLOATS and scalar(graph, name, x) == float(dtype.type(expected))

    def replacement(node: Node, found: Found) -> Node | None:
        labels = found.keys() & _CONSTANTS
        if all(is_right(found[label], found["x"], _CONSTANTS[label]) for label in labels):
            return Node(gelu_gate, (found["x"],), node.outputs, {}, node.name)
        return None

    return replaced(graph, _GATE, replacement)
