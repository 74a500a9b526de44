"""Ops that a Session makes of several nodes. Each checks a call just as its members would."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import attrs

from opsreg.core.any_size import for_any_size
from opsreg.core.attributes import Attribute, ExactKey
from opsreg.core.dtypes import NUMBERS, Array, DType
from opsreg.core.kernel import Call
from opsreg.core.opdef import Input, OpDef, Output, Rule
from opsreg.core.registry import cached_with_op
from opsreg.core.rules import broadcast_shapes, broadcasts_conflict
from opsreg.core.spec import Shape, TensorSpec
from opsreg.dispatch.plan import CallPlan
from opsreg.dispatch.validation import resolve
from opsreg.formula import cast
from opsreg.formula.expr import Expr, substituted, walk
from opsreg.formula.rounding import discontinuous_inputs, step_result
from opsreg.formula.specialising import spelt_out
from opsreg.formula.tracing import Formula, formula_of

MakePlan: TypeAlias = Callable[..., CallPlan]
"""`dispatch.plan.make_plan`, with the device and the like already given."""


class Number(NamedTuple):
    """A constant operand, which becomes an attribute and so need not be loaded."""

    value: float
    dtype: DType


class Member(NamedTuple):
    """One call within a fused op."""

    op: OpDef
    attributes: tuple[tuple[str, Any], ...]
    operands: tuple[int | Number, ...]
    """Positions among the fused op's inputs, which are followed by the members' results."""
    input_dtypes: tuple[DType, ...] = ()
    output_dtypes: tuple[DType, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Members are cache keys, in which -0.0 is not 0.0."""
        return ExactKey(self) == other

    def __hash__(self) -> int:
        return tuple.__hash__(self)

    def resolve(self, specs: Sequence[TensorSpec | None]) -> Call:
        given = [specs[x] if isinstance(x, int) else TensorSpec((), x.dtype) for x in self.operands]
        return resolve(self.op, given, dict(self.attributes))

    @property
    def scalars(self) -> list[float | None]:
        """The values of its formula's attribute leaves, and then of its constant operands."""
        own = [dict(self.attributes)[name] for name in formula_of(self.op).scalars]
        return [*own, *(x.value for x in self.operands if isinstance(x, Number))]

    @property
    def tested(self) -> list[int]:
        """The operands that something discontinuous in it reads."""
        positions = discontinuous_inputs(self.op, dict(self.attributes))
        return [x for i, x in enumerate(self.operands) if i in positions and isinstance(x, int)]

    def results(self, known: Sequence[Expr], scalars: Sequence[Expr]) -> tuple[Expr, ...]:
        formula = formula_of(self.op)
        numbers = iter(scalars[len(formula.scalars) :])
        operands = [
            known[x] if isinstance(x, int) else cast(next(numbers), x.dtype) for x in self.operands
        ]
        roots = formula.trace(dict(self.attributes))
        roots = spelt_out(self.op, roots, self.input_dtypes, self.output_dtypes)
        return substituted(roots, operands, scalars)


def calls_of(members: tuple[Member, ...], inputs: tuple[TensorSpec | None, ...]) -> list[Call]:
    specs, calls = list(inputs), []
    for member in members:
        calls.append(member.resolve(specs))
        specs.extend(calls[-1].outputs)
    return calls


def joined_fields(
    members: tuple[Member, ...], inputs: Sequence[Input], results: Sequence[int]
) -> dict[str, Any]:
    """`results` are the outputs' positions among the members' results."""

    def infer(**specs: TensorSpec | None) -> list[TensorSpec]:
        every = [spec for call in calls_of(members, tuple(specs.values())) for spec in call.outputs]
        return [every[position] for position in results]

    return {
        "name": "+".join(member.op.name.lstrip("_") for member in members),
        "family": "fused",
        "doc": "",
        "has_own_rules": any(member.op.has_own_rules for member in members),
        "inputs": tuple(inputs),
        "outputs": tuple(Output(f"y{position}", NUMBERS) for position in range(len(results))),
        "infer": Rule(infer, tuple(part.name for part in inputs)),
    }


@cached_with_op
def fused_formula(members: tuple[Member, ...], arity: int, results: tuple[int, ...]) -> OpDef:
    """The formula of formulas. An input that a member aligns must serve that member alone.

    Like groups get the same op, so that a model's repeated layers share their plans.
    """
    inputs = [Input(f"x{position}", NUMBERS) for position in range(arity)]
    values = [value for member in members for value in member.scalars]
    attributes = tuple(
        Attribute(f"a{i}", "float", 0 if value is None else value) for i, value in enumerate(values)
    )

    def compose(*leaves: Expr, **scalars: Expr) -> tuple[Expr, ...]:
        known, left = list(leaves), iter(scalars.values())
        rounded = {arity + position for position in results}.union(*(m.tested for m in members))
        for member in members:
            made = member.results(known, list(islice(left, len(member.scalars))))
            for x, dtype in zip(made, member.output_dtypes, strict=True):
                known.append(step_result(x, dtype, is_rounded=len(known) in rounded))
        return tuple(known[arity + position] for position in results)

    def align(**specs: TensorSpec) -> dict[str, Shape]:
        return {
            inputs[operand].name: shapes[part.name]
            for member, call in zip(members, calls_of(members, tuple(specs.values())), strict=True)
            if member.op.align and (shapes := member.op.align(call.arguments))
            for operand, part in zip(member.operands, member.op.inputs, strict=True)
            if part.name in shapes and isinstance(operand, int)
        }

    aligns = any(member.op.align for member in members)
    return OpDef(
        **joined_fields(members, inputs, results),
        attributes=attributes,
        formula=Formula(compose, arity, tuple(a.name for a in attributes), is_composed=True),
        align=Rule(align, tuple(part.name for part in inputs)) if aligns else None,
    )


@cached_with_op
def with_scalar_inputs(member: Member) -> OpDef:
    """The member's formula, with its float attributes as further inputs. It checks none of them."""
    op, given = member.op, dict(member.attributes)
    formula, arity = formula_of(op), len(op.inputs)
    roots = spelt_out(op, formula.trace(given), member.input_dtypes, member.output_dtypes)
    inputs = (*op.inputs, *(Input(name, "float64") for name in formula.scalars))
    fields = joined_fields((member,), inputs, range(len(member.output_dtypes)))
    fields["infer"] = Rule(
        lambda **specs: op.infer(specs | given), tuple(x.name for x in op.inputs)
    )
    composed = Formula(
        lambda *leaves: substituted(roots, leaves[:arity], leaves[arity:]),
        len(inputs),
        (),
        is_composed=True,
        tested=discontinuous_inputs(op, given),
    )
    return OpDef(**fields, formula=composed)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Joined(OpDef):
    """Calls that one kernel may be able to run together. Their sizes decide."""

    members: tuple[Member, ...]
    results: tuple[int, ...]

    def plan(self, call: Call, make_plan: MakePlan) -> CallPlan:
        raise NotImplementedError


@cached_with_op
def joined_op(
    members: tuple[Member, ...], kind: type[Joined], arity: int, results: Any, fields: Any
) -> Joined:
    """Each input serves one member, and is declared as it is there."""
    inputs = [
        attrs.evolve(part, name=f"x{at}", variadic=False)
        for each in members
        for at, part in zip(each.operands, each.op.input_slots(len(each.operands)), strict=True)
        if at in range(arity)
    ]
    declared = joined_fields(members, inputs, results)
    return kind(**declared, members=members, results=results, **dict(fields))


@attrs.frozen(eq=False, repr=False, kw_only=True)
class WithEpilogue(Joined):
    """An op and then a formula of its result. The formula's other inputs follow the op's."""

    def plan(self, call: Call, make_plan: MakePlan) -> CallPlan:
        """One kernel where the op's own can take the formula in, and otherwise one each."""
        head, tail = calls_of(self.members, call.inputs)
        keeps_shape = tail.outputs[0].shape == head.outputs[0].shape
        keeps_shape = keeps_shape and _never_broadcasts(tail.op, tail.inputs, tail.attributes)
        first = make_plan(head, epilogue=tail if keeps_shape else None)
        if first.has_epilogue:
            return attrs.evolve(first, call=call, run=first.launch)
        second, own = make_plan(tail), len(head.inputs)

        def in_turn(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
            return second.run((*first.launch(inputs[:own], None), *inputs[own:]), outs)

        return attrs.evolve(first, call=call, launch=in_turn, run=in_turn)


@for_any_size
def _never_broadcasts(op: OpDef, specs: Sequence[Any], attributes: Any) -> bool:
    """Whether no input is larger than the first, and no gradient is summed to a smaller size."""
    shapes = op.align({**op.by_input_name(specs), **attributes}) if op.align else {}
    every = [shapes.get(p.name, x.shape) for p, x in zip(op.inputs, specs, strict=True)]
    if any(broadcasts_conflict(every[0], s) for s in every):
        return False
    likes = (x.args[1] for x in walk(formula_of(op).trace(attributes)) if x.kind == "sum_like")
    summed_to = ([every[x.value] for x in walk([like]) if x.kind == "input"] for like in likes)
    return all(broadcast_shapes(*shapes) == every[0] for shapes in (every, *summed_to))
