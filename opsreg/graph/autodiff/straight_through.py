"""Lets a gradient cross quantization, whose codes cannot carry one."""

from collections.abc import Mapping, Sequence

import attrs

from opsreg.core.dtypes import FLOATS
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, lookup
from opsreg.graph.ir import ABSENT, Construct, Identity, Node, Spec
from opsreg.graph.runtime.placement import reads_only_shapes

_QUANTIZING = ("quantize_linear", "dynamic_quantize_linear", "quantized_matmul", "quantized_conv")


@attrs.frozen
class _ReadsCodes(Construct):
    """Leads from what was quantized to a float made from its codes, and has no gradient."""

    reader: str

    @property
    def name(self) -> str:
        return f"{self.reader}, on codes other than as a pair with quantize_linear,"


def straight_through(nodes: Sequence[Node], specs: Mapping[str, Spec]) -> list[Node]:
    """The nodes as reverse mode should see them. What runs forwards does not change.

    A dequantize_linear of a quantize_linear becomes one step with a gradient. Any other way from
    codes back to floats gets a step without one, so that it is refused where it would give zeros.
    """
    seen = []
    quantizers: dict[str, Node] = {}
    origins: dict[str, frozenset[str]] = {}  # of the codes: what they were made from
    for node in nodes:
        first = node.inputs[0] if node.inputs else ABSENT
        if node.calls("quantize_linear"):
            quantizers[node.outputs[0]] = node
        elif first in quantizers and isinstance(node.op, Identity):
            quantizers[node.outputs[0]] = quantizers[first]
        elif first in quantizers and (pair := _as_pair(quantizers[first], node)):
            seen.append(pair)
            continue
        seen.append(node)
        if not reads_only_shapes(node.op):
            seen += _follow_codes(node, specs, origins)
    return seen


def _as_pair(quantize: Node, node: Node) -> Node | None:
    if not node.calls("dequantize_linear") or any(
        node.attributes[name] != quantize.attributes[name] for name in ("axis", "block_size")
    ):
        return None
    # With one scale, the two halves of its gradient are added before they are summed.
    own = (ABSENT, ABSENT) if node.inputs[1:] == quantize.inputs[1:] else node.inputs[1:]
    op = lookup(BUILTINS, "_fake_quantize")
    return Node(op, (*quantize.inputs, *own), node.outputs, quantize.attributes, node.name)


def _follow_codes(
    node: Node, specs: Mapping[str, Spec], origins: dict[str, frozenset[str]]
) -> list[Node]:
    """Notes the node's outputs that are codes, and gives a step for those that are floats."""
    read = frozenset().union(*(origins.get(name, ()) for name in node.inputs))
    floats = []
    for position, name in enumerate(node.outputs):
        dtype = getattr(specs.get(name), "dtype", None)
        if dtype is not None and dtype.kind == "b":
            continue
        if position == 0 and node.calls(*_QUANTIZING):
            origins[name] = read.union(node.inputs)
        elif dtype is None or dtype in FLOATS:
            floats.append(name)
        elif dtype.itemsize == 1 and not isinstance(node.op, OpDef):  # a body may quantize
            origins[name] = read.union(node.inputs)
        elif read:
            origins[name] = read
    if not (read and floats):
        return []
    return [Node(_ReadsCodes(node.op.name), tuple(read), tuple(floats), {}, node.name)]
