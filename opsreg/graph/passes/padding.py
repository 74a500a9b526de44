"""Lets a convolution add the border that a `pad` before it would, as TensorFlow's models have."""

from operator import add
from typing import Any

import attrs

from opsreg.catalogue.host_inputs import pad_widths
from opsreg.core.registry import GLOBAL, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import ABSENT, Graph, Node
from opsreg.graph.passes.patterns import Found, Op, replaced, scalar
from opsreg.graph.runtime.context import Runtime

_PADDED = Op("conv", Op("pad", "x", "pads", "value", "axes", label="pad"))


def fold_pads(graph: Graph, runtime: Runtime) -> Graph:
    def replacement(conv: Node, found: Found) -> Node | None:
        widths, given = _border_of_zeros(found, graph), conv.attributes
        if not widths or given["auto_pad"] not in ("NOTSET", "VALID"):
            return None
        added = [pair[side] for side in (0, 1) for pair in widths]
        own = (given["auto_pad"] == "NOTSET" and given["pads"]) or [0] * len(added)
        if len(own) != len(added):
            return None
        settings = {**given, "auto_pad": "NOTSET", "pads": tuple(map(add, own, added))}
        return attrs.evolve(conv, inputs=(found["x"], *conv.inputs[1:]), attributes=settings)

    return replaced(graph, _PADDED, replacement)


def _border_of_zeros(found: Found, graph: Graph) -> list[tuple[int, int]] | None:
    """The widths along an image's axes, if the pad does nothing else."""
    pad, x = found["pad"], graph.specs.get(found["x"])
    names = [found["pads"], found["axes"]]
    if pad.attributes["mode"] != "constant" or has_added_kernels(graph.registry or GLOBAL, pad.op):
        return None
    is_zero = found["value"] == ABSENT or scalar(graph, found["value"], found["x"]) == 0
    if not (
        is_zero and isinstance(x, TensorSpec) and {*names} - {ABSENT} <= graph.constants.keys()
    ):
        return None
    given = map(graph.constants.get, names)
    specs: list[Any] = [n if n is None else TensorSpec(n.shape, n.dtype, value=n) for n in given]
    widths = pad_widths(x, *specs)
    return widths[2:] if widths[:2] == [(0, 0)] * 2 and min(map(min, widths)) >= 0 else None
