"""Ops that a Session makes of several nodes. Each checks a call just as its members would."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.kernel import Call, Device, Runner
from opsreg.core.opdef import Input, OpDef, Output, Rule, Traceable
from opsreg.core.registry import Registry
from opsreg.core.spec import Shape, TensorSpec
from opsreg.dispatch.plan import CallPlan, make_plan
from opsreg.dispatch.validation import resolve
from opsreg.formula.expr import Expr, rewrite
from opsreg.formula.tracing import Formula

FAMILY = "fused"
CACHED_OPS = 1024
"""Like groups get the same op, so that a model's repeated layers share their plans."""


class Member(NamedTuple):
    """One call within a fused op."""

    op: OpDef
    attributes: tuple[tuple[str, Any], ...]
    operands: tuple[int, ...]
    """Positions among the fused op's inputs, which are followed by the members' results."""

    def resolve(self, specs: Sequence[TensorSpec | None]) -> Call:
        return resolve(self.op, [specs[i] for i in self.operands], dict(self.attributes))


def _calls(members: Sequence[Member], inputs: Sequence[TensorSpec | None]) -> Iterator[Call]:
    specs = list(inputs)
    for member in members:
        call = member.resolve(specs)
        specs.extend(call.outputs)
        yield call


def _fields(members: Sequence[Member], inputs: Sequence[Input]) -> dict[str, Any]:
    names = tuple(part.name for part in inputs)

    def infer(**specs: TensorSpec | None) -> tuple[TensorSpec, ...]:
        *_, last = _calls(members, list(specs.values()))
        return last.outputs

    return {
        "name": "+".join(member.op.name for member in members),
        "family": FAMILY,
        "doc": "",
        "inputs": tuple(inputs),
        "outputs": (Output("y"),),
        "infer": Rule(infer, names),
    }


@lru_cache(maxsize=CACHED_OPS)
def fused_formula(members: tuple[Member, ...], arity: int) -> OpDef:
    """The formula of formulas. An input that a member aligns must serve that member alone."""
    inputs = [Input(f"x{position}", FLOATS) for position in range(arity)]
    values = {
        f"a{number}_{position}": dict(member.attributes)[name]
        for number, member in enumerate(members)
        for position, name in enumerate(_formula(member).scalars)
    }

    def compose(*leaves: Expr, **scalars: Expr) -> Expr:
        known = list(leaves)
        for number, member in enumerate(members):
            known.append(_substituted(member, known, scalars, f"a{number}_"))
        return known[-1]

    def align(**specs: TensorSpec) -> dict[str, Shape]:
        return {
            inputs[member.operands[position]].name: shapes[part.name]
            for member, call in zip(members, _calls(members, list(specs.values())), strict=True)
            if member.op.align and (shapes := member.op.align(call.arguments))
            for position, part in enumerate(member.op.inputs)
            if part.name in shapes
        }

    aligns = any(member.op.align for member in members)
    return OpDef(
        **_fields(members, inputs),
        attributes=tuple(Attribute(name, "float", value) for name, value in values.items()),
        formula=Formula(compose, arity, tuple(values)),
        align=Rule(align, tuple(part.name for part in inputs)) if aligns else None,
    )


def _formula(member: Member) -> Traceable:
    assert member.op.formula is not None
    return member.op.formula


def _substituted(
    member: Member, known: Sequence[Expr], scalars: Mapping[str, Expr], prefix: str
) -> Expr:
    def leaf(expr: Expr) -> Expr | None:
        if expr.kind == "input":
            return known[member.operands[int(expr.value)]]
        return scalars[f"{prefix}{expr.value}"] if expr.kind == "attribute" else None

    return rewrite(_formula(member).trace(dict(member.attributes)), leaf)[0]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class WithEpilogue(OpDef):
    """An op and then a formula of its result. The formula's other inputs follow the op's."""

    members: tuple[Member, Member]

    def plan(
        self, call: Call, device: Device, registry: Registry, forced: str | None, **options: bool
    ) -> CallPlan:
        """One kernel where the op's own can take the formula in, and otherwise one each."""
        head, tail = _calls(self.members, call.inputs)
        first = make_plan(head, device, registry, forced, **options)
        launch = None
        if first.kernel.bind_fused and tail.outputs == head.outputs:
            launch = first.kernel.bind_fused(head, tail, device)
        launch = launch or _in_turn(first, make_plan(tail, device, registry, forced, **options))
        return attrs.evolve(first, call=call, launch=launch, run=launch)


@lru_cache(maxsize=CACHED_OPS)
def with_epilogue(head: Member, formula: OpDef) -> WithEpilogue:
    own = len(head.operands)
    count = own + len(formula.inputs) - 1
    scalars = tuple((each.name, each.default) for each in formula.attributes)
    members = head, Member(formula, scalars, (count, *range(own, count)))
    parts = (*head.op.inputs, *formula.inputs[1:])
    inputs = [attrs.evolve(part, name=f"x{position}") for position, part in enumerate(parts)]
    return WithEpilogue(**_fields(members, inputs), members=members)


def _in_turn(first: CallPlan, second: CallPlan) -> Runner:
    own = len(first.call.inputs)

    def launch(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        return second.run((*first.launch(inputs[:own], None), *inputs[own:]), outs)

    return launch
