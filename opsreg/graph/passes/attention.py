"""Recognises attention that an exporter spelt out, and runs it without storing the scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, Call, Runner
from opsreg.core.registry import BUILTINS, GLOBAL, has_added_kernels, lookup
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.binding import bind_attributes
from opsreg.dispatch.plan import CallPlan
from opsreg.dispatch.validation import resolve
from opsreg.graph.fused import Joined, MakePlan, calls_of
from opsreg.graph.ir import Graph, Node
from opsreg.graph.passes.fusion import Readers, fused_node, joined_node, readers_of
from opsreg.graph.passes.patterns import Found, Op, replaced, scalar
from opsreg.graph.runtime.context import Runtime

FEWEST_SCORES = 2**17
"""Fewer stay in cache anyway."""
FEWEST_QUERIES = 8

_PRODUCT = Op("matmul", "q", "keys", label="product")
_SCALED = [
    Op("divide", _PRODUCT, "divisor", label="scaling"),
    Op("multiply", _PRODUCT, "factor", label="scaling"),
    _PRODUCT,
]
_SOFTMAX = Op("_softmax", [Op("add", _SCALED, "mask", label="masking"), *_SCALED], label="softmax")
_SAFE = Op("select", Op("isnan", _SOFTMAX, label="test"), "zero", _SOFTMAX, label="choice")
_ATTENTION = Op("matmul", [_SAFE, _SOFTMAX], "v")
_STEPS = ("scaling", "masking", "softmax", "test", "choice")
_PLAIN = {"transpose_x": False, "transpose_y": False, "transpose_z": False, "alpha": 1, "beta": 0}


class Form(NamedTuple):
    scale: float
    has_mask: bool
    zeroes_nan: bool
    """Whether a weight that is NaN counts as 0."""


@attrs.frozen(eq=False, repr=False, kw_only=True)
class SpeltAttention(Joined):
    """It takes q, the transposed keys, the formula's other inputs with a mask first, and v."""

    form: Form

    def plan(self, call: Call, make_plan: MakePlan) -> CallPlan:
        calls = calls_of(self.members, call.inputs)
        first, weighing, last = map(make_plan, calls)

        def in_turn(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
            weights = weighing.run((*first.launch(inputs[:2], None), *inputs[2:-1]), None)
            return last.launch((*weights, inputs[-1]), outs)

        launch: Runner = in_turn
        if (whole := self._as_attention(call, calls)) is not None:
            zeros = {"may_be_zero": self.form.zeroes_nan}
            test = resolve(lookup(BUILTINS, "_has_usual_rows"), whole.outputs, zeros)
            launch = self._unless_unusual(make_plan(whole).launch, make_plan(test).launch, in_turn)
        return attrs.evolve(last, call=call, launch=launch, run=launch)

    def _as_attention(self, call: Call, steps: Sequence[Call]) -> Call | None:
        (q, keys, *others, v), (scores,) = call.inputs, steps[0].outputs
        mask = others[0] if self.form.has_mask else None
        is_plain = q.rank == 4 and q.shape[:2] == keys.shape[:-2] == v.shape[:-2]
        if not is_plain or steps[1].outputs != (scores,) or q.shape[2] < FEWEST_QUERIES:
            return None
        if (scores.size or 0) < FEWEST_SCORES or (mask and mask.shape[-1:] != keys.shape[-1:]):
            return None
        op = lookup(BUILTINS, "attention")
        k = TensorSpec(keys.shape[:2] + keys.shape[:1:-1], q.dtype)
        try:
            scaled = bind_attributes(op, {"scale": self.form.scale})
            return resolve(op, [q, k, v, mask, None, None, None], scaled)
        except OpError:
            return None

    def _unless_unusual(self, fused: Runner, is_usual: Runner, in_turn: Runner) -> Runner:
        """The op and its spelling differ on a query that sees no key, or has a score of NaN."""

        def launch(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
            q, keys, *others, v = inputs
            mask = others[0] if self.form.has_mask else None
            (y,) = fused((q, keys.swapaxes(2, 3), v, mask, None, None, None), outs)
            (flag,) = is_usual((y,), None)
            if recorder := buffers.recorder():
                recorder.expect(flag, True)
            return (y,) if recorder or flag.item() else in_turn(inputs, outs)

        return launch


def fuse_attention(graph: Graph, runtime: Runtime) -> Graph:
    """softmax(q @ k * scale + mask) @ v, in float32, takes memory linear in the lengths."""
    if runtime.device is not CPU or "fuse_formulas" not in runtime.passes:
        return graph
    readers = readers_of(graph)

    def replacement(last: Node, found: Found) -> Node | None:
        first, steps = found["product"], [found[label] for label in _STEPS if label in found]
        form = _form(found, graph)
        if form is None or not _stands_alone([first, *steps, last], readers, graph):
            return None
        formula = fused_node(steps, last.inputs[:1], graph, first=first.outputs[0])
        if form.has_mask and formula.inputs[1:2] != (found["mask"],):
            return None
        return joined_node(SpeltAttention, [first, formula, last], last.outputs, form=form)

    fused = replaced(graph, _ATTENTION, replacement)
    return graph if fused.nodes == graph.nodes else fused.between(fused.inputs, fused.outputs)


def _form(found: Found, graph: Graph) -> Form | None:
    numbers = {"divisor": 1.0, "factor": 1.0, "zero": 0.0}
    for label in numbers.keys() & found.keys():
        if (number := scalar(graph, found[label], found["product"].outputs[0])) is None:
            return None
        numbers[label] = number
    divisor, factor, zero = numbers.values()
    are_usual = zero == 0 and 0 < divisor < math.inf and 0 < factor < math.inf
    if not are_usual or found["softmax"].attributes["axes"] != (-1,):
        return None
    return Form(factor / divisor, "mask" in found, "zero" in found)


def _stands_alone(nodes: list[Node], readers: Readers, graph: Graph) -> bool:
    """Whether they are plain float32, and nothing else reads what passes between them."""
    first, *_, last = nodes
    inner = (name for node in nodes[:-1] for name in node.outputs)
    names = (name for node in nodes if node.op.name != "select" for name in node.inputs)
    return (
        first.attributes == last.attributes == _PLAIN
        and all(set(readers[name]) <= set(nodes) for name in inner)
        and all(getattr(graph.specs.get(name), "dtype", bool) == FLOAT32 for name in names)
        and not has_added_kernels(graph.registry or GLOBAL, lookup(BUILTINS, "matmul"))
    )
