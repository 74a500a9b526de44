"""Turns `shapes=`, `dtype_of=` and `ranges=` into an op's constraints and shape rule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import EVERY_DTYPE, DType
from opsreg.core.errors import SHAPES, OpError, Undecided, suggestion
from opsreg.core.matching import most_known
from opsreg.core.opdef import Constraint, Input, OpDef, Output, Rule, as_tuple
from opsreg.core.registry import BUILTINS
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.declaring.dtype_rules import output_dtype, possible_dtypes, read_rules, same_dtypes
from opsreg.declaring.examples import variants
from opsreg.declaring.shapes import RANK, patterns_for


def shapes_rule(
    shapes: object, inputs: Sequence[Input], attributes: Sequence[Attribute]
) -> Rule | None:
    """What gives an op's patterns. Nothing is parsed yet, so that importing stays quick."""
    if shapes is None:
        return None
    if isinstance(shapes, Mapping):
        return Rule(dict(shapes).copy, ())
    if not callable(shapes):
        raise OpError(f"shapes: expected a dict of patterns or a function, got {shapes!r}")
    rule = shapes if isinstance(shapes, Rule) else Rule(shapes)
    names = tuple(each.name for each in attributes)
    known = [*names, *(part.name + RANK for part in inputs)]
    for name in set(rule.needs or ()) - set(known):
        problem = f"its function asks for {name!r}, which is no attribute or INPUT{RANK}"
        raise OpError(f"shapes: {problem}.{suggestion(name, known)}")
    return Rule(rule.function, names) if rule.needs is None else rule


class _OfMapping(Rule):
    """Its function gets the arguments as the one mapping that a call's rules all share."""

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        if self.needs is not None:
            arguments = {name: arguments[name] for name in self.needs}
        return self.function(arguments)


def with_signature(op: OpDef, options: Mapping[str, Any], *, has_rule: bool = True) -> OpDef:
    """The op with its patterns and dtype rules. They check `op.infer`, or replace a default one."""
    if op.shapes is None and "dtype_of" not in options:
        return op
    dtype_of = read_rules(op, options.get("dtype_of", {}))
    pairs = {part.name: dtype_of[part.name][0] for part in op.inputs if part.name in dtype_of}
    own_rule = op.infer if has_rule else None

    checked: list[_Outputs] = []  # a call's check leaves its match here, for its shape rule

    def check(arguments: Mapping[str, Any]) -> None:
        checked[:] = [_Outputs(typed, arguments)]

    def infer(arguments: Mapping[str, Any]) -> Any:
        last, checked[:] = checked[:], []
        outputs = last[0] if last and last[0].arguments is arguments else _Outputs(typed, arguments)
        specs = outputs.specs(own_rule)
        return specs[0] if len(specs) == 1 else specs

    doc = "The inputs fit their patterns, in which a name stands for one size throughout."
    typed: OpDef = attrs.evolve(
        op,
        dtype_of=dtype_of,
        outputs=tuple(_narrowed(op, part, dtype_of, options) for part in op.outputs),
        constraints=(
            *([Constraint(SHAPES, doc, _OfMapping(check, None))] if op.shapes else ()),
            *([same_dtypes(pairs)] if pairs else ()),
            *op.constraints,
        ),
        infer=op.infer if has_rule and _is_trusted(op) else _OfMapping(infer, None),
    )
    return typed


def _is_trusted(op: OpDef) -> bool:
    """Whether checking its shape rule would only repeat, on every call, what the tests check."""
    takes_dtype = any(each.kind == "dtype" for each in op.attributes)
    return op.home is BUILTINS and op.shapes is None and not takes_dtype


def require_sound_patterns(op: OpDef, *, has_rule: bool = True) -> None:
    """Parse the patterns at once, so that a bad one fails where it is declared."""
    for _, patterns in variants(op):
        for output in () if has_rule else op.outputs:
            axes = [axis for each in patterns.outputs.get(output.name, ()) for axis in each.axes]
            is_open = output.variadic or any(axis.is_variadic and not axis.key for axis in axes)
            if is_open or not (op.inputs or output.optional or output.name in patterns.outputs):
                raise OpError(f"shapes: {output.name}: its pattern cannot take the place of infer")


def _narrowed(op: OpDef, output: Output, dtype_of: Mapping[str, Any], options: Any) -> Output:
    """One that was only named has whichever dtypes its rule can give."""
    if output.name not in dtype_of:
        return output
    spelt_out = [part.name for part in options.get("outputs", ()) if isinstance(part, Output)]
    declared = output.dtypes if output.name in spelt_out else EVERY_DTYPE
    return attrs.evolve(output, dtypes=possible_dtypes(op, dtype_of[output.name], declared))


class _Outputs:
    """What an op's patterns and dtype rules say of one call's outputs."""

    def __init__(self, op: OpDef, arguments: Mapping[str, Any]) -> None:
        self._op, self.arguments = op, arguments
        self._patterns = patterns_for(op, arguments)
        self._found = self._patterns.match(arguments)

    def specs(self, rule: Rule | None) -> list[TensorSpec]:
        outputs = self._op.outputs
        if rule is None:
            return list(self._declared())
        try:
            specs = as_tuple(rule(self.arguments))
        except Undecided:
            if not all(map(self._is_settled, outputs)):
                raise
            return list(self._declared())
        if len(specs) == len(outputs) == 1 and isinstance(specs[0], TensorSpec):
            return [self._checked(outputs[0], specs[0])]
        if not all(isinstance(spec, TensorSpec) for spec in specs):
            return list(specs)  # for the dispatcher to refuse
        spare = len(specs) - len(outputs) + 1
        slots = [part for part in outputs for _ in range(spare if part.variadic else 1)]
        return [*map(self._checked, slots, specs), *specs[len(slots) :]]

    def _is_settled(self, output: Output) -> bool:
        has_dtype = output.name in self._op.dtype_of or len(output.dtypes) == 1
        is_single = not (output.optional or output.variadic)
        return has_dtype and is_single and output.name in self._patterns.outputs

    def _declared(self) -> Iterator[TensorSpec]:
        """An output without a pattern is absent if it may be, and else like the first input."""
        op = self._op
        for output in op.outputs:
            if output.name in self._patterns.outputs:
                if (shape := self._patterns.output_shape(output.name, self._found, None)) is None:
                    raise Undecided(f"no input gives the rank of {output.name}")
                yield TensorSpec(shape, output_dtype(op, output, self.arguments))
            elif not output.optional:
                first = as_tuple(self.arguments[op.inputs[0].name])[0]
                yield TensorSpec(first.shape, self._dtype(output, first))

    def _dtype(self, output: Output, otherwise: TensorSpec) -> DType:
        has_rule = output.name in self._op.dtype_of
        return output_dtype(self._op, output, self.arguments) if has_rule else otherwise.dtype

    def _checked(self, output: Output, spec: TensorSpec) -> TensorSpec:
        """What the op's own rule gave, with the names and sizes that the pattern adds."""
        shape = self._patterns.output_shape(output.name, self._found, spec.rank)
        shape, dtype = spec.shape if shape is None else shape, self._dtype(output, spec)
        if shape == spec.shape and dtype == spec.dtype:
            return spec
        if shapes_differ(shape, spec.shape) or dtype != spec.dtype:
            source = "definition" if self._op.definition else "shape rule"
            problem = f"expected {TensorSpec(shape, dtype)}, as declared, got {spec}"
            raise OpError(f"{output.name}: {problem} from its {source}", argument=output.name)
        joined = most_known(shape, spec.shape)
        return spec if joined == spec.shape else TensorSpec(joined, dtype)
