"""The three ways to declare an op: as a primitive, as a formula and as a definition."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, Unpack, overload

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import OpError, suggestion
from opsreg.core.function_kernel import function_kernel
from opsreg.core.gradient import carries_gradient, gradient_from_outputs, gradient_op
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import Constraint, Definition, Input, OpDef, Output, Rule, as_names
from opsreg.core.registry import BUILTINS, Registry, add_kernel, add_ops, as_registry
from opsreg.core.rules import inputs_broadcast, like
from opsreg.core.services import service
from opsreg.declaring import formulas
from opsreg.declaring.definitions import from_slopes, with_probed_outputs, with_whole_numbers
from opsreg.declaring.gradients import calling_saved, for_inputs_of, gradient_definition
from opsreg.declaring.options import DefinitionOptions, FormulaOptions, Function, PrimitiveOptions
from opsreg.declaring.parameters import of_definition, of_formula, read_parameters, require_sound
from opsreg.declaring.signatures import require_sound_patterns, shapes_rule, with_signature
from opsreg.declaring.snapshot import snapshot
from opsreg.formula.tracing import Formula, formula_of

Part = TypeVar("Part", Input, Output)

_AS_GIVEN = ("reference", "surrogate_gradient", "reads_out", "along", "cpu_only", "random")
"""The options that are fields of an `OpDef` as they stand."""
_ONLY_BUILTIN = {"doc", "infer", "covers", "precision", "is_continuous"}
"""Those that a user's formula cannot have."""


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
        **options: Unpack[PrimitiveOptions],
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
        with _declaring(name, options.keys() - PrimitiveOptions.__optional_keys__):
            roles = {"kernel": kernel, "definition": definition, "gradient_rule": gradient_rule}
            for role, function in roles.items():
                if not (function is None or callable(function)):
                    raise OpError(f"its {role} must be a function")
            declared, results = _as_parts(Input, inputs), _as_parts(Output, outputs)
            if infer is None and not declared and "shapes" not in options:
                raise OpError("an op without inputs needs infer or shapes")
            given = {**options, "infer": infer, "outputs": outputs}
            is_derived = definition and any(map(carries_gradient, declared))
            op = self._op(
                name,
                doc,
                given,
                like(declared[0].name) if declared else Rule(tuple, ()),
                inputs=declared,
                outputs=results,
                differentiable=_positions(results, options.get("differentiable", ())),
                definition=definition and Definition(self._fixed(definition), has_kernels=True),
                gradient=f"{name}_bp" if gradient or gradient_rule or is_derived else None,
            )
            op = self._with_signature(op, given)
            self._add_primitive(op, options, gradient, gradient_rule)
        if kernel is not None:
            add_kernel(op.home, op, function_kernel(PORTABLE, kernel))
        return op

    def _add_primitive(
        self, op: OpDef, options: PrimitiveOptions, kernel: Function | bool, rule: Function | None
    ) -> None:
        """With its gradient ops, of which `kernel` is the kernel."""
        definition = None
        if rule or op.definition:
            fixed = rule and self._fixed(rule)
            definition = gradient_definition(op, fixed, rule, has_kernels=bool(kernel))
        elif callable(kernel):
            definition = calling_saved(op, kernel)
        for each in self._add(op, options, definition=definition):
            if callable(kernel) and (function := for_inputs_of(each, op, kernel)):
                add_kernel(op.home, each, function_kernel(PORTABLE, function))

    @overload
    def elementwise(self, function: Function, /, **options: Unpack[FormulaOptions]) -> OpDef: ...

    @overload
    def elementwise(self, /, **options: Unpack[FormulaOptions]) -> Callable[[Function], OpDef]: ...

    def elementwise(
        self, function: Function | None = None, /, **options: Unpack[FormulaOptions]
    ) -> OpDef | Callable[[Function], OpDef]:
        """Declare a function written with `opsreg.formula` as an op, with its `_bp` and kernels.

        Positional parameters are inputs, which broadcast. Parameters with a default, or after
        `*`, are attributes: floats, unless annotated as int, bool or str. It returns a value, or a
        tuple for several outputs. The derivative is automatic, unless `derivative` is a function of
        the same parameters that gives the slope for each input, or False for no gradient.
        """
        if function is None:
            return partial(self.elementwise, **options)
        name = options.get("name") or function.__name__
        known = FormulaOptions.__optional_keys__ - (set() if self.is_builtin else _ONLY_BUILTIN)
        with _declaring(name, options.keys() - known, " (use the functions of opsreg.formula)"):
            op = self._with_signature(self._formula_op(name, function, options), options)
            if options.get("derivative", True):
                op = _with_gradient(op)
            gradient = None
            if op.gradient:
                gradient = formula_of(op).gradient(_differentiated(op), op.differentiable)
                if not self.is_builtin:
                    formulas.traced_as_declared(gradient, op.attributes)
            elif options.get("derivative"):
                raise OpError("a derivative needs floats in and out")
            self._add(op, options, formula=gradient)
        return op

    def _formula_op(self, name: str, function: Function, options: FormulaOptions) -> OpDef:
        inputs, attributes = read_parameters(function, options, of_formula)
        formulas.require_plain(inputs)
        formula = self._formula(function, inputs, attributes, options)
        if not self.is_builtin:
            formulas.require_repeatable(formula, attributes)
        outputs = formulas.outputs(formula, inputs, attributes, options)
        names = [part.name for part in inputs]
        align = Rule(options["align"]) if "align" in options else None
        broadcasts = [inputs_broadcast(*names)] if len(names) > 1 and align is None else []
        constraints = [*broadcasts, *options.get("constraints", ())]
        return self._op(
            name,
            options.get("doc") or function.__doc__,
            {**options, "attributes": attributes, "constraints": constraints},
            formulas.shape_rule(formula, names, align, len(outputs)),
            inputs=inputs,
            outputs=outputs,
            formula=formula,
            align=align,
        )

    def _formula(
        self,
        function: Function,
        inputs: Sequence[Input],
        attributes: Sequence[Attribute],
        options: FormulaOptions,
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
        given = {"inputs": inputs, "dtypes": dtypes}

        def declare(function: Function) -> OpDef:
            parts, attributes = read_parameters(function, given, of_definition)
            formula = self._formula(function, parts, attributes, {})
            op = self._op(
                name or function.__name__,
                function.__doc__,
                {"attributes": attributes},
                formulas.reducing_shape_rule(formula, [part.name for part in parts]),
                inputs=parts,
                outputs=(Output("y", dtypes),),
                formula=attrs.evolve(formula, has_own_kernel=has_own_kernel),
                gradient=f"{name or function.__name__}_bp" if gradient else None,
            )
            backward = gradient and Formula(gradient, len(parts) + 1, formula.scalars)
            assert (gradient is None) == (gradient_rule is None)
            rule = Definition(gradient_rule, op, has_kernels=True)
            self._add(op, {}, formula=backward, definition=rule)
            return op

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
        name = options.get("name") or function.__name__

        def traced_specs(**arguments: Any) -> Any:
            return service("output_specs")(op, arguments)

        with _declaring(name, options.keys() - DefinitionOptions.__optional_keys__):
            inputs, attributes = read_parameters(function, options, of_definition)
            outputs = options.get("outputs", [Output("y", options.get("dtypes", FLOATS))])
            op = self._op(
                name,
                options.get("doc") or function.__doc__,
                {**options, "attributes": attributes},
                traced_specs,
                inputs=inputs,
                outputs=_as_parts(Output, outputs),
                definition=Definition(with_whole_numbers(self._fixed(function), function)),
            )
            if not self.is_builtin:
                op = with_probed_outputs(op, function, keep="outputs" in options)
            op = self._with_signature(op, options)
            if own := options.get("gradient", options.get("derivative", True)):
                op = _with_gradient(op, options.get("differentiable", ()))
            gradient = with_whole_numbers(self._fixed(own), function) if callable(own) else None
            if gradient and "gradient" not in options:
                gradient = from_slopes(gradient, _differentiated(op))
            rule = own if callable(own) and "gradient" in options else None
            self._add(op, options, definition=gradient_definition(op, gradient, rule))
        if "kernel" in options:
            add_kernel(op.home, op, function_kernel(PORTABLE, options["kernel"]))
        return op

    def _with_signature(self, op: OpDef, options: Mapping[str, Any]) -> OpDef:
        has_rule = bool(options.get("infer", True))
        op = with_signature(op, options, has_rule=has_rule)
        if not self.is_builtin:
            require_sound_patterns(op, has_rule=has_rule)
        return op

    def _fixed(self, function: Function) -> Function:
        return function if self.is_builtin else snapshot(function)

    def _op(
        self, name: str, doc: str | None, options: Mapping[str, Any], rule: Function, **fields: Any
    ) -> OpDef:
        """`rule` is its shape rule, unless the options have one."""
        attributes = _with_ranges(options.get("attributes", ()), options.get("ranges", {}))
        shapes = shapes_rule(options.get("shapes"), fields["inputs"], attributes)
        rule = options.get("infer") or rule
        rules = [*map(options.get, ("infer", "constraints", "align")), shapes and shapes.needs]
        op = OpDef(
            name=name,
            family=self.name,
            doc=inspect.cleandoc(doc or ""),
            attributes=attributes,
            shapes=shapes,
            infer=rule if isinstance(rule, Rule) else Rule(rule),
            constraints=tuple(map(Constraint.of, options.get("constraints", ()))),
            synonyms=as_names(options.get("synonyms", ())),
            samples=tuple(options.get("samples", ())),
            has_own_rules=not self.is_builtin and any(rules),
            home=as_registry(options.get("registry", self.registry)),
            **{key: options[key] for key in _AS_GIVEN if key in options},
            **fields,
        )
        require_sound(op)
        return op

    def _add(self, op: OpDef, options: Mapping[str, Any], **meaning: Any) -> list[OpDef]:
        """Register it with its gradient ops, which have this `meaning`, and give those."""
        gradients = []
        if op.gradient:
            plain = gradient_op(op, as_names(options.get("gradient_synonyms", ())), **meaning)
            gradients = list(filter(None, [plain, gradient_from_outputs(op, plain)]))
        for each in gradients:
            require_sound(each)
        op.declared_with.update({each.name: each for each in (op, *gradients)})
        listed = gradients if self.is_builtin else gradients[:1]  # `_NAME_bp` is found by its name
        add_ops(op.home, op, *listed, replace=options.get("replace", False))
        return gradients


def _as_parts(kind: type[Part], parts: Sequence[Part | str]) -> tuple[Part, ...]:
    given = [parts] if isinstance(parts, str) else parts
    return tuple(kind(part) if isinstance(part, str) else part for part in given)


def _with_ranges(given: Sequence[Attribute], ranges: Mapping[str, str]) -> tuple[Attribute, ...]:
    names = [each.name for each in given]
    for name in ranges.keys() - names:
        raise OpError(f"ranges: {name!r} is not an attribute.{suggestion(name, names)}")
    return tuple(attrs.evolve(x, range=ranges[x.name]) if x.name in ranges else x for x in given)


def _with_gradient(op: OpDef, names: Sequence[str] = ()) -> OpDef:
    """It takes the upstream gradients of the named outputs, or else of all that can be floats."""
    names = names or [part.name for part in op.outputs if {*part.dtypes.names} & {*FLOATS.names}]
    if not names or not _differentiated(op):
        return op
    return attrs.evolve(op, gradient=f"{op.name}_bp", differentiable=_positions(op.outputs, names))


def _differentiated(op: OpDef) -> list[int]:
    return [at for at, part in enumerate(op.inputs) if carries_gradient(part)]


def _positions(outputs: Sequence[Output], names: Sequence[str]) -> tuple[int, ...]:
    known, names = [part.name for part in outputs], as_names(names)
    for name in set(names) - set(known):
        raise OpError(f"{name!r} is not an output")
    return tuple(sorted(map(known.index, names))) or (0,)


@contextlib.contextmanager
def _declaring(name: str, unknown_options: Iterable[str], hint: str = "") -> Iterator[None]:
    """Has errors name the op. `hint` is for a TypeError in the author's function."""
    for option in unknown_options:
        raise TypeError(f"unexpected keyword argument {option!r}")
    try:
        yield
    except (OpError, TypeError) as error:
        hint = "" if isinstance(error, OpError) else hint
        raise OpError(f"cannot declare {name!r}: {error}{hint}", op=name) from error
