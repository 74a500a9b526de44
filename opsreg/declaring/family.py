"""The three ways to declare an op: as a primitive, as a formula and as a definition."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, overload

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS, as_dtypes, promote
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import function_kernel
from opsreg.core.gradient import differentiable_inputs, gradient_from_outputs, gradient_op
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import (
    Constraint,
    Definition,
    Input,
    OpDef,
    Output,
    Rule,
    Sample,
    as_names,
    service,
)
from opsreg.core.registry import BUILTINS, Registry, add_kernel, add_ops, as_registry
from opsreg.core.rules import broadcast_shapes, inputs_broadcast, like
from opsreg.core.spec import TensorSpec
from opsreg.declaring.definitions import from_slopes, with_probed_outputs, with_whole_numbers
from opsreg.declaring.parameters import of_definition, of_formula, read_parameters
from opsreg.declaring.snapshot import snapshot
from opsreg.formula.tracing import Formula

Function: TypeAlias = Callable[..., Any]
Part = TypeVar("Part", Input, Output)


class Options(TypedDict, total=False):
    """What every kind of declaration accepts."""

    attributes: Sequence[Attribute]
    constraints: Sequence[Constraint | Callable[..., bool | None]]
    synonyms: Sequence[str]
    gradient_synonyms: Sequence[str]
    samples: Sequence[Sample]
    reference: Function
    registry: Registry
    replace: bool


class FormulaOptions(Options, total=False):
    name: str
    derivative: Function | bool
    dtypes: Iterable[Any]
    inputs: Sequence[Input]
    align: Function


class DefinitionOptions(Options, total=False):
    name: str
    doc: str
    dtypes: Iterable[Any]
    inputs: Sequence[Input | str]
    outputs: Sequence[Output | str]
    infer: Rule | Function
    gradient: Function | bool
    derivative: Function | bool
    differentiable: Sequence[str]
    kernel: Function
    along: str | tuple[()]
    cpu_only: bool
    random: bool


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
        gradient: Function | bool = False,
        differentiable: Sequence[str] = (),
        reads_out: str | None = None,
        along: str | tuple[()] | None = None,
        cpu_only: bool = False,
        random: bool = False,
        **options: Unpack[Options],
    ) -> OpDef:
        """Declare an op.

        An input or output given as a name is a float array. `infer` and the constraints ask for
        inputs' specs and attributes by parameter name; without `infer`, the output is like the
        first input. `kernel` is `function(*inputs, **attributes)`. `gradient` declares `NAME_bp`
        too: it is that op's kernel, or True to register the kernel later. It takes an upstream
        gradient for each output named in `differentiable`, or else for the first. `along` names the
        axis or axes attribute along which the op mixes elements, if it is independent across the
        rest; it is () for an elementwise op. Such ops run on Dask arrays.
        """
        _refuse_unknown(options, Options)
        declared, results = _as_parts(Input, inputs), _as_parts(Output, outputs)
        if not (kernel is None or callable(kernel)):
            raise OpError(f"cannot declare {name!r}: its kernel must be a function", op=name)
        if infer is None and not declared:
            raise OpError(f"cannot declare {name!r}: an op without inputs needs infer", op=name)
        op = self._op(
            name,
            doc,
            options,
            inputs=declared,
            outputs=results,
            differentiable=_positions(name, results, as_names(differentiable)),
            infer=_as_rule(infer or like(declared[0].name)),
            gradient=f"{name}_bp" if gradient else None,
            reads_out=reads_out,
            along=along,
            cpu_only=cpu_only,
            random=random,
        )
        for each, function in zip(self._add(op, options), (kernel, gradient), strict=False):
            if callable(function):
                add_kernel(op.home, each, function_kernel(PORTABLE, function))
        return op

    @overload
    def elementwise(self, function: Function, /, **options: Unpack[FormulaOptions]) -> OpDef: ...

    @overload
    def elementwise(self, /, **options: Unpack[FormulaOptions]) -> Callable[[Function], OpDef]: ...

    def elementwise(
        self, function: Function | None = None, /, **options: Unpack[FormulaOptions]
    ) -> OpDef | Callable[[Function], OpDef]:
        """Declare a function written with `opsreg.formula` as an op, with its `_bp` and kernels.

        Positional parameters are inputs, which broadcast. Parameters with a default, or after
        `*`, are attributes: floats, unless annotated as int, bool or str. The derivative is
        automatic, unless `derivative` is a function of the same parameters that gives the slope
        for each input, or False for no gradient.
        """
        if function is None:
            return partial(self.elementwise, **options)
        _refuse_unknown(options, FormulaOptions)
        name = options.get("name") or function.__name__
        spelt_out: list[Input | Attribute] = [
            *options.get("inputs", ()),
            *options.get("attributes", ()),
        ]
        with _declaring(name):
            dtypes = as_dtypes(options.get("dtypes", FLOATS))
            inputs, attributes = read_parameters(function, spelt_out, dtypes, of_formula)
            _require_plain(inputs)
        names = [part.name for part in inputs]
        align = Rule(options["align"]) if "align" in options else None
        broadcasts = [inputs_broadcast(*names)] if len(names) > 1 and align is None else []
        scalars = tuple(each.name for each in attributes if each.kind == "float")
        formula = Formula(self._fixed(function), len(inputs), scalars)
        slopes = options.get("derivative", True)
        op = self._op(
            name,
            function.__doc__ or "",
            {
                **options,  # type: ignore[typeddict-unknown-key]
                "attributes": attributes,
                "constraints": [*broadcasts, *options.get("constraints", ())],
            },
            inputs=inputs,
            outputs=(Output("y", dtypes, overwrites=names),),
            infer=_broadcast_rule(names, align),
            gradient=f"{name}_bp" if slopes else None,
            formula=formula,
            align=align,
        )
        wanted = [inputs.index(part) for part in differentiable_inputs(op)]
        gradient = formula.gradient(self._fixed(slopes) if callable(slopes) else None, wanted)
        _try_tracing(op, formula)
        if callable(slopes):
            _try_tracing(op, gradient)
        self._add(op, options, formula=gradient)
        return op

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
        float input's gradient. The other options are those of `declare` and `elementwise`.
        """
        if function is None:
            return partial(self.define, **options)
        _refuse_unknown(options, DefinitionOptions)
        op = self._defined_op(function, options)
        if not self.is_builtin:
            op = with_probed_outputs(op, function, keep="outputs" in options)
        floats = [part.name for part in op.outputs if "float32" in part.dtypes]
        names = as_names(options.get("differentiable", floats))
        own = options.get("gradient", options.get("derivative", True))
        if own and names and differentiable_inputs(op):
            positions = _positions(op.name, op.outputs, names)
            op = attrs.evolve(op, gradient=f"{op.name}_bp", differentiable=positions)
        gradient = with_whole_numbers(self._fixed(own), function) if callable(own) else None
        if gradient and "gradient" not in options:
            gradient = from_slopes(gradient, op)
        self._add(op, options, definition=Definition(gradient, forward=op))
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
            output_specs = service("opsreg.graph.definitions.shapes:output_specs")
            return output_specs(op.declared_with[name], arguments)

        op = self._op(
            name,
            options.get("doc") or function.__doc__ or "",
            {**options, "attributes": attributes},  # type: ignore[typeddict-unknown-key]
            inputs=inputs,
            outputs=_as_parts(Output, options.get("outputs", [Output("y", dtypes)])),
            infer=_as_rule(options.get("infer", traced_specs)),
            definition=Definition(with_whole_numbers(self._fixed(function), function)),
            along=options.get("along"),
            cpu_only=options.get("cpu_only", False),
            random=options.get("random", False),
        )
        return op

    def _fixed(self, function: Function) -> Function:
        return function if self.is_builtin else snapshot(function)

    def save_for_gradient(self, op: OpDef, *outputs: str) -> None:
        """Have a backward pass use `_NAME_bp`, which also takes these outputs of the op."""
        gradient = gradient_from_outputs(op, outputs)
        op.declared_with[gradient.name] = gradient
        add_ops(op.home, gradient)

    def _op(self, name: str, doc: str, options: Options, **fields: Any) -> OpDef:
        return OpDef(
            name=name,
            family=self.name,
            doc=inspect.cleandoc(doc),
            attributes=tuple(options.get("attributes", ())),
            constraints=tuple(map(Constraint.of, options.get("constraints", ()))),
            synonyms=as_names(options.get("synonyms", ())),
            samples=tuple(options.get("samples", ())),
            reference=options.get("reference"),
            home=as_registry(options.get("registry", self.registry)),
            **fields,
        )

    def _add(self, op: OpDef, options: Options, **gradient: Any) -> list[OpDef]:
        ops = [op]
        if op.gradient:
            ops.append(gradient_op(op, as_names(options.get("gradient_synonyms", ())), **gradient))
        op.declared_with.update({each.name: each for each in ops})
        add_ops(op.home, *ops, replace=options.get("replace", False))
        return ops


def _as_parts(kind: type[Part], parts: Sequence[Part | str]) -> tuple[Part, ...]:
    given = [parts] if isinstance(parts, str) else parts
    return tuple(kind(part) if isinstance(part, str) else part for part in given)


def _require_plain(inputs: Sequence[Input]) -> None:
    if not inputs:
        raise OpError("a formula takes one or more inputs")
    for part in inputs:
        if part.optional or part.variadic or part.host:
            raise OpError(
                f"the input {part.name!r} of a formula cannot be optional, variadic or host"
            )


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


def _broadcast_rule(names: Sequence[str], align: Rule | None) -> Rule:
    def infer(**arguments: Any) -> TensorSpec:
        specs = [arguments[name] for name in names]
        # With an alignment the other inputs are fitted to the first, which keeps its shape.
        shape = specs[0].shape if align else broadcast_shapes(*(spec.shape for spec in specs))
        return TensorSpec(shape, promote(*(spec.dtype for spec in specs)))

    return Rule(infer, tuple(names))


def _try_tracing(op: OpDef, formula: Formula) -> None:
    """Find a faulty formula where it is declared, not where it is first called."""
    if any(each.required and each.kind != "float" for each in op.attributes):
        return
    with _declaring(op.name):
        formula.trace({each.name: each.default for each in op.attributes})


@contextlib.contextmanager
def _declaring(name: str) -> Iterator[None]:
    try:
        yield
    except (OpError, TypeError) as error:
        hint = "" if isinstance(error, OpError) else " (use the functions of opsreg.formula)"
        raise OpError(f"cannot declare {name!r}: {error}{hint}", op=name) from error
