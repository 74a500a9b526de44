"""An op's `shapes=`: its patterns for one call, checked against the op and parsed on first use."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opsreg.core.caches import remember
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.matching import Layout, Match, Operand, layout_of, match
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.patterns import Axis, Pattern, dims_of, parse
from opsreg.core.registry import cached_with_op
from opsreg.core.spec import Shape, TensorSpec

RANK = "_rank"
"""A function that gives patterns gets the rank of x in its parameter `x_rank`."""
_POSITION = re.compile(r"\[\d+\]$")
"""What follows the name of a variadic input, for a pattern that only one of its arrays has."""


class Patterns:
    """The alternatives for each input and output that has a pattern."""

    def __init__(self, op: OpDef, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise OpError(f"shapes: expected a dict of patterns, got {given!r}")
        known = [part.name for part in op.inputs] + [part.name for part in op.outputs]
        variadic = [part.name for part in op.inputs if part.variadic]
        known += [name for name in given if _POSITION.sub("", str(name)) in variadic]
        for name in given.keys() - known:
            raise OpError(f"shapes: {name!r} is not an input or output.{suggestion(name, known)}")
        parsed = {name: _alternatives(name, text) for name, text in given.items()}
        self.inputs = {
            name: parsed[name] for part in op.inputs for name in names_of(part.name, parsed)
        }
        self.outputs = {part.name: parsed[part.name] for part in op.outputs if part.name in parsed}
        self.attributes: dict[str, str] = {}
        """The attribute that a name stands for."""
        self._layouts: dict[tuple[tuple[str, int], ...], Layout] = {}
        """By the names and ranks of the operands."""
        self._resolve_names({each.name: each.kind for each in op.attributes})

    def _resolve_names(self, kinds: Mapping[str, str]) -> None:
        bound = {axis.key for _, axis in _axes(self.inputs) if axis.arithmetic is None}
        is_starred: dict[str, bool] = {}
        for argument, axis in _axes({**self.inputs, **self.outputs}):
            for name in axis.names:
                if is_starred.setdefault(name, axis.is_variadic) != axis.is_variadic:
                    raise OpError(f"shapes: {argument}: {name!r} is used with and without `*`")
                attribute = name.strip("{}")
                kind, is_free = kinds.get(attribute), name not in bound or name != attribute
                # An attribute of no stated kind is a float, and may well be a size.
                if kind == ("ints" if axis.is_variadic else "int") or (
                    is_free and not axis.is_variadic and kind in ("float", "bool")
                ):
                    self.attributes[name] = attribute
                elif is_free:
                    problem = f"no input's axis or integer attribute gives the size {name!r}"
                    raise OpError(f"shapes: {argument}: {problem}.{suggestion(name, bound)}")

    def attribute_sizes(self, arguments: Mapping[str, Any]) -> dict[str, Shape]:
        """An attribute that is None leaves its name to the inputs."""
        return {
            name: _whole_numbers(attribute, arguments[attribute])
            for name, attribute in self.attributes.items()
            if arguments[attribute] is not None
        }

    def match(self, arguments: Mapping[str, Any]) -> Match:
        operands: list[Operand] = []
        for name, patterns in self.inputs.items():
            given = arguments.get(name)
            if isinstance(given, TensorSpec):
                operands.append((name, given.shape, patterns))
            elif given is not None:
                operands += [(f"{name}[{at}]", x.shape, patterns) for at, x in enumerate(given)]
            elif name not in arguments:
                whole, position = name.removesuffix("]").split("[")
                if int(position) < len(arguments[whole]):
                    operands.append((name, arguments[whole][int(position)].shape, patterns))
        ranks = tuple([(name, len(shape)) for name, shape, _ in operands])
        layout = self._layouts.get(ranks) or remember(self._layouts, ranks, layout_of(operands))
        return match(operands, self.attribute_sizes(arguments) if self.attributes else {}, layout)

    def output_shape(self, name: str, found: Match, rank: int | None) -> Shape | None:
        """From the first alternative whose names all have sizes. `rank` settles a `...`."""
        if name not in self.outputs:
            return None
        pattern, *others = self.outputs[name]
        if others:
            pattern = min(pattern, *others, key=lambda each: _lacks_a_size(each, found))
        shape: Shape = ()
        for axis in pattern.axes:
            dims = dims_of(axis, found.sizes)
            if dims is None and axis.is_variadic:
                if rank is None:
                    return None
                dims = (None,) * (rank - len(pattern.axes) + 1)
            for dim in dims or ():
                if isinstance(dim, int) and dim < 0:
                    raise self._no_size(name, axis, found)
            shape += (None,) if dims is None else dims
        return shape

    def _no_size(self, output: str, axis: Axis, found: Match) -> Mismatch:
        givers = (found.sources.get(name) or self.attributes.get(name) for name in axis.names)
        blamed = " and ".join(dict.fromkeys(filter(None, givers))) or output
        actual = f"no such size{found.origins([Pattern((axis,), None)])}"
        return Mismatch(blamed, f"{axis.text}, a size of {output}, to be 0 or more", actual)


def names_of(argument: str, names: Iterable[str]) -> list[str]:
    """Those that stand for this argument, or for one of its arrays."""
    return [name for name in names if name.partition("[")[0] == argument]


def _alternatives(name: str, given: Any) -> tuple[Pattern, ...]:
    texts = as_tuple(given)
    try:
        if not texts or not all(isinstance(text, str) for text in texts):
            raise OpError(f"expected a pattern such as 'batch n', or a list of them, got {given!r}")
        return tuple(map(parse, texts))
    except OpError as error:
        raise OpError(f"shapes: {name}: {error}") from None


def _axes(parsed: Mapping[str, Sequence[Pattern]]) -> Iterator[tuple[str, Axis]]:
    return ((name, axis) for name in parsed for each in parsed[name] for axis in each.axes)


def _whole_numbers(name: str, value: Any) -> Shape:
    if isinstance(value, float) and not value.is_integer():
        raise Mismatch(name, "a whole number", value)
    return tuple(map(int, as_tuple(value)))


def _lacks_a_size(pattern: Pattern, found: Match) -> bool:
    return any(name not in found.sizes for axis in pattern.axes for name in axis.names)


def patterns_for(op: OpDef, arguments: Mapping[str, Any]) -> Patterns:
    """For a call with these specs and attributes."""
    asked = (op.shapes and op.shapes.needs) or ()
    return patterns_at(op, tuple([(name, _value(name, arguments)) for name in asked]))


def _value(name: str, arguments: Mapping[str, Any]) -> Any:
    if name in arguments:
        return arguments[name]
    given = arguments[name.removesuffix(RANK)]
    if not given:
        return None
    return len((given[0] if isinstance(given, tuple) else given).shape)


@cached_with_op
def patterns_at(op: OpDef, settings: tuple[tuple[str, Any], ...]) -> Patterns:
    """`settings` has a value for each parameter of the function that gives the patterns."""
    return Patterns(op, op.shapes(dict(settings)) if op.shapes else {})
