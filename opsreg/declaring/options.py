"""The keywords that each kind of declaration takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import DType
from opsreg.core.kernel import Call
from opsreg.core.opdef import Constraint, Input, Output, Rule, Sample
from opsreg.core.registry import Registry

Function: TypeAlias = Callable[..., Any]


class Options(TypedDict, total=False):
    """What every kind of declaration accepts."""

    shapes: Mapping[str, str | Sequence[str]] | Rule | Function
    """A pattern or alternatives for inputs and outputs, or a function that gives them."""
    dtype_of: Mapping[str, str]
    """The input whose dtype an input shares, or what an output's dtype follows from."""
    ranges: Mapping[str, str]
    """An interval for attributes, such as "[0, 1)"."""
    attributes: Sequence[Attribute]
    constraints: Sequence[Constraint | Callable[..., bool | None]]
    synonyms: Sequence[str]
    gradient_synonyms: Sequence[str]
    samples: Sequence[Sample]
    reference: Function
    surrogate_gradient: bool
    registry: Registry
    replace: bool


class PrimitiveOptions(Options, total=False):
    differentiable: Sequence[str]
    reads_out: str | None
    along: str | tuple[()] | None
    cpu_only: bool
    random: bool


class _OfFunction(Options, total=False):
    name: str
    doc: str
    dtypes: Iterable[Any]
    inputs: Sequence[Input | str]
    outputs: Sequence[Output | str]
    infer: Rule | Function | None
    derivative: Function | bool


class FormulaOptions(_OfFunction, total=False):
    """`doc`, `infer` and the last three, which `Formula` explains, are for opsreg's own."""

    align: Function
    covers: Callable[[Call], bool]
    precision: DType
    is_continuous: bool


class DefinitionOptions(_OfFunction, total=False):
    gradient: Function | bool
    differentiable: Sequence[str]
    kernel: Function
    along: str | tuple[()]
    cpu_only: bool
    random: bool
