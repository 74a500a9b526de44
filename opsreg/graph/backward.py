"""Reverse-mode differentiation, from the `_bp` ops that declarations name."""

from collections.abc import Iterable, Sequence

import attrs

from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.opdef import OpDef, as_names
from opsreg.core.registry import GLOBAL, lookup
from opsreg.core.spec import TensorSpec
from opsreg.graph.draft import Draft, Value, redrafted
from opsreg.graph.ir import ABSENT, Graph, Identity, Node, Spec, UnrankedSpec, at_node, describe

_IGNORING_ELEMENTS = ("zeros_like", "ones_like", "eye_like")


def gradients(graph: Graph, of: str, wrt: Iterable[str]) -> Graph:
    """The graph with more outputs: `NAME.grad`, the gradient of the sum of `of`, for each of `wrt`.

    Any values will do. A constant among `wrt` becomes an input that defaults to it.
    """
    wrt = tuple(dict.fromkeys(as_names(wrt)))
    graph.require([of, *wrt])
    for name in (of, *wrt):
        if not _may_be_float(graph.specs[name]):
            raise Mismatch(name, "floats to differentiate", describe(graph.specs[name]))
        if name in graph.pinned:
            raise OpError(f"no gradient for {name!r}: its contents decided the graph's structure")
    draft = redrafted(_with_inputs(graph, wrt))
    forward = list(draft.nodes)
    varying = _depending_on(wrt, forward, draft)
    found: dict[str, Value] = {of: draft.op("ones_like", Value(draft, of))}
    for node in reversed(forward):
        if any(name in found and name in varying for name in node.outputs) and any(
            name in varying for name in node.inputs
        ):
            _step_back(node, draft, varying, found)
    draft.origin = ""
    results = [found.get(name) or draft.op("zeros_like", Value(draft, name)) for name in wrt]
    names = [f"{name}.grad" for name in wrt]
    draft.name(results, names, draft.mark())
    return draft.graph([*graph.outputs, *names])


def _with_inputs(graph: Graph, names: Sequence[str]) -> Graph:
    lifted = {name: graph.constants[name] for name in names if name in graph.constants}
    return attrs.evolve(
        graph,
        inputs=(*graph.inputs, *lifted),
        defaults={**graph.defaults, **lifted},
        constants={name: x for name, x in graph.constants.items() if name not in lifted},
    )


def _may_be_float(spec: Spec) -> bool:
    return not isinstance(spec, TensorSpec | UnrankedSpec) or spec.dtype in FLOATS


def _depending_on(wrt: Sequence[str], nodes: Sequence[Node], draft: Draft) -> set[str]:
    """The floats that change smoothly with `wrt`. A shape or a comparison does not."""
    varying = set(wrt)
    for node in nodes:
        op = node.op
        if varying.isdisjoint(node.inputs) or op.name in _IGNORING_ELEMENTS:
            continue
        if not isinstance(op, OpDef) or any("float32" in part.dtypes for part in op.outputs):
            varying.update(name for name in node.outputs if _may_be_float(draft.specs[name]))
    return varying


def _step_back(node: Node, draft: Draft, varying: set[str], found: dict[str, Value]) -> None:
    draft.origin = f"{node.name}.grad"
    try:
        for name, part in _input_gradients(node, draft, varying, found):
            if name in varying:
                found[name] = found[name] + part if name in found else part
    except OpError as error:
        raise at_node(node.name, error) from None


def _covered_outputs(node: Node, op: OpDef) -> Sequence[str]:
    """The outputs whose upstream gradients the gradient op takes. An optional one may be absent."""
    if op.outputs[0].variadic:
        return node.outputs
    return [node.outputs[i] if i < len(node.outputs) else ABSENT for i in op.differentiable]


def _input_gradients(
    node: Node, draft: Draft, varying: set[str], found: dict[str, Value]
) -> Iterable[tuple[str, Value]]:
    op = node.op
    if isinstance(op, Identity):
        return [(node.inputs[0], found[node.outputs[0]])]
    if not isinstance(op, OpDef) or op.gradient is None:
        raise OpError(f"{op.name} has no gradient", op=op.name, constraint="gradient")
    covered = _covered_outputs(node, op)
    for output, name in zip(op.outputs, node.outputs, strict=False):
        if name in found and name not in covered:
            raise OpError(f"{op.name} has no gradient for its output {output.name}", op=op.name)
    differentiable = differentiable_inputs(op)
    sources = []
    for part, name in zip(op.input_slots(len(node.inputs)), node.inputs, strict=True):
        if part in differentiable and name != ABSENT:
            sources.append(name)
        elif name in varying:
            raise OpError(f"{op.name} has no gradient for its input {part.name}", op=op.name)
    gradient_op = lookup(draft.registry or GLOBAL, op.gradient)
    slots = gradient_op.input_slots(len(node.inputs) + len(covered))[len(node.inputs) :]
    upstream = [
        found.get(name) or (None if part.optional else draft.op("zeros_like", Value(draft, name)))
        for part, name in zip(slots, covered, strict=True)
    ]
    inputs = (*node.inputs, *(value.name if value else ABSENT for value in upstream))
    return zip(
        sources, draft.append(gradient_op, inputs, len(sources), node.attributes), strict=True
    )
