"""Reverse-mode differentiation, from the `_bp` ops that declarations name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import singledispatch
from typing import Any, NamedTuple

from opsreg.core.draws import keyed
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import OpError
from opsreg.core.gradient import carries_gradient, gradient_after, higher_gradient
from opsreg.core.opdef import OpDef
from opsreg.core.registry import cached_with_op
from opsreg.core.spec import TensorSpec
from opsreg.graph.autodiff.straight_through import straight_through
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import ABSENT, Construct, Identity, Node, Spec, UnrankedSpec, at_node

_IGNORING_ELEMENTS = ("zeros_like", "ones_like", "eye_like", "stop_gradient")


@singledispatch
def construct_gradients(
    op: Construct, draft: Draft, inputs: Any, wanted: Sequence[int], upstream: Mapping[int, Value]
) -> Sequence[Value]:
    """Add the gradients of the inputs at the wanted positions, given those of some outputs."""
    raise NotImplementedError


@construct_gradients.register
def _of_identity(op: Identity, draft: Draft, inputs: Any, wanted: Any, upstream: Any) -> Any:
    return [upstream[0]]


def pull_back(
    draft: Draft, nodes: Sequence[Node], seeds: Iterable[tuple[str, Value]], wrt: Sequence[str]
) -> list[Value]:
    """Add the gradient of each of `wrt`, given the upstream gradients of some values of `nodes`."""
    nodes = straight_through(nodes, draft.specs)
    sweep = _Sweep(draft, _depending_on(wrt, nodes, draft))
    sweep.accumulate(seeds)
    steps = list(sweep.steps(nodes))
    blockers = {why: node for node, used in reversed(steps) if (why := sweep.blocker(node, used))}
    if blockers:
        first = next(iter(blockers.values())).op.name
        reasons = "; ".join(f"node {node.name!r}: {why}" for why, node in blockers.items())
        raise OpError(reasons, op=first, constraint="gradient")
    origin = draft.origin
    for node, _ in steps:
        draft.origin = f"{node.name}.grad"
        try:
            sweep.accumulate(sweep.input_gradients(node))
        except OpError as error:
            raise at_node(node.name, error) from None
    draft.origin = origin
    return [sweep.gradient(name) for name in wrt]


def pull_through(
    draft: Draft,
    build: Callable[[list[Any]], Sequence[Value]],
    inputs: Sequence[Any],
    wanted: Sequence[int],
    upstream: Mapping[int, Value | None],
) -> list[Value]:
    """Add what `build` makes of the inputs, and then the gradients at the wanted positions."""
    # A name each, so that a value that is two of the inputs gets each one's gradient once.
    own = list(inputs)
    for at in wanted:
        (own[at],) = draft.construct(Identity(), [inputs[at]])
    mark, outputs = draft.mark(), build(own)
    seeds = [(outputs[at].name, g) for at, g in upstream.items() if g is not None]
    return pull_back(draft, draft.nodes[mark.nodes :], seeds, [own[at].name for at in wanted])


class Gradient(NamedTuple):
    """The gradient op of a call, and where its arguments and results belong."""

    op: OpDef
    kept: Sequence[int]
    """The positions of the outputs that it takes after the call's inputs."""
    covered: Sequence[int]
    """Those of the outputs whose upstream gradients come last. Some may be beyond the call's."""
    sources: Sequence[int]
    """Those of the inputs that its results are the gradients of."""


@cached_with_op
def gradient_of(op: OpDef, present: tuple[bool, ...], output_count: int) -> Gradient | None:
    """For any op's call, in which these inputs are present."""
    gradient, kept = gradient_after(op) if op.gradient else (None, [])
    if gradient is None:
        gradient = higher_gradient(op.unkeyed or op, len(present) - bool(op.unkeyed))
        if gradient is None:
            return None
        gradient = keyed(gradient) if op.unkeyed else gradient
    covered = range(output_count) if gradient.inputs[-1].variadic else gradient.differentiable
    slots = enumerate(op.input_slots(len(present)))
    sources = [at for at, part in slots if present[at] and carries_gradient(part)]
    return Gradient(gradient, kept, covered, sources)


def why_no_gradient(op: OpDef) -> str:
    reason = ", since it is a kernel: a higher order needs a gradient_rule written in ops"
    return f"{op.name} has no gradient{reason if op.upstream else ''}"


def may_be_float(spec: Spec) -> bool:
    return not isinstance(spec, TensorSpec | UnrankedSpec) or spec.dtype in FLOATS


def _depending_on(wrt: Sequence[str], nodes: Sequence[Node], draft: Draft) -> set[str]:
    """The floats that change smoothly with `wrt`. A shape or a comparison does not."""
    varying = {name for name in wrt if may_be_float(draft.specs[name])}
    for node in nodes:
        op = node.op
        if varying.isdisjoint(node.inputs) or op.name in _IGNORING_ELEMENTS:
            continue
        if not isinstance(op, OpDef) or any("float32" in part.dtypes for part in op.outputs):
            varying.update(name for name in node.outputs if may_be_float(draft.specs[name]))
    return varying


class _Sweep:
    def __init__(self, draft: Draft, varying: set[str]) -> None:
        self._draft = draft
        self._varying = varying
        self._found: dict[str, Value] = {}

    def accumulate(self, parts: Iterable[tuple[str, Value]]) -> None:
        for name, part in parts:
            if name in self._varying:
                self._found[name] = self._found[name] + part if name in self._found else part

    def gradient(self, name: str) -> Value:
        if name not in self._found:
            self._found[name] = self._draft.op("zeros_like", Value(self._draft, name))
        return self._found[name]

    def steps(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, set[str]]]:
        """The nodes that a gradient flows through, last first, with the outputs that it enters."""
        reached = set(self._found)
        for node in reversed(nodes):
            used = reached.intersection(node.outputs)
            if used and not self._varying.isdisjoint(node.inputs):
                reached.update(self._varying.intersection(node.inputs))
                yield node, used

    def blocker(self, node: Node, used: set[str]) -> str | None:
        op = node.op
        if not isinstance(op, OpDef):
            is_known = isinstance(op, tuple(construct_gradients.registry.keys() - {object}))
            return None if is_known else f"{op.name} has no gradient"
        gradient = gradient_of(op, tuple(map(bool, node.inputs)), len(node.outputs))
        if gradient is None:
            return why_no_gradient(op)
        for at, (output, name) in enumerate(zip(op.outputs, node.outputs, strict=False)):
            if name in used and at not in gradient.covered:
                return f"{op.name} has no gradient for its output {output.name}"
        for part, name in zip(op.input_slots(len(node.inputs)), node.inputs, strict=True):
            if name in self._varying and not carries_gradient(part):
                return f"{op.name} has no gradient for its input {part.name}"
        return None

    def input_gradients(self, node: Node) -> Iterable[tuple[str, Value]]:
        op = node.op
        if isinstance(op, OpDef):
            return self._of_op(node, op)
        wanted = [i for i, name in enumerate(node.inputs) if name in self._varying]
        upstream = {i: self._found[y] for i, y in enumerate(node.outputs) if y in self._found}
        inputs = list(map(self._draft.value, node.inputs))
        results = construct_gradients(op, self._draft, inputs, wanted, upstream)
        return zip([node.inputs[i] for i in wanted], results, strict=True)

    def _of_op(self, node: Node, op: OpDef) -> Iterable[tuple[str, Value]]:
        gradient = gradient_of(op, tuple(map(bool, node.inputs)), len(node.outputs))
        assert gradient is not None
        outputs = defaultdict(lambda: ABSENT, enumerate(node.outputs))  # some are optional
        inputs = [*node.inputs, *(outputs[at] for at in gradient.kept)]
        slots = gradient.op.input_slots(len(inputs) + len(gradient.covered))[len(inputs) :]
        for part, at in zip(slots, gradient.covered, strict=True):
            is_needed = outputs[at] in self._found or not part.optional
            inputs.append(self.gradient(outputs[at]).name if is_needed else ABSENT)
        sources = [node.inputs[at] for at in gradient.sources]
        results = self._draft.append(gradient.op, tuple(inputs), len(sources), node.attributes)
        return zip(sources, results, strict=True)
