"""Traces a gradient op: by its rule, from its formula, or by differentiating its definition."""

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np

from opsreg.core.draws import is_users, may_draw
from opsreg.core.dtypes import FLOATS, INTEGERS, DType
from opsreg.core.errors import OpError
from opsreg.core.gradient import carries_gradient
from opsreg.core.opdef import Definition, OpDef, as_tuple
from opsreg.graph.autodiff.formulas import formula_gradients
from opsreg.graph.autodiff.reverse import pull_back
from opsreg.graph.draft import Value


class GradientCall:
    """A call of a gradient op, in the tracer's draft."""

    def __init__(
        self, draft: Any, op: OpDef, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> None:
        assert op.definition and op.definition.forward
        self._draft, self._op, self._attributes = draft, op, attributes
        self._rule: Definition = op.definition
        self._forward: OpDef = op.definition.forward
        first = len(self._forward.inputs) if op.inputs[-1].variadic else len(inputs) - op.upstream
        count = first - len(self._rule.outputs) * self._rule.is_given_outputs
        self._own = list(inputs[:count])
        self._saved, self._upstream = inputs[count:first], inputs[first:]

    def outputs(self) -> list[Value]:
        own, parts = self._own, self._forward.input_slots(len(self._own))
        slots = [at for at, part in enumerate(parts) if carries_gradient(part)]
        dtypes = {at: self._float_dtype(own[at]) for at in slots if own[at] is not None}
        wanted = list(compress(dtypes, self._rule.wanted or repeat(True)))
        # The gradient of an integer input is that of the same numbers as floats. A mask stays one,
        # and so do a built-in op's indices, which a narrow float would round to other places.
        for at, dtype in dtypes.items():
            is_index = parts[at].name == "indices" and not is_users(self._forward)
            if own[at].dtype in INTEGERS and not is_index:
                own[at] = own[at].astype(dtype)
        if self._rule.function is not None:
            results = self._by_rule(tuple(at in wanted for at in slots))
            found = _by_input(results, slots, list(dtypes))
        elif self._forward.definition is None:
            results = formula_gradients(self._forward, own, self._upstream, self._attributes)
            found = dict(zip(slots, results, strict=True))
        else:
            found = dict(zip(wanted, self._derived(wanted), strict=True))
        return [
            self._zeros(own[at], dtypes[at])
            if found[at] is None
            else self._draft.traced(found[at], dtypes[at])
            for at in wanted
        ]

    def _float_dtype(self, x: Value) -> DType:
        if x.dtype in FLOATS:
            return x.dtype
        first = 0 if self._forward.upstream else self._forward.differentiable[0]
        y: Value = self._forward_outputs()[first]
        return y.dtype if y.dtype in FLOATS else self._upstream[0].dtype

    def _forward_outputs(self) -> dict[int, Any]:
        """By position, as an optional one may be absent. It takes no place among the draws."""
        key, self._draft.key = self._draft.key, None
        outputs = as_tuple(self._draft.op(self._forward, *self._own, **self._attributes))
        self._draft.key = key
        return dict(enumerate(outputs))

    def _zeros(self, like: Value, dtype: DType) -> Any:
        return self._draft.op("broadcast_to", self._draft.constant(np.zeros((), dtype)), like.shape)

    def _by_rule(self, wanted: tuple[bool, ...]) -> list[Any]:
        draft, rule, forward = self._draft, self._rule, self._forward
        upstream, saved = list(self._upstream), self._saved
        if any(g is None for g in upstream):  # an author's rule gets zeros for those
            for at, y in enumerate(map(self._forward_outputs().get, forward.differentiable)):
                if upstream[at] is None and y is not None:
                    upstream[at] = self._zeros(y, y.dtype)
        mark, draft.key = draft.mark(), None  # its calls have no place in the forward pass
        if rule.outputs and not rule.is_given_outputs:
            saved = list(map(self._forward_outputs().get, rule.outputs))
        named = {forward.outputs[at].name: y for at, y in zip(rule.outputs, saved, strict=True)}
        named |= {"wanted": wanted} if rule.asks_wanted else {}
        results = draft.results(rule.function, self._own + upstream, {**self._attributes, **named})
        draws = may_draw(forward) and draft.first_draw(mark)
        if draws and draft.would_draw(forward, self._own, self._attributes):
            raise OpError("its own gradient would draw other numbers than the forward call")
        return list(results)

    def _derived(self, wanted: Sequence[int]) -> list[Value]:
        """Traces the forward definition, and then differentiates that in reverse mode."""
        draft, op, mark = self._draft, self._op, self._draft.mark()
        assert self._forward.definition is not None
        draft.callees = self._forward.definition.callees
        outputs = draft.outputs(self._forward, self._own, self._attributes)
        if name := draft.first_draw(mark):
            others = "" if draft.key else "differentiate with graph.gradients or opsreg.torch, "
            raise OpError(
                f"its gradient would draw {name}'s random numbers again: "
                f"{others}give that op a seed, or pass the numbers in as an input"
            )
        positions = range(len(outputs)) if op.inputs[-1].variadic else op.differentiable
        pairs = zip(positions, self._upstream, strict=False)
        seeds = [(outputs[position].name, g) for position, g in pairs if g is not None]
        sources = [self._own[at].name for at in wanted]
        return pull_back(draft, draft.nodes[mark.nodes :], seeds, sources)


def _by_input(results: Sequence[Any], slots: list[int], present: list[int]) -> dict[int, Any]:
    """A rule may give None for the gradient of an absent input, or leave it out."""
    for positions in (slots, present):
        if len(results) == len(positions):
            return dict(zip(positions, results, strict=True))
    given = [dx for dx in results if dx is not None]
    if len(given) != len(present):
        raise OpError(f"expected {len(present)} gradients, one for each input, got {len(results)}")
    return dict(zip(present, given, strict=True))
