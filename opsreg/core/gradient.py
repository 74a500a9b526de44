"""The declaration of `NAME_bp`, derived from that of `NAME`, and so on to any order."""

import re
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, cast

import attrs

from opsreg.core.dtypes import FLOATS, DType
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.opdef import (
    Constraint,
    Definition,
    Input,
    OpDef,
    Output,
    Rule,
    Traceable,
    as_tuple,
)
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec

_GRADIENT_NAME = re.compile(r"(.{1,200}?)(?:_([0-9]{1,5}))?_bp")


def carries_gradient(part: Input) -> bool:
    return not part.host and any(name in part.dtypes for name in FLOATS.names)


def differentiable_inputs(op: OpDef) -> list[Input]:
    """The inputs that `op`'s gradient op gives a gradient for, in the order of its outputs.

    `op` may be that gradient op itself.
    """
    return list(filter(carries_gradient, op.inputs[: len(op.inputs) - op.upstream]))


def gradient_op(
    forward: OpDef,
    synonyms: Sequence[str],
    formula: Traceable | None = None,
    definition: Definition | None = None,
    upstream: Sequence[Input] = (),
) -> OpDef:
    """It takes the forward inputs, and then the upstream gradient of each differentiable output."""
    wanted = differentiable_inputs(forward)
    if not wanted:
        raise OpError("a gradient needs an input that can be a float")
    upstream = upstream or _upstream_inputs(forward)
    outputs = [Output(f"d{x.name}", optional=x.optional, variadic=x.variadic) for x in wanted]
    if overwrites := forward.outputs[0].overwrites:
        outputs[0] = attrs.evolve(outputs[0], overwrites=(*overwrites, upstream[0].name))
    return attrs.evolve(
        forward,
        name=f"{forward.name}_bp",
        doc=f"The gradient of `{forward.name}`.",
        synonyms=tuple(synonyms),
        inputs=(*forward.inputs, *upstream),
        outputs=tuple(outputs),
        constraints=(*forward.constraints, _upstream_matches_outputs(forward, upstream)),
        infer=_gradient_specs(forward, wanted, upstream[0].name),
        shapes=None,
        samples=(),
        gradient=None,
        gradient_of=forward.name,
        upstream=len(upstream),
        formula=formula,
        definition=definition,
        reference=None,
        reads_out=None,
    )


def gradient_from_outputs(forward: OpDef, plain: OpDef) -> OpDef | None:
    """`_NAME_bp`: `NAME_bp` with the outputs that its rule asks for, if any, as further inputs."""
    rule = plain.definition
    if rule is None or not rule.outputs:
        return None
    saved = [
        Input(f"output_{part.name}", part.dtypes, optional=part.optional)
        for part in map(forward.outputs.__getitem__, rule.outputs)
    ]
    return attrs.evolve(
        plain,
        name=f"_{plain.name}",
        synonyms=(),
        inputs=(*forward.inputs, *saved, *plain.inputs[len(forward.inputs) :]),
        definition=None if rule.wraps_a_kernel else attrs.evolve(rule, is_given_outputs=True),
        gradient_of=None,
        random=False,
    )


def gradient_after(forward: OpDef) -> tuple[OpDef, list[int]]:
    """The gradient op for a caller who has the forward outputs, and which of those it takes.

    They go after the forward inputs, and before the upstream gradients.
    """
    plain = forward.declared_with[str(forward.gradient)]
    saved = list(plain.definition.outputs) if plain.definition else []
    return forward.declared_with[f"_{plain.name}"] if saved else plain, saved


def higher_gradient(op: OpDef, count: int | None = None) -> OpDef | None:
    """The gradient op of a gradient op. None if that is only a kernel, or is no gradient op.

    It takes `op`'s inputs, and then an upstream gradient or None for each of `op`'s results. Only
    one input can be variadic, so there is one such op for each `count` of inputs.
    """
    is_variadic = any(part.variadic for part in op.inputs)
    if not op.upstream or not (op.definition or op.formula) or (is_variadic and count is None):
        return None
    name = f"{op.name}_{count}_bp" if is_variadic else f"{op.name}_bp"
    slots = op.input_slots(count if count and is_variadic else len(op.inputs))
    found: OpDef = op.memo.get(name) or op.memo.setdefault(name, _higher(op, name, slots))
    return found


def _higher(op: OpDef, name: str, slots: Sequence[Input]) -> OpDef:
    """The gradient op of `op` as an ordinary op, in which each array has an input of its own."""
    own = tuple(
        attrs.evolve(part, name=f"{part.name}_{at}", variadic=False) if part.variadic else part
        for at, part in enumerate(slots)
    )
    most = sum(map(differentiable_inputs(op).__contains__, slots))

    def regrouped(rule: Rule) -> Rule:
        def apply(**arguments: Any) -> Any:
            inputs = op.by_input_name([arguments.pop(part.name) for part in own])
            return rule(inputs | {each.name: arguments[each.name] for each in op.attributes})

        return Rule(apply)

    ordinary = attrs.evolve(
        op,
        inputs=own,
        outputs=(Output("y"),),
        constraints=tuple(attrs.evolve(c, check=regrouped(c.check)) for c in op.constraints),
        infer=regrouped(op.infer),
        dtype_of={},
        differentiable=tuple(range(most)),
        upstream=0,
        align=None,
        along=None,
        declared_with={op.name: op},
    )
    upstream = [Input(f"g{len(own) + at}_", optional=True) for at in range(most)]
    return attrs.evolve(gradient_op(ordinary, (), None, Definition(None, op), upstream), name=name)


def named_gradient(name: str, find: Callable[[str], OpDef | None]) -> OpDef | None:
    """A gradient op that no registry lists, such as `tanh_bp_bp`, which a saved graph may name."""
    if not (match := _GRADIENT_NAME.fullmatch(name)):
        return None
    stem, count = match[1], match[2] and int(match[2])
    if stem.startswith("_") and (op := find(stem[1:])) and name in op.declared_with:
        return op.declared_with[name]
    found = (op := find(stem)) and higher_gradient(op, count or None)
    return found if found and found.name == name else None


def only(op: OpDef, wanted: tuple[bool, ...]) -> OpDef:
    """A gradient op that has a definition, with only the wanted ones of a call's results."""
    assert op.definition is not None
    if (found := op.memo.get(wanted)) is None:
        picks = iter(wanted)  # from what an earlier choice has left
        among_all = tuple(need and next(picks) for need in op.definition.wanted or ()) or wanted
        found = op.memo[wanted] = attrs.evolve(
            op,
            outputs=tuple(Output(f"gradient{at}") for at, need in enumerate(wanted) if need),
            infer=Rule(lambda **given: list(compress(as_tuple(op.infer(given)), wanted))),
            definition=attrs.evolve(op.definition, wanted=among_all),
            unkeyed=op.unkeyed and only(op.unkeyed, wanted),
        )
    return cast(OpDef, found)


def _upstream_inputs(forward: OpDef) -> list[Input]:
    """`g`, and `g_NAME` for each later output: optional, unless that would be ambiguous."""
    first, *later = (forward.outputs[position] for position in forward.differentiable)
    is_plain = not any(part.optional or part.variadic for part in forward.inputs)
    name = f"g_{first.name}" if "g" in forward.argument_names else "g"
    upstream = [Input(name, FLOATS, "The upstream gradient.", variadic=first.variadic)]
    for part in later:
        doc = f"The upstream gradient of {part.name}."
        is_optional = (is_plain and forward.formula is None) or part.optional
        upstream.append(Input(f"g_{part.name}", FLOATS, doc, optional=is_optional))
    return upstream


def _upstream_matches_outputs(forward: OpDef, upstream: Sequence[Input]) -> Constraint:
    def check(**arguments: Any) -> None:
        given = [arguments.pop(part.name) for part in upstream]
        outputs = as_tuple(forward.infer(arguments))
        for part, g, position in zip(upstream, given, forward.differentiable, strict=True):
            if g is None:
                continue
            end = None if part.variadic else position + 1
            expected = [y.shape for y in outputs[position:end]]
            actual = [x.shape for x in as_tuple(g)]
            if len(expected) != len(actual) or any(map(shapes_differ, expected, actual)):
                shapes = ", ".join(map(str, expected)) or "(it is absent)"
                given_shapes = ", ".join(map(str, actual))
                raise Mismatch(part.name, f"the output's shape {shapes}", f"shape {given_shapes}")

    return Constraint("g_shape", f"g has the shape of {forward.name}'s output.", Rule(check))


def _gradient_specs(forward: OpDef, wanted: Sequence[Input], g: str) -> Rule:
    def float_dtype(arguments: dict[str, Any]) -> DType:
        own = {name: arguments[name] for name in forward.argument_names}
        outputs = as_tuple(forward.infer(own))
        candidates = (outputs[forward.differentiable[0]], *as_tuple(arguments[g]))
        dtype: DType = next(spec.dtype for spec in candidates if spec.dtype in FLOATS)
        return dtype

    def infer(**arguments: Any) -> list[TensorSpec]:
        """A gradient is like its input. That of an integer input has the output's float dtype."""
        specs = [spec for part in wanted for spec in as_tuple(arguments[part.name]) if spec]
        return [
            TensorSpec(spec.shape, spec.dtype if spec.dtype in FLOATS else float_dtype(arguments))
            for spec in specs
        ]

    return Rule(infer)
