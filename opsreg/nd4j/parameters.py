"""Reads a form's inputs and attributes from the signature of its function.

A keyword-only parameter is an attribute, and a positional one is an input. A positional one that is
annotated as an attribute is both, as libnd4j takes it either way: `k: int` is the attribute `k` and
the optional host input `k_input`, which wins. The function gets the one value.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import attrs

from opsreg.core.attributes import REQUIRED
from opsreg.core.dtypes import DType, DTypes
from opsreg.core.opdef import Input
from opsreg.nd4j.arguments import Argument, ints, number, whole
from opsreg.nd4j.kinds import Floats, Ints, Listed, Scalar

_KINDS: dict[Any, tuple[str, str]] = {
    bool: ("bool", "i"),
    int: ("int", "i"),
    Ints: ("ints", "i"),
    float: ("float", "t"),
    Floats: ("floats", "t"),
    tuple: ("floats", "t"),
    DType: ("dtype", "d"),
}
"""By annotation: the kind of attribute, and the list that it usually lies in."""


class _Parameter(NamedTuple):
    name: str
    annotation: Any
    default: Any = REQUIRED
    kind: Any = inspect.Parameter.KEYWORD_ONLY

    @property
    def parts(self) -> tuple[Any, ...]:
        """Its type, and then what `Annotated` adds."""
        given = self.annotation
        given = get_args(given)[0] if get_origin(given) in (Union, UnionType) else given
        return get_args(given) if get_origin(given) is Annotated else (given,)

    def mark(self, kinds: Any, otherwise: Any = None) -> Any:
        return next((each for each in self.parts[1:] if isinstance(each, kinds)), otherwise)


def by_name(table: Mapping[str, Any]) -> dict[str, Any]:
    """A key may be several names."""
    return {name: value for names, value in table.items() for name in names.split()}


def _parameters(function: Callable[..., Any], options: Mapping[str, Any]) -> Iterator[_Parameter]:
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_POSITIONAL and "inputs" in options:
            for word, annotation in by_name(options["inputs"]).items():
                default = None if word.endswith("?") else REQUIRED
                kind = each.VAR_POSITIONAL if word.startswith("*") else each.POSITIONAL_ONLY
                yield _Parameter(word.strip("*?"), annotation, default, kind)
        elif each.kind is not each.VAR_KEYWORD:
            default = REQUIRED if each.default is each.empty else each.default
            annotation = options["takes"] if each.annotation is Any else each.annotation
            yield _Parameter(each.name, annotation, default, each.kind)
    for name, value in by_name(options.get("defaults", {})).items():
        is_required = isinstance(value, type)
        yield _Parameter(name, value) if is_required else _Parameter(name, type(value), value)


def _attributes(declared: list[_Parameter], options: Mapping[str, Any]) -> Iterator[Argument]:
    lists = {letter: options[letter].split() for letter in "ibtd" if letter in options}
    placed = {name for names in lists.values() for name in names}
    for each in declared:
        if (letter := _KINDS[each.parts[0]][1]) not in options and each.name not in placed:
            lists.setdefault(letter, []).append(each.name)
    for each in declared:
        kind = _KINDS[each.parts[0]][0]
        places = [
            f"{letter}{lists[letter].index(each.name)}{':' * kind.endswith('s')}"
            for letter in "ibtd"
            if each.name in lists.get(letter, ())
        ]
        position = next((place for place in places if place[0] != "d"), None)
        others = " and ".join(place for place in places if place != position)
        may_be_input = each.kind is not inspect.Parameter.KEYWORD_ONLY
        yield Argument(
            each.name,
            kind,
            None if may_be_input and each.default is REQUIRED else each.default,
            others and f"`nd4j.execute` also reads it from {others}.",
            position=position,
            choices=each.mark(
                range | tuple | DTypes, by_name(options.get("choices", {})).get(each.name, ())
            ),
            range=each.mark(str, by_name(options.get("ranges", {})).get(each.name)),
            places=tuple(places),
        )


class Parameters:
    """What a function's signature declares, with the options that fill in its `*` and `**`."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        every = list(_parameters(function, options))
        declared = [each for each in every if each.parts[0] is not Any]
        self.attributes = {each.name: each for each in _attributes(declared, options)}
        self.constraints = [check for each in every if (check := each.mark(FunctionType))]
        self.inputs: list[Input] = []
        self.patterns: dict[str, list[str]] = {}
        self._either: dict[str, int] = {}
        """For an attribute that may be an input, that input's position."""
        self._optional = {each.name for each in declared if each.default is None}
        for each in every:
            if each.kind is not inspect.Parameter.KEYWORD_ONLY:
                self._add_input(self._as_input(each) if each.name in self.attributes else each)

    def _as_input(self, each: _Parameter) -> _Parameter:
        self._either[each.name] = len(self.inputs)
        _, model, patterns = get_args(Listed if each.parts[0] == Ints else Scalar)
        annotation = Annotated[Any, each.mark(Input, model), patterns]
        return _Parameter(f"{each.name}_input", annotation, None)

    def _add_input(self, each: _Parameter) -> None:
        name = each.name.removeprefix("maybe_")  # Python has no default before a required one
        optional = each.default is None or name != each.name
        variadic = each.kind is inspect.Parameter.VAR_POSITIONAL
        model = each.mark(Input)
        self.inputs.append(attrs.evolve(model, name=name, optional=optional, variadic=variadic))
        if patterns := each.mark(list):
            self.patterns[name] = patterns

    def _value(self, name: str, host: Any, listed: Any) -> Any:
        if host is None and (listed is not None or name in self._optional):
            return listed
        attribute = self.attributes[name]
        if attribute.kind == "ints":
            return ints(host, listed, name)
        value = (whole if attribute.kind == "int" else number)(name, host, listed)
        if attribute.range:
            attribute.range.require(name, value)
        return value

    def with_values(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, for a call that has both an attribute and the input that may replace it."""

        @functools.wraps(function)
        def call(*inputs: Any, **attributes: Any) -> Any:
            given = list(inputs)
            for name, at in self._either.items():
                given[at] = self._value(name, inputs[at], attributes.pop(name))
            return function(*given, **attributes)

        return call if self._either else function
