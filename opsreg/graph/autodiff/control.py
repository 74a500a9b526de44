"""The gradients of If, Scan, a Loop that only counts, and deferred nodes: each is one again."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.dtypes import FLOATS, compute_dtype
from opsreg.core.errors import OpError
from opsreg.core.spec import TensorSpec
from opsreg.graph.autodiff.reverse import construct_gradients, pull_through
from opsreg.graph.constructs.bodies import Body
from opsreg.graph.constructs.control import BatchedScan, If, Loop, Scan
from opsreg.graph.constructs.deferred import Deferred
from opsreg.graph.constructs.stepping import Along, is_pure, scanned
from opsreg.graph.definitions.tracing import node_draws
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Graph, Spec, Unknown, UnrankedSpec, conflict, describe
from opsreg.graph.runtime.session import Session

Upstream = Mapping[int, Value]


def _refusal(name: str, reason: str) -> OpError:
    return OpError(f"{name} has no gradient {reason}", op=name, constraint="gradient")


def _pulled(
    draft: Draft, name: str, body: Body, inputs: Sequence[Value], wanted: Any, upstream: Upstream
) -> list[Value]:
    """Add the body's nodes again, and then the gradients of its inputs at the wanted positions."""

    def build(own: list[Any]) -> list[Value]:
        mark, outputs = draft.mark(), draft.inline(body.graph, own)
        if any(node_draws(node, draft) for node in draft.nodes[mark.nodes :]):
            raise _refusal(name, "if it draws random numbers: draw them outside, and pass them in")
        return outputs

    return pull_through(draft, build, inputs, wanted, upstream)


@construct_gradients.register
def _of_if(op: If, draft: Draft, inputs: Any, wanted: Sequence[int], upstream: Upstream) -> Any:
    captured = [*inputs, *upstream.values()]

    def gradient(body: Body, positions: Sequence[int]) -> Body:
        inner, specs = Draft(draft.registry), [draft.specs[x.name] for x in captured]
        try:
            body.output_specs([specs[at] for at in positions])
        except OpError:  # a branch may be invalid for the shapes that skip it
            specs = [None] * len(specs)
        values = [inner.input(str(at), spec) for at, spec in enumerate(specs)]
        own = [at for at in positions if at in wanted]
        seeds = dict(zip(upstream, values[len(inputs) :], strict=True))
        arguments = [values[at] for at in positions]
        found = _pulled(inner, "If", body, arguments, list(map(positions.index, own)), seeds)
        given = dict(zip(own, found, strict=True))
        results = [given.get(at) or inner.op("zeros_like", values[at]) for at in wanted]
        graph = inner.graph([x.name for x in results])
        return Body.of(graph.between(graph.inputs, graph.outputs), len(values))

    branches = [gradient(*branch) for branch in op.branches(range(len(inputs)))]
    return draft.construct(If(*branches), [inputs[0], *captured, *captured], len(wanted))


@construct_gradients.register
def _of_scan(op: Scan, draft: Draft, inputs: Any, wanted: Sequence[int], upstream: Upstream) -> Any:
    """One Scan keeps each step's state. Another goes back over them, and repeats each step."""
    if isinstance(op, BatchedScan):
        raise _refusal("Scan", "in opset 8")
    if not all(isinstance(draft.specs[x.name], TensorSpec) for x in inputs):
        return construct_gradients(_WhenRanked(op), draft, inputs, wanted, upstream)
    count, arity = op.state_count, op.body.arity
    state, captured = inputs[:count], inputs[arity:]
    xs = list(map(Along, inputs[count:arity], op.scan_input_axes, op.scan_input_directions))
    carried = _carriers(op, state, wanted, upstream)
    summed = [at for at in wanted if at >= arity]
    sliced = [at for at in wanted if count <= at < arity]
    layouts = list(zip(op.scan_output_axes, op.scan_output_directions, strict=True))
    stacked = {at: Along(g, *layouts[at - count]) for at, g in upstream.items() if at >= count}

    def forward(before: list[Value], slices: list[Value]) -> Any:
        after = draft.inline(op.body.graph, [*before, *slices, *captured])[:count]
        for old, new in zip(before, after, strict=True):
            if conflict(draft.specs[old.name], draft.specs[new.name]):
                change = f"{describe(old.spec)} to {describe(new.spec)}"
                raise _refusal(op.name, f"if its state changes from {change}")
        return after, list(map(Along, before))

    def backward(totals: list[Value], slices: list[Value]) -> Any:
        seeds = dict(zip(carried, totals, strict=False))
        seeds.update(zip(stacked, slices[arity:], strict=True))
        positions, own = [*carried, *summed, *sliced], [*slices[:arity], *captured]
        found = _pulled(draft, op.name, op.body, own, positions, seeds)
        parts = [as_dtype_of(g, total.dtype) for g, total in zip(found, totals, strict=False)]
        sums = [total + g for total, g in zip(totals, parts, strict=True)][len(carried) :]
        pairs = zip(sliced, found[len(totals) :], strict=True)
        return parts[: len(carried)] + sums, [_back(xs[at - count], g) for at, g in pairs]

    def zeros(at: int) -> Any:
        return draft.op("zeros_like", inputs[at])

    history = scanned(draft, forward, state, xs)[count:] if count else []
    totals = [upstream[at] if at in upstream else zeros(at) for at in carried]
    totals += [as_dtype_of(zeros(at), compute_dtype(inputs[at].dtype)) for at in summed]
    steps = [_back(x, x.value) for x in (*map(Along, history), *xs, *stacked.values())]
    results = scanned(draft, backward, totals, steps) if totals or sliced else []
    given = dict(zip([*carried, *summed, *sliced], results, strict=True))
    return [as_dtype_of(given[at], inputs[at].dtype) if at in given else zeros(at) for at in wanted]


def _back(like: Along, value: Value) -> Along:
    return Along(value, like.axis, int(not like.backwards))


def _carriers(op: Scan, state: Sequence[Value], wanted: Any, upstream: Upstream) -> list[int]:
    """The parts of the state that lie between a wanted input and an output with a gradient."""
    graph = op.body.graph
    reads = [set(map(graph.inputs.index, graph.between([], [y]).inputs)) for y in graph.outputs]
    floats = [at for at, x in enumerate(state) if x.dtype in FLOATS]
    varying, needed = set(wanted), set(upstream)
    for _ in floats:
        varying.update([at for at in floats if reads[at] & varying])
        needed.update([at for at in floats if any(at in reads[y] for y in needed)])
    return [at for at in floats if at in varying and at in needed]


@construct_gradients.register
def _of_loop(op: Loop, draft: Draft, inputs: Any, wanted: Sequence[int], upstream: Upstream) -> Any:
    return construct_gradients(_WhenRanked(op), draft, inputs, wanted, upstream)


@attrs.frozen(eq=False)
class _WhenRanked(Deferred):
    """A Scan, or a Loop as one, once the ranks and dtypes of its inputs are known."""

    op: Scan | Loop

    @property
    def name(self) -> str:
        return self.op.name

    def build(self, draft: Draft, inputs: Any) -> Sequence[Value]:
        for x in (x for x in inputs if x is not None and not isinstance(x.spec, TensorSpec)):
            if isinstance(x.spec, UnrankedSpec | None):
                raise Unknown(x.name, "rank")
            raise _refusal(self.name, f"if it takes {describe(x.spec)}")
        if isinstance(self.op, Loop):
            return _as_scan(draft, self.op, inputs)
        return draft.construct(self.op, inputs, self.op.output_count)


def _as_scan(draft: Draft, op: Loop, inputs: Any) -> Sequence[Value]:
    limit, condition, *state = inputs[: op.body.arity]
    refusal = _refusal("Loop", "unless it has a trip count, and a condition that is always true")
    if limit is None or not (condition is None or _is_true(draft, condition)):
        raise refusal
    counter, flag = op.first_specs([None] * len(inputs))[:2]

    def step(before: list[Value], slices: list[Value]) -> Any:
        number = slices[0].reshape(getattr(counter, "shape", ()))
        true = draft.constant(np.full(getattr(flag, "shape", ()), True))
        own = [number, true, *before, *inputs[op.body.arity :]]
        goes_on, *after = draft.inline(op.body.graph, own)
        if condition is not None and not _is_true(draft, goes_on):
            raise refusal
        return after[: len(state)], list(map(Along, after[len(state) :]))

    return scanned(draft, step, state, [Along(draft.op("range", 0, limit.reshape(()), 1))])


def _is_true(draft: Draft, condition: Value) -> bool:
    """Whether constants alone make it so."""
    part: Graph = attrs.evolve(draft.graph([]), defaults={}).between([], [condition.name])
    if part.inputs or not all(is_pure(node, part) for node in part.nodes):
        return False
    draft.pinned.update(part.constants)
    return bool(Session(part).run({})[condition.name].all())


@construct_gradients.register
def _of_deferred(op: Deferred, draft: Draft, inputs: Any, wanted: Any, upstream: Any) -> Any:
    gradient = DeferredGradient(op, len(inputs), tuple(wanted), tuple(upstream))
    return draft.construct(gradient, [*inputs, *upstream.values()], len(wanted))


@attrs.frozen(eq=False)
class DeferredGradient(Deferred):
    """The gradient of a deferred node, which waits for as much to be known as that node does."""

    forward: Deferred
    arity: int
    wanted: tuple[int, ...]
    """The positions of the inputs to give gradients for."""
    used: tuple[int, ...]
    """Those of the outputs whose upstream gradients follow the inputs."""

    @property
    def name(self) -> str:
        return f"{self.forward.name}_bp"

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [specs[position] for position in self.wanted]

    def build(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value]:
        own, upstream = inputs[: self.arity], zip(self.used, inputs[self.arity :], strict=True)
        build = partial(self.forward.build, draft)
        return pull_through(draft, build, own, self.wanted, dict(upstream))
