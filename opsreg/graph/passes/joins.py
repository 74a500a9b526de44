"""Lets formulas write straight into a concat's result, or into the gradient of a sliced value."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.catalogue.host_inputs import cuts_of, slice_subscript
from opsreg.core.any_size import refuse_recording
from opsreg.core.buffers import empty_join
from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call
from opsreg.core.services import service
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.dispatch.plan import CallPlan
from opsreg.graph.fused import Joined, MakePlan, calls_of
from opsreg.graph.ir import Graph, Node
from opsreg.graph.passes.fusion import fusable_nodes, joined_node, readers_of
from opsreg.graph.passes.groups import joins_in
from opsreg.graph.runtime.context import Runtime

SHORTEST_ROW = 16
"""Shorter rows would leave a formula's vectors part empty, which costs more than a copy."""
_VIEWS = ("expand_dims", "squeeze")


class _Placement(NamedTuple):
    """How each part gets into the whole."""

    direct: dict[int, Any]
    """The subscripts that formulas write through, by the position of their result."""
    copied: list[tuple[int, Any]]
    added: list[tuple[int, Any, TensorSpec]]
    """These overlap earlier parts."""
    needs_zeros: bool


def _placed(parts: Sequence[Any], shape: Sequence[int], arity: int) -> _Placement:
    cut_axes = [a for a, n in enumerate(shape) if any(x.shape[a] != n for *_, x in parts)]
    seen = np.zeros([n if a in cut_axes else 1 for a, n in enumerate(shape)], np.bool_)
    direct, copied, added = {}, [], []
    for at, cut, part in parts:
        is_own = at >= arity and sum(at == other for other, *_ in parts) == 1
        row = math.prod(part.shape[max(cut_axes, default=0) :])
        if seen[cut].any():
            added.append((at, cut, part))
        elif is_own and not 1 < row < SHORTEST_ROW:
            direct[at] = cut
        else:
            copied.append((at, cut))
        seen[cut] = True
    return _Placement(direct, copied, added, bool(added) or not seen.all())


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Assembly(Joined):
    """Some formulas, views, and a join. It gives the whole, and the formulas' other results."""

    def plan(self, call: Call, make_plan: MakePlan) -> CallPlan:
        refuse_recording()  # which elements the parts share is worked out in NumPy
        calls, arity = calls_of(self.members, call.inputs), len(call.inputs)
        *formulas, last = map(make_plan, [*takewhile(lambda x: x.op.formula, calls), calls[-1]])
        xp, parts = last.device.xp, [*self._parts(calls, arity)]
        direct, copied, overlapping, needs_zeros = _placed(parts, sizes_of(call.outputs[0]), arity)
        add = self.members[-1]._replace(operands=(0, 0))
        added = [(at, cut, make_plan(add.resolve([part])).launch) for at, cut, part in overlapping]
        copy = service("copy_into") if last.kernel.name == "cpu" else xp.copyto

        def run(inputs: Sequence[Array], _: object) -> tuple[Array, ...]:
            whole = empty_join(xp, call.outputs[0], inputs)
            values: Any = list(inputs)
            if needs_zeros:
                whole[...] = 0
            for member, formula in zip(self.members, formulas, strict=False):
                ys = [
                    whole[direct[i]].reshape(y.shape) if i in direct else empty_join(xp, y, inputs)
                    for i, y in enumerate(formula.call.outputs, len(values))
                ]
                values += formula.launch([values[at] for at in member.operands], ys)
            for at, cut in copied:
                copy(y := whole[cut], values[at].reshape(y.shape))
            for at, cut, launch in added:
                launch((y := whole[cut], values[at].reshape(y.shape)), [y])
            return whole, *(values[arity + at] for at in self.results[1:])

        return attrs.evolve(last, call=call, launch=run, run=run)

    def _parts(self, calls: Sequence[Call], arity: int) -> Iterator[Any]:
        """Each part's position before any view, its subscript in the whole, and its spec."""
        viewed: dict[Any, Any] = {}
        position = arity
        for member, call in zip(self.members, calls, strict=True):
            sources = [viewed.get(at, at) for at in member.operands]
            name = call.op.name if call.op.formula is None else None  # a user's may have any
            if name in _VIEWS:
                viewed[position] = sources[0]
            elif name == "concat":
                cuts = cuts_of(call.inputs, call.attributes["axis"])
                yield from zip(sources, cuts, call.inputs, strict=True)
            elif name == "strided_slice_bp":
                yield sources[-1], slice_subscript(*call.inputs[:-1]), call.inputs[-1]
            position += len(call.outputs)


def fuse_joins(graph: Graph, runtime: Runtime) -> Graph:
    """A join takes in the formulas whose parts it alone reads, if no other reader comes sooner."""
    joins, readers = joins_in(graph), readers_of(graph)
    free = fusable_nodes(graph).difference(*joins) if joins else set()
    makers = {name: node for node in graph.nodes for name in node.outputs}
    order = {node: at for at, node in enumerate([*graph.nodes, None])}
    replaced: dict[Node, Node | None] = {}
    for join in joins:
        last = join[-1]
        parts = [x.inputs[-1] for x in join if x.calls("strided_slice_bp")] or [*last.inputs]
        own = [name for name in parts if name in makers and {*readers[name]} <= {*join}]
        views = [makers[name] for name in dict.fromkeys(own) if makers[name].calls(*_VIEWS)]
        own += [x.inputs[0] for x in views if x.inputs[0] in makers and readers[x.inputs[0]] == [x]]
        formulas, outputs = [], [*last.outputs]
        for node in dict.fromkeys(makers[name] for name in own if makers[name] in free):
            others = [name for name in node.outputs if name not in own]
            if all(order[reader] > order[last] for name in others for reader in readers[name]):
                formulas.append(node)
                outputs += others
        if formulas or len(join) > 1:
            replaced |= dict.fromkeys([*formulas, *views, *join])
            replaced[last] = joined_node(Assembly, [*formulas, *views, *join], outputs)
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(filter(None, nodes)))
