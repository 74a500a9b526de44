"""The declaration of an op, and its parts."""

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from inspect import Parameter
from types import FunctionType, MappingProxyType
from typing import Any, Protocol

import attrs

from opsreg.core.any_size import WITHOUT_SIZES
from opsreg.core.attributes import Attribute
from opsreg.core.caches import Memo, Opaque
from opsreg.core.dtypes import FLOATS, DTypes, as_dtypes
from opsreg.core.services import service


@attrs.frozen
class Input:
    """An array that an op takes.

    A `host` input, such as a target shape, stays on the CPU, and rules see its contents.
    A `variadic` input takes one or more arrays (none or more, if also `optional`).
    """

    name: str
    dtypes: DTypes = attrs.field(default=FLOATS, converter=as_dtypes)
    doc: str = ""
    optional: bool = attrs.field(default=False, kw_only=True)
    variadic: bool = attrs.field(default=False, kw_only=True)
    host: bool = attrs.field(default=False, kw_only=True)


def as_tuple(given: Any) -> tuple[Any, ...]:
    """One array or spec, or several, as a tuple."""
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen
class Output:
    """An array that an op returns. It can be written over the inputs in `overwrites` uncopied."""

    name: str
    dtypes: DTypes = attrs.field(default=FLOATS, converter=as_dtypes)
    doc: str = ""
    optional: bool = attrs.field(default=False, kw_only=True)
    variadic: bool = attrs.field(default=False, kw_only=True)
    overwrites: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=as_names)


@attrs.frozen
class Rule:
    """A function that asks by parameter name for what it needs: inputs' specs, and attributes."""

    function: Callable[..., Any]
    needs: tuple[str, ...] | None = attrs.field()
    """None for a function with `**kwargs`, which gets everything."""

    @needs.default
    def _parameter_names(self) -> tuple[str, ...] | None:
        if type(self.function) is FunctionType and not self.function.__dict__:
            # Nothing overrides its signature. `inspect` would take a sixth of `import opsreg`.
            code = self.function.__code__
            if not code.co_flags & inspect.CO_VARARGS:
                names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                return None if code.co_flags & inspect.CO_VARKEYWORDS else names
        parameters = inspect.signature(self.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return None if takes_all else tuple(parameters)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        if self.needs is None:
            return self.function(**arguments)
        return self.function(**{name: arguments[name] for name in self.needs})


@attrs.frozen
class Constraint:
    """A named check on specs and attributes, which raises `Mismatch` or returns False."""

    name: str
    doc: str
    check: Rule

    @classmethod
    def of(cls, check: "Constraint | Callable[..., bool | None]") -> "Constraint":
        """The constraint that has a function's name and docstring."""
        if isinstance(check, Constraint):
            return check
        return cls(check.__name__, inspect.getdoc(check) or "", Rule(check))


@attrs.frozen(init=False, eq=False)
class Sample:
    """A call for the conformance kit to start from.

    An input is a shape (filled with random data), a NumPy array (used as it is), or None for an
    absent one. With `violates`, it is a call that the constraint of that name must refuse.
    """

    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]
    violates: str | None

    def __init__(self, /, *inputs: Any, violates: str | None = None, **attributes: Any) -> None:
        self.__attrs_init__(inputs, MappingProxyType(attributes), violates)


class Traceable(Protocol):
    """What an op needs of its formula, which `opsreg.formula.tracing` supplies."""

    @property
    def scalars(self) -> tuple[str, ...]:
        """The attributes that stay arguments of a compiled kernel."""

    def trace(self, attributes: Mapping[str, Any]) -> tuple[Any, ...]:
        """An expression for each output."""

    def inlined(self, op: "OpDef", inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result of calling its op inside another formula."""


@attrs.frozen(eq=False)
class Definition:
    """An op's meaning as a function of other ops. `opsreg.graph.definitions` traces it."""

    function: Callable[..., Any] | None
    """None for the gradient that is derived from the definition of `forward`."""
    forward: "OpDef | None" = None
    callees: dict[str, "OpDef | None"] = attrs.field(factory=dict)
    """What each op name in it meant when first used. None is the built-in op of that name."""
    has_kernels: bool = False
    """Whether the op has kernels of its own too, and so stays whole in a graph."""
    outputs: tuple[int, ...] = ()
    """The positions of the forward outputs that a gradient's rule asks for."""
    is_given_outputs: bool = False
    """Whether those are inputs of its op, or else are computed again."""
    wraps_a_kernel: bool = False
    """Whether it only passes them to `_NAME_bp`, which has no definition."""
    asks_wanted: bool = False
    wanted: tuple[bool, ...] | None = None
    """Which of a call's gradients its op gives, if not all."""
    trace: Callable[..., Any] | None = None
    """Gives a call's trace, in place of the function, for an op that is cut from other traces."""


class Symbolic(Opaque):
    """Stands for an array. An op that is called on one is recorded, and not run."""

    __slots__ = ()

    def record(self, op: "str | OpDef", inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        raise NotImplementedError


draw_recorder: ContextVar[Callable[..., Any] | None] = ContextVar("draw_recorder", default=None)
"""While a definition is traced: records a call on plain arrays if it draws, or else gives None."""


def symbolic_among(arguments: Iterable[Any]) -> Symbolic | None:
    """The first symbolic argument. Lists are searched too, as a variadic input may be one."""
    for argument in arguments:
        for each in argument[:1] if type(argument) in (list, tuple) else (argument,):
            if isinstance(each, Symbolic):
                return each
    return None


def call_op(
    op: "str | OpDef", inputs: Sequence[Any], keywords: Mapping[str, Any], registry: Any = None
) -> Any:
    """What calling an op as a function does."""
    if (symbolic := symbolic_among((*inputs, *keywords.values()))) is not None:
        return symbolic.record(op, inputs, keywords)
    return service("execute")(op, *inputs, **{"registry": registry, **keywords})


@attrs.frozen(eq=False, repr=False, kw_only=True)
class OpDef(Opaque):
    """All that is declared about an op. `declare`, `elementwise` and `define` make one.

    Calling it executes the op on arrays, and records it on the values of a graph or a definition.
    """

    name: str
    family: str
    doc: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    infer: Rule
    """Gives the spec of the output, or a sequence of specs, one for each output of this call."""
    attributes: tuple[Attribute, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    shapes: Rule | None = None
    """Gives the inputs' and outputs' patterns, from the attributes and ranks that it asks for."""
    dtype_of: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    """What an input's or an output's dtype follows from."""
    synonyms: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()
    gradient: str | None = None
    """The name of the op that computes this one's gradient."""
    differentiable: tuple[int, ...] = (0,)
    """The positions of the outputs whose upstream gradients that op takes."""
    surrogate_gradient: bool = False
    """Whether that is deliberately not the derivative, so that the kit does not compare the two."""
    gradient_of: str | None = None
    upstream: int = 0
    """For a gradient op, how many of its last inputs are upstream gradients."""
    formula: Traceable | None = None
    definition: Definition | None = None
    reference: Callable[..., Any] | None = None
    """`function(*inputs, **attributes)`, plain and precise, for the conformance kit to trust."""
    align: Rule | None = None
    """For a formula: the shapes, by input name, to view inputs in so that they broadcast."""
    reads_out: str | None = None
    """An attribute that, unless it is 0, makes the op read what `out` held before."""
    along: str | tuple[()] | None = None
    """The axis or axes attribute along which elements mix. Across other axes they do not.

    () is for an elementwise op, which mixes along none.
    """
    has_own_rules: bool = True
    """Whether a user wrote a check or shape rule. Those run on each call's actual sizes."""
    cpu_only: bool = False
    random: bool = False
    """Whether two identical calls may give different results."""
    unkeyed: "OpDef | None" = None
    """For the form of a random op that takes a key, the op itself. See `opsreg.core.draws`."""
    home: Any = None
    """The Registry that it was declared in."""
    declared_with: dict[str, "OpDef"] = attrs.field(factory=dict)
    """It and its gradient op, by name. They stay a pair even if other ops take their names."""
    memo: Memo = attrs.field(factory=Memo, init=False)
    """Caches about it. Kept anywhere else, they would keep it and its weights alive."""

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        return call_op(self, inputs, keywords, self.home)

    def __deepcopy__(self, memo: Any) -> "OpDef":
        return self  # kernels are found by its identity

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature(list(_parameters(self)))

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.synonyms)

    @property
    def runs_as_definition(self) -> bool:
        return self.definition is not None and not self.definition.has_kernels

    @property
    def argument_names(self) -> list[str]:
        """Those of the inputs, and then of the attributes."""
        return [part.name for part in self.inputs] + [part.name for part in self.attributes]

    @property
    def input_count(self) -> tuple[int, int | None]:
        """The fewest and the most inputs. None is no limit."""
        return _count(self.inputs)

    @property
    def output_count(self) -> tuple[int, int | None]:
        return _count(self.outputs)

    def input_slots(self, count: int) -> list[Input]:
        """The declared input that each of `count` arranged inputs belongs to."""
        if count == len(self.inputs):
            return list(self.inputs)
        spare = count - len(self.inputs) + 1
        return [part for part in self.inputs for _ in range(spare if part.variadic else 1)]

    def returned(self, results: Sequence[Any]) -> Any:
        """As a caller gets them: one alone, unless there could as well be more of its kind."""
        return results[0] if len(results) == 1 and not self.outputs[0].variadic else tuple(results)

    def by_input_name(self, arranged: Sequence[Any]) -> dict[str, Any]:
        """Arranged inputs by name. A variadic input's are gathered in a tuple."""
        named: dict[str, Any] = {}
        extra, start = len(arranged) - len(self.inputs), 0
        for part in self.inputs:
            end = start + 1 + extra * part.variadic
            named[part.name] = tuple(arranged[start:end]) if part.variadic else arranged[start]
            start = end
        return named

    def __repr__(self) -> str:
        inputs = ", ".join(part.name for part in self.inputs)
        return f"<OpDef {self.name}({inputs}) -> {', '.join(part.name for part in self.outputs)}>"


WITHOUT_SIZES.add(OpDef)


def function_of(op: OpDef) -> Callable[..., Any] | None:
    """The function that defines it, or the op that it is the gradient of. It holds any weights."""
    if op.definition is None:
        return None
    return op.definition.function or (op.definition.forward and function_of(op.definition.forward))


def _count(parts: Sequence[Input | Output]) -> tuple[int, int | None]:
    fewest = sum(not part.optional for part in parts)
    return fewest, None if any(part.variadic for part in parts) else len(parts)


def _parameters(op: OpDef) -> Iterable[Parameter]:
    """An optional input has a default only where Python allows one."""
    for position, part in enumerate(op.inputs):
        name = f"{part.name}_" if keyword.iskeyword(part.name) else part.name
        if part.variadic:
            yield Parameter(name, Parameter.VAR_POSITIONAL)
            break
        default = None if all(later.optional for later in op.inputs[position:]) else Parameter.empty
        yield Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
    named = [a for a in op.attributes if a.name.isidentifier() and not keyword.iskeyword(a.name)]
    for each in named:
        default = Parameter.empty if each.required else each.default
        yield Parameter(each.name, Parameter.KEYWORD_ONLY, default=default)
    yield Parameter("out", Parameter.KEYWORD_ONLY, default=None)
    if len(named) < len(op.attributes):
        yield Parameter("attributes", Parameter.VAR_KEYWORD)
