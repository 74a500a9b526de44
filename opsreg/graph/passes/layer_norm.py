"""Recognises layer normalisation that an exporter has spelt out."""

import attrs
import numpy as np

from opsreg.catalogue.host_inputs import reduced_axes
from opsreg.core.dtypes import FLOATS
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.binding import bind_attributes
from opsreg.graph.ir import ABSENT, Graph, Node, frozen, spec_of_array
from opsreg.graph.passes.patterns import Found, Op, replaced, scalar
from opsreg.graph.runtime.context import Runtime

_CENTRED = Op("subtract", "x", Op("reduce_mean", "x", label="mean"), label="centred")
_SQUARED = [Op("rational_pow", _CENTRED, label="power"), Op("multiply", _CENTRED, _CENTRED)]
_SPREAD = Op("sqrt", Op("add", Op("reduce_mean", _SQUARED, label="variance"), "epsilon"))
_PLAIN = Op("divide", _CENTRED, _SPREAD)
_SCALED = Op("multiply", _PLAIN, "gain")
_SQUARE = {"numerator": 2, "denominator": 1}


def rewrite_layer_norm(graph: Graph, runtime: Runtime) -> Graph:
    """(x - mean) / sqrt(variance + epsilon), with any gain and bias after it, is `layer_norm`."""
    op, ones = lookup(BUILTINS, "layer_norm"), {}

    def replacement(node: Node, found: Found) -> Node | None:
        x, epsilon = graph.specs.get(found["x"]), scalar(graph, found["epsilon"], found["x"])
        # With an epsilon of 0, a constant row is NaN here but 0 in layer_norm.
        if not isinstance(x, TensorSpec) or x.dtype not in FLOATS or not (epsilon or 0) > 0:
            return None
        axes = _axes(graph, found["mean"], x)
        if not axes or axes != _axes(graph, found["variance"], x):
            return None
        if "power" in found and found["power"].attributes != _SQUARE:
            return None
        if not all(_fits(graph, found[label], x) for label in found.keys() & {"gain", "bias"}):
            return None
        gain = found.get("gain", f"\0one {x.dtype}")
        if "gain" not in found:
            ones[gain] = frozen(np.ones((), x.dtype))
        attributes = bind_attributes(op, {"axes": axes, "epsilon": epsilon})
        inputs = (found["x"], gain, found.get("bias", ABSENT))
        return Node(op, inputs, node.outputs, attributes, node.name)

    graph = replaced(graph, [Op("add", _SCALED, "bias"), _SCALED, _PLAIN], replacement)
    specs = {name: spec_of_array(one) for name, one in ones.items()}
    return attrs.evolve(
        graph, constants={**graph.constants, **ones}, specs={**graph.specs, **specs}
    )


def _axes(graph: Graph, mean: Node, x: TensorSpec) -> tuple[int, ...]:
    """The axes of a mean that keeps them, or none if it does not or they are not known."""
    name = mean.inputs[1]
    if not mean.attributes["keepdims"] or (name != ABSENT and name not in graph.constants):
        return ()
    given = graph.constants.get(name)
    spec = None if given is None else TensorSpec(given.shape, given.dtype, value=given)
    return tuple(sorted(reduced_axes(x, mean.attributes["axes"], spec)))


def _fits(graph: Graph, name: str, x: TensorSpec) -> bool:
    """Whether a weight is certain to broadcast to x without widening it."""
    weight = graph.constants.get(name)
    if weight is None or weight.dtype != x.dtype or weight.ndim > x.rank:
        return False
    pairs = zip(weight.shape[::-1], x.shape[::-1], strict=False)
    return all(size in (1, dim) for size, dim in pairs)
