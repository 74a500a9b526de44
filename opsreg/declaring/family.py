"""The three ways to declare an op: as a primitive, as a formula and as a definition."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS, as_dtypes
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import function_kernel
from opsreg.core.gradient import differentiable_inputs, gradient_from_outputs, gradient_op
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import Constraint, Definition, Input, OpDef, Output, Rule, as_names
from opsreg.core.registry import BUILTINS, Registry, add_kernel, add_ops, as_registry
from opsreg.core.rules import inputs_broadcast, like
from opsreg.core.services import service
from opsreg.declaring import formulas
from opsreg.declaring.definitions import from_slopes, with_probed_outputs, with_whole_numbers
from opsreg.declaring.gradients import calling_saved, for_inputs_of, gradient_definition
from opsreg.declaring.options import (
    BuiltinFormulaOptions,
    DefinitionOptions,
    FormulaOptions,
    Function,
    Options,
)
from opsreg.declaring.parameters import (
    of_definition,
    of_formula,
    read_parameters,
    require_sound_arguments,
)
from opsreg.declaring.signatures import (
    require_sound_patterns,
    shapes_rule,
    with_ranges,
    with_signature,
)
from opsreg.declaring.snapshot import snapshot
from opsreg.formula.tracing import Formula

Part = TypeVar("Part", Input, Output)


@attrs.frozen
class Family:
    """Declares ops that belong together. A built-in family's kernels are in files of its name."""

    name: str
    registry: Registry = BUILTINS
    is_builtin: bool = True
    """opsreg's own functions never change, and are not tried at import, which must stay quick."""

    def declare(
        self,
        name: str,
        doc: str = "",
        *,
        inputs: Sequence[Input | str],
        outputs: Sequence[Output | str] = ("y",),
        infer: Rule | Function | None = None,
        kernel: Function | None = None,
        definition: Function | None = None,
        gradient: Function | bool = False,
        gradient_rule: Function | None = None,
        differentiable: Sequence[str] = (),
        reads_out: str | None = None,
        along: str | tuple[()] | None = None,
        cpu_only: bool = False,
        random: bool = False,
        **options: Unpack[Options],
    ) -> OpDef:
        """Declare an op.

        An input or output given as a name is a float array. `infer` and the constraints ask for
        inputs' specs and attributes by parameter name; without `infer`, an output has its pattern
        in `shapes`, or else is like the first input. `dtype_of` says which dtypes follow which, and
        `ranges` gives attributes an interval.

        `kernel` is `function(*inputs, **attributes)`. `definition` says the same in other ops, for
        export, for a device that has no kernel, and for gradients. `gradient_rule` defines
        `NAME_bp` in other ops, as `define`'s `gradient` does. `gradient` is a kernel of `NAME_bp`,
        or True to register one later; alone, it gives the first order only. `NAME_bp` takes an
        upstream gradient for each output named in `differentiable`, or else for the first.

        `along` names the axis or axes attribute along which the op mixes elements, if it is
        independent across the rest; it is () for an elementwise op. Such ops run on Dask arrays.
        """
        _refuse_unknown(options, Options)
        declared, results = _as_parts(Input, inputs), _as_parts(Output, outputs)
        given = {"kernel": kernel, "definition": definition, "gradient_rule": gradient_rule}
        for role, function in given.items():
            if not (function is None or callable(function)):
                raise OpError(f"cannot declare {name!r}: its {role} must be a function", op=name)
        if infer is None and not declared and "shapes" not in options:
            problem = "an op without inputs needs infer or shapes"
            raise OpError(f"cannot declare {name!r}: {problem}", op=name)
        op = self._op(
            name,
            doc,
            {**options, "infer": infer},  # type: ignore[typeddict-unknown-key]
            inputs=declared,
            outputs=results,
            differentiable=_positions(name, results, as_names(differentiable)),
            infer=_as_rule(infer or (like(declared[0].name) if declared else Rule(tuple, ()))),
            definition=definition and Definition(self._fixed(definition), has_kernels=True),
            gradient=f"{name}_bp" if gradient or gradient_rule or definition else None,
            reads_out=reads_out,
            along=along,
            cpu_only=cpu_only,
            random=random,
        )
        with_outputs: Any = {**options, "outputs": outputs}
        op = self._with_signature(op, with_outputs, has_rule=infer is not None)
        if not (gradient or gradient_rule or differentiable_inputs(op)):
            op = attrs.evolve(op, gradient=None)
        self._add_primitive(op, options, gradient, gradient_rule)
        if kernel is not None:
            add_kernel(op.home, op, function_kernel(PORTABLE, kernel))
        return op

    def _add_primitive(
        self, op: OpDef, options: Options, kernel: Function | bool, rule: Function | None
    ) -> None:
        """With its gradient ops, of which `kernel` is the kernel."""
        definition = None
        if rule or op.definition:
            fixed = rule and self._fixed(rule)
            definition = gradient_definition(op, fixed, rule, has_kernels=bool(kernel))
        elif callable(kernel):
            definition = calling_saved(op, kernel)
        _, *gradients = self._add(op, options, definition=definition)
        if callable(kernel):
            for each in gradients:
                if function := for_inputs_of(each, op, kernel):
                    add_kernel(op.home, each, function_kernel(PORTABLE, function))

    @overload
    def elementwise(
        self, function: Function, /, **options: Unpack[BuiltinFormulaOptions]
    ) -> OpDef: ...

    @overload
    def elementwise(
        self, /, **options: Unpack[BuiltinFormulaOptions]
    ) -> Callable[[Function], OpDef]: ...

    def elementwise(
        self, function: Function | None = None, /, **options: Unpack[BuiltinFormulaOptions]
    ) -> OpDef | Callable[[Function], OpDef]:
        """Declare a function written with `opsreg.formula` as an op, with its `_bp` and kernels.

        Positional parameters are inputs, which broadcast. Parameters with a default, or after
        `*`, are attributes: floats, unless annotated as int, bool or str. It returns a value, or a
        tuple for several outputs. The derivative is automatic, unless `derivative` is a function of
        the same parameters that gives the slope for each input, or False for no gradient.
        """
        if function is None:
            return partial(self.elementwise, **options)
        _refuse_unknown(options, BuiltinFormulaOptions if self.is_builtin else FormulaOptions)
        name = options.get("name") or function.__name__
        spelt_out: list[Input | Attribute] = [
            *options.get("inputs", ()),
            *options.get("attributes", ()),
        ]
        with _declaring(name):
            dtypes = as_dtypes(options.get("dtypes", FLOATS))
            inputs, attributes = read_parameters(function, spelt_out, dtypes, of_formula)
            formulas.require_plain(inputs)
            formula = self._formula(function, inputs, attributes, options)
            if not self.is_builtin:
                formulas.require_repeatable(formula, attributes)
            outputs = formulas.outputs(formula, inputs, attributes, dtypes, options.get("outputs"))
        names = [part.name for part in inputs]
        align = Rule(options["align"]) if "align" in options else None
        broadcasts = [inputs_broadcast(*names)] if len(names) > 1 and align is None else []
        op = self._op(
            name,
            options.get("doc") or function.__doc__ or "",
            {
                **options,  # type: ignore[typeddict-unknown-key]
                "attributes": attributes,
                "constraints": [*broadcasts, *options.get("constraints", ())],
            },
            inputs=inputs,
            outputs=outputs,
            infer=_as_rule(
                options.get("infer") or formulas.shape_rule(formula, names, align, len(outputs))
            ),
            formula=formula,
            align=align,
        )
        op = self._with_signature(op, options, has_rule=bool(options.get("infer", True)))
        if options.get("derivative", True):
            op = _with_gradient(op)
        if options.get("derivative") and not op.gradient:
            raise OpError(f"cannot declare {name!r}: a derivative needs floats in and out", op=name)
        if not op.gradient:
            return self._add(op, options)[0]
        gradient = formula.gradient(_differentiated(op), op.differentiable)
        if not self.is_builtin:
            with _declaring(name):
                formulas.traced_as_declared(gradient, attributes)
        return self._add(op, options, formula=gradient)[0]

    def _formula(
        self,
        function: Function,
        inputs: Sequence[Input],
        attributes: Sequence[Attribute],
        options: BuiltinFormulaOptions,
    ) -> Formula:
        slopes = options.get("derivative")
        return Formula(
            self._fixed(function),
            len(inputs),
            tuple(each.name for each in attributes if each.kind == "float"),
            slopes=self._fixed(slopes) if callable(slopes) else None,
            covers=options.get("covers"),
            precision=options.get("precision"),
            is_continuous=options.get("is_continuous", False),
        )

    def reducing(
        self,
        *,
        gradient: Function | None,
        gradient_rule: Function | None = None,
        name: str | None = None,
        inputs: Sequence[Input] = (),
        dtypes: Iterable[Any] = FLOATS,
        has_own_kernel: bool = False,
    ) -> Callable[[Function], OpDef]:
        """Declare a building block of definitions, written with `opsreg.formula.reducing`.

        It has one output, in the dtype of its first input, and an attribute `axes` that counts
        from the right. `gradient` takes the inputs and then g, and gives each float input's terms.
        `gradient_rule` gives the same in ops, and is what a higher order differentiates.
        """

        def declare(function: Function) -> OpDef:
            parts, attributes = read_parameters(function, inputs, as_dtypes(dtypes), of_definition)
            formula = self._formula(function, parts, attributes, {})
            op = self._op(
                name or function.__name__,
                function.__doc__ or "",
                {"attributes": attributes},
                inputs=parts,
                outputs=(Output("y", dtypes),),
                infer=formulas.reducing_shape_rule(formula, [part.name for part in parts]),
                formula=attrs.evolve(formula, has_own_kernel=has_own_kernel),
                gradient=f"{name or function.__name__}_bp" if gradient else None,
            )
            backward = gradient and Formula(gradient, len(parts) + 1, formula.scalars)
            assert (gradient is None) == (gradient_rule is None)
            rule = Definition(gradient_rule, op, has_kernels=True)
            return self._add(op, {}, formula=backward, definition=rule)[0]

        return declare

    @overload
    def define(self, function: Function, /, **options: Unpack[DefinitionOptions]) -> OpDef: ...

    @overload
    def define(self, /, **options: Unpack[DefinitionOptions]) -> Callable[[Function], OpDef]: ...

    def define(
        self, function: Function | None = None, /, **options: Unpack[DefinitionOptions]
    ) -> OpDef | Callable[[Function], OpDef]:
        """Declare a function of other ops as an op, with its shape rule, `_bp` and fused kernels.

        Positional parameters are inputs: optional with a default of None, and variadic if starred.
        The others are attributes, which the function gets as plain Python. It returns a value, or
        a tuple for several outputs. `gradient` is False for no `_bp`, or a function of other ops
        that takes the inputs and then each float output's upstream gradient, and returns each
        float input's gradient or None. Its keyword-only parameters may ask for outputs by name, and
        for `wanted`. The other options are those of `declare` and `elementwise`.
        """
        if function is None:
            return partial(self.define, **options)
        _refuse_unknown(options, DefinitionOptions)
        op = self._defined_op(function, options)
        if not self.is_builtin:
            op = with_probed_outputs(op, function, keep="outputs" in options)
        op = self._with_signature(op, options, has_rule=bool(options.get("infer", True)))
        if own := options.get("gradient", options.get("derivative", True)):
            op = _with_gradient(op, as_names(options.get("differentiable", ())))
        gradient = with_whole_numbers(self._fixed(own), function) if callable(own) else None
        if gradient and "gradient" not in options:
            gradient = from_slopes(gradient, _differentiated(op))
        rule = own if callable(own) and "gradient" in options else None
        self._add(op, options, definition=gradient_definition(op, gradient, rule))
        if "kernel" in options:
            add_kernel(op.home, op, function_kernel(PORTABLE, options["kernel"]))
        return op

    def _defined_op(self, function: Function, options: DefinitionOptions) -> OpDef:
        name = options.get("name") or function.__name__
        spelt_out: list[Input | Attribute] = [
            *(part for part in options.get("inputs", ()) if isinstance(part, Input)),
            *options.get("attributes", ()),
        ]
        with _declaring(name):
            dtypes = as_dtypes(options.get("dtypes", FLOATS))
            inputs, attributes = read_parameters(function, spelt_out, dtypes, of_definition)

        def traced_specs(**arguments: Any) -> Any:
            output_specs = service("output_specs")
            return output_specs(op.declared_with[name], arguments)

        op = self._op(
            name,
            options.get("doc") or function.__doc__ or "",
            {**options, "attributes": attributes},  # type: ignore[typeddict-unknown-key]
            inputs=inputs,
            outputs=_as_parts(Output, options.get("outputs", [Output("y", dtypes)])),
            infer=_as_rule(options.get("infer") or traced_specs),
            definition=Definition(with_whole_numbers(self._fixed(function), function)),
            along=options.get("along"),
            cpu_only=options.get("cpu_only", False),
            random=options.get("random", False),
        )
        return op

    def _with_signature(self, op: OpDef, options: Options, *, has_rule: bool) -> OpDef:
        with _declaring(op.name, hint=""):
            op = with_signature(op, options, has_rule=has_rule)
            if not self.is_builtin:
                require_sound_patterns(op, has_rule=has_rule)
        return op

    def _fixed(self, function: Function) -> Function:
        return function if self.is_builtin else snapshot(function)

    def _op(self, name: str, doc: str, options: Options, **fields: Any) -> OpDef:
        with _declaring(name, hint=""):
            attributes = with_ranges(options.get("attributes", ()), options)
            shapes = shapes_rule(options, fields["inputs"], attributes)
        rules = [*map(options.get, ("infer", "constraints", "align")), shapes and shapes.needs]
        op = OpDef(
            name=name,
            family=self.name,
            doc=inspect.cleandoc(doc),
            attributes=attributes,
            shapes=shapes,
            constraints=tuple(map(Constraint.of, options.get("constraints", ()))),
            synonyms=as_names(options.get("synonyms", ())),
            samples=tuple(options.get("samples", ())),
            reference=options.get("reference"),
            surrogate_gradient=options.get("surrogate_gradient", False),
            has_own_rules=not self.is_builtin and any(rules),
            home=as_registry(options.get("registry", self.registry)),
            **fields,
        )
        require_sound_arguments(op)
        return op

    def _add(self, op: OpDef, options: Options, **gradient: Any) -> list[OpDef]:
        ops = [op]
        if op.gradient:
            ops.append(gradient_op(op, as_names(options.get("gradient_synonyms", ())), **gradient))
            ops += filter(None, [gradient_from_outputs(op, ops[1])])
        for each in ops[1:]:
            require_sound_arguments(each)
        op.declared_with.update({each.name: each for each in ops})
        listed = ops if self.is_builtin else ops[:2]  # a user's `_NAME_bp` is found by its name
        add_ops(op.home, *listed, replace=options.get("replace", False))
        return ops


def _as_parts(kind: type[Part], parts: Sequence[Part | str]) -> tuple[Part, ...]:
    given = [parts] if isinstance(parts, str) else parts
    return tuple(kind(part) if isinstance(part, str) else part for part in given)


def _with_gradient(op: OpDef, names: Sequence[str] = ()) -> OpDef:
    """It takes the upstream gradients of the named outputs, or else of all that can be floats."""
    names = names or [part.name for part in op.outputs if {*part.dtypes.names} & {*FLOATS.names}]
    if not names or not differentiable_inputs(op):
        return op
    positions = _positions(op.name, op.outputs, names)
    return attrs.evolve(op, gradient=f"{op.name}_bp", differentiable=positions)


def _differentiated(op: OpDef) -> list[int]:
    return [op.inputs.index(part) for part in differentiable_inputs(op)]


def _positions(op: str, outputs: Sequence[Output], names: Sequence[str]) -> tuple[int, ...]:
    known = [part.name for part in outputs]
    for name in set(names) - set(known):
        raise OpError(f"cannot declare {op!r}: {name!r} is not an output", op=op)
    return tuple(sorted(map(known.index, names))) or (0,)


def _as_rule(rule: Rule | Function) -> Rule:
    return rule if isinstance(rule, Rule) else Rule(rule)


def _refuse_unknown(options: Options, known: Any) -> None:
    for name in options.keys() - known.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {name!r}")


@contextlib.contextmanager
def _declaring(name: str, hint: str = " (use the functions of opsreg.formula)") -> Iterator[None]:
    try:
        yield
    except (OpError, TypeError) as error:
        hint = "" if isinstance(error, OpError) else hint
        raise OpError(f"cannot declare {name!r}: {error}{hint}", op=name) from error
