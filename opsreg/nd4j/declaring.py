"""Declares a calling form: a definition whose signature gives its inputs and attributes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import UnionType
from typing import Annotated, Any, TypeAlias, Unpack, get_args

import attrs

from opsreg.core.attributes import REQUIRED
from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, INTEGERS, NUMBERS, REALS, STRINGS, DType, DTypes
from opsreg.core.function_kernel import function_kernel
from opsreg.core.gradient import differentiable_inputs, gradient_op
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import (
    Constraint,
    Definition,
    Input,
    OpDef,
    Output,
    Rule,
    Sample,
    as_tuple,
)
from opsreg.core.registry import BUILTINS, add_kernel, add_ops, builtin_names, lookup
from opsreg.core.services import service
from opsreg.declaring.dtype_rules import FLOAT_INPUTS
from opsreg.declaring.options import SignatureOptions
from opsreg.declaring.signatures import shapes_rule, with_ranges, with_signature
from opsreg.dispatch.api import infer
from opsreg.nd4j.arguments import LIST, ONE_VALUE, Argument
from opsreg.nd4j.calls import REARRANGEMENTS, Rearrangement
from opsreg.nd4j.loading import REGISTRY

Function: TypeAlias = Callable[..., Any]

# The annotations of inputs, some with patterns. A host input reaches the function as an array.
Data: TypeAlias = Annotated[Any, Input("", EVERY_DTYPE)]
Number: TypeAlias = Annotated[Any, Input("", NUMBERS)]
Real: TypeAlias = Annotated[Any, Input("", REALS)]
Float: TypeAlias = Annotated[Any, Input("", FLOATS)]
Index: TypeAlias = Annotated[Any, Input("", INTEGERS)]
Host: TypeAlias = Annotated[Any, Input("", REALS, host=True)]
Scalar: TypeAlias = Annotated[Any, Input("", REALS, host=True), ONE_VALUE]
Listed: TypeAlias = Annotated[Any, Input("", REALS, host=True), LIST]
Filling: TypeAlias = Annotated[Any, Input("", NUMBERS, host=True), ONE_VALUE]
Text: TypeAlias = Annotated[Any, Input("", STRINGS, host=True)]
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]

AREAS: dict[str, list[OpDef]] = {}
"""The ops that each module of `forms` has declared."""

_BUILTIN_CALLEES: dict[str, OpDef | None] = dict.fromkeys(builtin_names())
"""In a form's function a name means the built-in op, and never the form that shadows it."""

_KINDS: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Ints: "ints",
    Floats: "floats",
    DType: "dtype",
}


class Options(SignatureOptions, total=False):
    name: str
    doc: str
    synonyms: str
    i: str
    """The attributes in `i_args`, in order. `*name` takes the rest, and `_` skips a place."""
    t: str
    b: str
    d: str
    defaults: Mapping[str, Any]
    """Attributes that the function takes in `**`. A type in place of a value is required."""
    choices: Mapping[str, Sequence[Any]]
    outputs: str
    """`*name` is several, `name?` is optional and `name!` has no gradient."""
    dtypes: Mapping[str, DTypes]
    """What an output may be, where no rule of `dtype_of` says which it is."""
    constraints: Sequence[Any]
    gradient: Function | bool
    gradient_synonyms: str
    own_bp: bool
    """libnd4j's `NAME_bp` is a form of its own, so the usual gradient op is `NAME_vjp`."""
    rearrange: Rearrangement
    relays: bool
    """It has only host inputs, so nothing to trace. Its function gives the `Relay` to make."""
    listed: bool
    """False for a step of other forms, which is in no registry."""
    random: bool
    cpu_only: bool


def form(*samples: Sample, **options: Unpack[Options]) -> Callable[[Function], OpDef]:
    """Declare a function of built-in ops in libnd4j's registry, with its gradient."""

    def declare(function: Function) -> OpDef:
        op = _declaration(function, samples, options)
        if op.definition is None:
            add_kernel(REGISTRY, op, function_kernel(PORTABLE, partial(_relayed, function)))
        if "rearrange" in options:
            REARRANGEMENTS[op] = options["rearrange"]
        return _register(op, function.__module__, options)

    return declare


class Relay:
    """A call of a built-in op or of an unlisted form, to be checked or run."""

    def __init__(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> None:
        self.op, self.inputs, self.attributes = op, inputs, attributes


def _relayed(function: Function, /, *inputs: Any, **attributes: Any) -> Any:
    relay = function(*inputs, **attributes)
    return lookup(BUILTINS, relay.op)(*relay.inputs, **relay.attributes)


def _definition(function: Function | None, forward: OpDef | None = None) -> Definition:
    return Definition(function, forward, callees=_BUILTIN_CALLEES)


def _declaration(function: Function, samples: Sequence[Sample], options: Options) -> OpDef:
    name = options.get("name", function.__name__)
    parameters = inspect.signature(function).parameters.values()
    annotated = {
        _input(each): each.annotation for each in parameters if each.kind < each.KEYWORD_ONLY
    }
    inputs = list(annotated)
    outputs = options.get("outputs", "y").split()
    differentiable = tuple(i for i, word in enumerate(outputs) if "!" not in word)

    def traced_specs(**arguments: Any) -> Any:
        return service("output_specs")(op, arguments)

    def relayed_specs(**arguments: Any) -> Any:
        specs = [spec for part in inputs for spec in as_tuple(arguments.pop(part.name))]
        relay = function(*(spec and spec.contents for spec in specs), **arguments)
        return infer(lookup(BUILTINS, relay.op), *relay.inputs, **relay.attributes)

    attributes = with_ranges(list(_attributes(function, options)), options)
    op = OpDef(
        name=name,
        family="nd4j",
        doc=inspect.cleandoc(options.get("doc") or function.__doc__ or ""),
        synonyms=tuple(options.get("synonyms", "").split()),
        inputs=tuple(inputs),
        outputs=tuple(_output(word, options) for word in outputs),
        attributes=attributes,
        shapes=_with_annotations(shapes_rule(options, inputs, attributes), annotated),
        constraints=tuple(map(Constraint.of, options.get("constraints", ()))),
        samples=tuple(samples),
        infer=Rule(relayed_specs if options.get("relays") else traced_specs),
        definition=None if options.get("relays") else _definition(function),
        random=options.get("random", False),
        cpu_only=options.get("cpu_only", False),
        home=REGISTRY,
    )
    op = with_signature(op, _with_usual_dtypes(op, options))
    is_gradient = name.endswith(("_bp", "_grad", "Bp"))
    wanted = options.get("gradient", op.definition is not None and not is_gradient)
    if wanted and differentiable and differentiable_inputs(op):
        gradient = f"{name}_{'vjp' if options.get('own_bp') else 'bp'}"
        op = attrs.evolve(op, gradient=gradient, differentiable=differentiable)
    return op


def _with_annotations(rule: Rule | None, annotated: Mapping[Input, Any]) -> Rule | None:
    """An input that the rule leaves out has the patterns of its annotation."""
    usual = {part.name: each for part, kind in annotated.items() for each in get_args(kind)[2:]}
    if not usual:
        return rule
    own = rule or Rule(dict, ())
    return Rule(lambda **settings: {**usual, **own(settings)}, own.needs)


def of_dtype(dtypes: DTypes, output: str = "y", otherwise: str = "") -> Any:
    """The options of a form whose `dtype` attribute, or else an input, gives an output's."""
    return {"choices": {"dtype": list(dtypes)}, "dtype_of": {output: f"dtype {otherwise}"}}


def _with_usual_dtypes(op: OpDef, options: Options) -> Options:
    """Where a form with patterns needs a `Float`, its outputs are by default like its floats."""
    if op.shapes is None or all(part.optional or part.dtypes != FLOATS for part in op.inputs):
        return options
    names = [part.name for part in op.outputs if part.name not in options.get("dtypes", {})]
    dtype_of = {**dict.fromkeys(names, FLOAT_INPUTS), **options.get("dtype_of", {})}
    return {**options, "dtype_of": dtype_of}


def _register(op: OpDef, module: str, options: Options) -> OpDef:
    ops = [op]
    if op.gradient:
        own = options.get("gradient")
        definition = _definition(own if callable(own) else None, forward=op)
        derived = gradient_op(op, options.get("gradient_synonyms", "").split(), None, definition)
        ops.append(attrs.evolve(derived, name=op.gradient))
    op.declared_with.update({each.name: each for each in ops})
    if options.get("listed", True):
        AREAS.setdefault(module.rpartition(".")[2], []).extend(ops)
        add_ops(REGISTRY, *ops, replace=True)
    return op


def _input(parameter: inspect.Parameter) -> Input:
    model: Input = get_args(parameter.annotation)[1]
    is_starred = parameter.kind is parameter.VAR_POSITIONAL
    optional = parameter.default is None or parameter.name.startswith("maybe_")
    name = parameter.name.removeprefix("maybe_")  # Python has no default before a required one
    return attrs.evolve(model, name=name, optional=optional, variadic=is_starred)


def _output(word: str, options: Options) -> Output:
    name = word.strip("*?!")
    dtypes = options.get("dtypes", {}).get(name, EVERY_DTYPE)
    return Output(name, dtypes, optional="?" in word, variadic="*" in word)


def _attributes(function: Function, options: Options) -> Iterator[Argument]:
    declared = {
        each.name: (each.annotation, REQUIRED if each.default is each.empty else each.default)
        for each in inspect.signature(function).parameters.values()
        if each.kind is each.KEYWORD_ONLY
    }
    for name, value in options.get("defaults", {}).items():
        declared[name] = (value, REQUIRED) if isinstance(value, type) else (type(value), value)
    places: dict[str, list[str]] = {name: [] for name in (*declared, "_")}
    for letter in "ibtd":
        for index, word in enumerate(str(options.get(letter, "")).split()):
            places[word.lstrip("*")].append(f"{letter}{index}{':' * word.startswith('*')}")
    for name, (annotation, default) in declared.items():
        kind = _KINDS[get_args(annotation)[0] if type(annotation) is UnionType else annotation]
        position = next((place for place in places[name] if place[0] != "d"), None)
        others = [place for place in places[name] if place != position]
        yield Argument(
            name,
            kind,
            default,
            f"`nd4j.execute` also reads it from {' and '.join(others)}." if others else "",
            position=position,
            choices=options.get("choices", {}).get(name, ()),
            places=tuple(places[name]),
        )


def respell(module: str, builtin: str, names: str, gradient_synonyms: str = "") -> None:
    """A built-in op that has libnd4j's form already, under libnd4j's name and synonyms."""
    model = lookup(BUILTINS, builtin)
    name, *synonyms = names.split()
    if name == model.name:
        synonyms = list(dict.fromkeys([*model.synonyms, *synonyms]))
    op = attrs.evolve(
        model,
        name=name,
        synonyms=tuple(synonyms),
        formula=None,
        align=None,
        definition=_definition(model),
        home=REGISTRY,
        gradient=model.gradient and f"{name}_bp",
        declared_with={},
    )
    _register(op, module, {"gradient_synonyms": gradient_synonyms})


def vjp(op: OpDef) -> OpDef:
    """The op that takes `op`'s inputs and upstream gradients, and gives the inputs' gradients."""
    return op.declared_with[str(op.gradient)]
