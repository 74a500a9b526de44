"""Declares a calling form: a definition whose signature gives its inputs and attributes."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias, TypedDict, Unpack

import attrs

from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, DTypes
from opsreg.core.errors import OpError
from opsreg.core.function_kernel import function_kernel
from opsreg.core.gradient import differentiable_inputs, gradient_op
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import Constraint, Definition, OpDef, Output, Rule, Sample, as_tuple
from opsreg.core.registry import BUILTINS, add_kernel, add_ops, builtin_names, lookup
from opsreg.core.services import service
from opsreg.declaring.dtype_rules import FLOAT_INPUTS
from opsreg.declaring.signatures import shapes_rule, with_signature
from opsreg.dispatch.api import infer
from opsreg.nd4j.calls import REARRANGEMENTS, Rearrangement
from opsreg.nd4j.loading import REGISTRY
from opsreg.nd4j.parameters import Parameters, by_name

Function: TypeAlias = Callable[..., Any]


AREAS: dict[str, list[OpDef]] = {}
"""The ops that each module of `forms` has declared."""

_BUILTIN_CALLEES: dict[str, OpDef | None] = dict.fromkeys(builtin_names())
"""In a form's function a name means the built-in op, and never the form that shadows it."""


class Options(TypedDict, total=False):
    """A key of any of the tables may be several names."""

    name: str
    """Any further words are synonyms. It is usually the function's, without a leading `_`."""
    synonyms: str
    twin: str
    """The name of another op that is declared alike."""
    doc: str
    inputs: Mapping[str, Any]
    """The annotations of inputs that the function takes in `*`, written as outputs are."""
    takes: Any
    """The annotation of the inputs that the function annotates as `Any`."""
    defaults: Mapping[str, Any]
    """Attributes that the function takes in `**`. A type in place of a value is required."""
    choices: Mapping[str, Sequence[Any]]
    ranges: Mapping[str, str]
    i: str
    """The attributes in `i_args`, where `_` skips a place. Usually its integers and flags."""
    t: str
    """Usually its floats, and for `d` its dtype. No usual list has what a given list has."""
    b: str
    d: str
    outputs: str
    """`*name` is several, `name?` is optional and `name!` has no gradient.

    It is usually y, or z if y is an input, or dx for a gradient.
    """
    shapes: Mapping[str, Any] | Rule | Function | OpDef | None
    """A gradient may give its forward form: it has the same inputs, and g is like y."""
    dtype_of: Mapping[str, str | DTypes]
    """A rule, or what an output may be if no rule says which it is. See `_usual_dtype`."""
    gives: str | DTypes
    """The same, for every output."""
    constraints: Sequence[Any]
    gradient: bool
    gradient_synonyms: str
    own_bp: bool
    """libnd4j's `NAME_bp` is a form of its own, so the usual gradient op is `NAME_vjp`."""
    rearrange: Rearrangement
    listed: bool
    """False for a step of other forms, which is in no registry."""
    cpu_only: bool


def form(*samples: Sample, **options: Unpack[Options]) -> Callable[[Function], OpDef]:
    """Declare a function of built-in ops in libnd4j's registry, with its gradient.

    One with only host inputs may have nothing to trace, and is annotated to return a `Relay`.
    """

    def declare(function: Function) -> OpDef:
        if twin := options.pop("twin", None):
            renamed: Options = {**options, "name": twin, "synonyms": ""}
            form(*samples, **renamed)(function)
        op = _declaration(function, samples, options)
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


def _declaration(written: Function, samples: Sequence[Sample], options: Options) -> OpDef:
    name, *synonyms = options.get("name", written.__name__.lstrip("_")).split()
    parameters = Parameters(written, options)
    inputs = parameters.inputs
    own_names = [*parameters.attributes, *(part.name for part in inputs)]
    function = own_refusals(*own_names)(parameters.with_values(written))
    relays = written.__annotations__["return"] is Relay
    is_gradient = name.endswith(("_bp", "_grad", "Bp"))
    usual = "dx" if is_gradient else "z" if any(part.name == "y" for part in inputs) else "y"
    words = {word.strip("*?!"): word for word in options.get("outputs", usual).split()}
    dtypes = {each: options.get("gives") or _usual_dtype(each, parameters) for each in words}
    dtypes |= by_name(options.get("dtype_of", {}))
    rules = {each: rule for each, rule in dtypes.items() if isinstance(rule, str)}
    constraints = [*parameters.constraints, *options.get("constraints", ())]

    def traced_specs(**arguments: Any) -> Any:
        return service("output_specs")(op, arguments)

    def relayed_specs(**arguments: Any) -> Any:
        specs = [spec for part in inputs for spec in as_tuple(arguments.pop(part.name))]
        relay = function(*(spec and spec.contents for spec in specs), **arguments)
        return infer(lookup(BUILTINS, relay.op), *relay.inputs, **relay.attributes)

    op = OpDef(
        name=name,
        family="nd4j",
        doc=inspect.cleandoc(options.get("doc") or written.__doc__ or ""),
        synonyms=(*synonyms, *options.get("synonyms", "").split()),
        inputs=tuple(inputs),
        outputs=tuple(_output(word, dtypes[each]) for each, word in words.items()),
        attributes=tuple(parameters.attributes.values()),
        shapes=_shapes(options.get("shapes", {}), parameters, words.values()),
        constraints=tuple(map(Constraint.of, constraints)),
        samples=tuple(samples),
        infer=Rule(relayed_specs if relays else traced_specs),
        definition=None if relays else _definition(function),
        random="seed" in parameters.attributes,
        cpu_only=options.get("cpu_only", False),
        home=REGISTRY,
    )
    op = with_signature(op, {"dtype_of": rules})
    if relays:
        add_kernel(REGISTRY, op, function_kernel(PORTABLE, partial(_relayed, function)))
    elif options.get("gradient", not is_gradient):
        op = _with_gradient(op, words, "vjp" if options.get("own_bp") else "bp")
    return op


def _output(word: str, dtypes: str | DTypes) -> Output:
    declared = dtypes if isinstance(dtypes, DTypes) else EVERY_DTYPE
    return Output(word.strip("*?!"), declared, optional="?" in word, variadic="*" in word)


def _usual_dtype(output: str, parameters: Parameters) -> str:
    """dx is like x. Others follow `dtype`, or the floats beside a `Float`, or the first input."""
    arrays = [part for part in parameters.inputs if not part.host]
    if any(output == f"d{part.name}" for part in arrays):
        return output[1:]
    if "dtype" in parameters.attributes:
        return "dtype"
    needs_floats = any(part.dtypes == FLOATS and not part.optional for part in arrays)
    return FLOAT_INPUTS if needs_floats and len(arrays) > 1 else parameters.inputs[0].name


def _shapes(given: Any, parameters: Parameters, outputs: Iterable[str]) -> Rule | None:
    """Where the patterns leave one out, an input has its annotation's, and a plain dx that of x."""
    if not (given or parameters.patterns):
        return None
    if isinstance(given, OpDef):
        given = _backward_shapes(given)
    own = shapes_rule(given, parameters.inputs, [*parameters.attributes.values()])
    assert own is not None

    def patterns(**settings: Any) -> dict[str, Any]:
        found = {**parameters.patterns, **by_name(own(settings))}
        exact = {
            f"d{x}": each for x, each in found.items() if type(each) is str and "#" not in each
        }
        return {dx: exact[dx] for dx in outputs if dx in exact} | found

    return Rule(patterns, own.needs)


def _backward_shapes(forward: OpDef) -> Rule:
    own, outputs = forward.shapes, {part.name for part in forward.outputs}
    upstream = {"y": "g", "ys": "gs"}
    assert own is not None

    def patterns(**settings: Any) -> dict[str, Any]:
        found = {upstream.get(name, name): each for name, each in own(settings).items()}
        return {name: each for name, each in found.items() if name not in outputs}

    return Rule(patterns, own.needs)


def _with_gradient(op: OpDef, words: Mapping[str, str], suffix: str) -> OpDef:
    positions = tuple(
        at
        for at, y in enumerate(op.outputs)
        if "!" not in words[y.name] and {*y.dtypes.names} & {*FLOATS.names}
    )
    if not (positions and differentiable_inputs(op)):
        return op
    return attrs.evolve(op, gradient=f"{op.name}_{suffix}", differentiable=positions)


def _register(op: OpDef, module: str, options: Options) -> OpDef:
    ops = [op]
    if op.gradient:
        synonyms = options.get("gradient_synonyms", "").split()
        derived = gradient_op(op, synonyms, None, _definition(None, forward=op))
        ops.append(attrs.evolve(derived, name=op.gradient))
    op.declared_with.update({each.name: each for each in ops})
    if options.get("listed", True):
        AREAS.setdefault(module.rpartition(".")[2], []).extend(ops)
        add_ops(REGISTRY, *ops, replace=True)
    return op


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


def own_refusals(*alike: str, **renamed: str) -> Callable[[Function], Function]:
    """What an inner op refuses in these arguments, the form refuses in its own.

    Every form does so for the names that it has. `renamed` has its names for the inner op's others.
    """

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*inputs: Any, **attributes: Any) -> Any:
            try:
                return function(*inputs, **attributes)
            except OpError as error:
                stem, bracket, position = (error.argument or "").partition("[")
                _, _, expected = str(error).partition(": expected ")
                if not (expected and (stem in alike or stem in renamed)):
                    raise
                name = renamed.get(stem, stem) + bracket + position
                message = f"{name}: expected {expected}"
                raise OpError(message, argument=name, constraint=error.constraint) from None

        return call

    return decorate


def vjp(op: OpDef) -> OpDef:
    """The op that takes `op`'s inputs and upstream gradients, and gives the inputs' gradients."""
    return op.declared_with[str(op.gradient)]
