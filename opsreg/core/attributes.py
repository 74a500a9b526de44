"""Typed attributes: the arguments of an op that are not arrays."""

import contextlib
import enum
import math
import numbers
import operator
import re
import reprlib
from collections.abc import Callable, Iterable
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar, cast

import attrs
import numpy as np

from opsreg.core.caches import Opaque, remember
from opsreg.core.dtypes import FLOATS, as_dtype
from opsreg.core.errors import Mismatch, OpError, suggestion

T = TypeVar("T")

LONG_SEQUENCE = 256
CACHED_PER_TABLE = 16


class _Missing(enum.Enum):
    REQUIRED = "required"


REQUIRED = _Missing.REQUIRED


def _scalar(value: Any) -> Any:
    """NumPy scalars and 0-d arrays stand for the Python value that they hold."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return float(value) if value.dtype in FLOATS else value.item()
    return value


def _exactly(kind: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        value = _scalar(value)
        if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise TypeError
        return kind(value)

    return convert


def _int(value: Any) -> int:
    number: int = value if type(value) is int else _exactly(int)(value)
    if not -(2**63) <= number < 2**64:
        raise OverflowError
    return number


def _float(value: Any) -> float:
    if type(value) is float and not math.isnan(value):
        return value
    value = _scalar(value)
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or math.isnan(value):
        raise TypeError
    return float(value)


class _Table(tuple[Any, ...], Opaque):
    """A long attribute, such as a forest's thresholds, which a new shape should not read again."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    @cached_property
    def derived(self) -> dict[Any, Any]:
        return {}

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (tuple(self),)  # the hash of text differs between processes


def once_per_table(function: Callable[..., T]) -> Callable[..., T]:
    """For a function of keywords. Its result lasts as long as the first long attribute in them."""

    @wraps(function)
    def remembering(**given: Any) -> T:
        table = next((x for x in given.values() if type(x) is _Table), None)
        if table is None:
            return function(**given)
        key = ExactKey([function, *((name, x is table or x) for name, x in given.items())])
        if (found := table.derived.get(key)) is None:
            found = remember(table.derived, key, [function(**given)], CACHED_PER_TABLE)
        return cast("T", found[0])

    return remembering


def _several(kind: type, convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(value: Any) -> tuple[Any, ...]:
        value = _scalar(value)
        is_sequence = isinstance(value, list | tuple | range | np.ndarray)
        values = tuple(value if is_sequence else [value])
        if len(values) < LONG_SEQUENCE:
            return tuple(map(convert, values))
        if set(map(type, values)) != {kind} or (kind is float and any(map(math.isnan, values))):
            return _Table(map(convert, values))
        for extreme in min(values), max(values):  # a forest has too many for a call each
            convert(extreme)
        return _Table(values)

    return convert_all


_KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "float": ("a number other than NaN", _float),
    "int": ("an integer", _int),
    "bool": ("True or False", _exactly(bool)),
    "str": ("a string", _exactly(str)),
    "dtype": ("a dtype", as_dtype),
    "axis": ("an integer", _int),
    "axes": ("a sequence of integers", _several(int, _int)),
    "ints": ("a sequence of integers", _several(int, _int)),
    "floats": ("a sequence of numbers other than NaN", _several(float, _float)),
    "strs": ("a sequence of strings", _several(str, _exactly(str))),
}
KINDS = tuple(_KINDS)


def _same_signs(a: Any, b: Any) -> bool:
    """Of two equal values, or equal tuples of any depth: whether each zero has the same sign."""
    if isinstance(a, tuple) and a is not b:
        return all(map(_same_signs, a, b))
    return not isinstance(a, float) or math.copysign(1, a) == math.copysign(1, b)


class ExactKey(tuple[Any, ...]):
    """A cache key that holds attributes. A plain tuple would take -0.0 for 0.0."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        if tuple.__eq__(self, other) is not True:
            return False
        return all(map(operator.is_, self, cast("Any", other))) or _same_signs(self, other)


class Range(NamedTuple):
    """The values that a number may have, written as an interval such as "[0, 1)"."""

    low: float
    high: float
    has_low: bool
    """Whether `low` itself is allowed."""
    has_high: bool

    def admits(self, value: float) -> bool:
        is_above = self.low <= value if self.has_low else self.low < value
        return is_above and (value <= self.high if self.has_high else value < self.high)

    def inner_value(self) -> float:
        """A whole number at or beside an end, or else the middle."""
        near = (self.low, self.low + 1, self.high, self.high - 1)
        whole = (int(each) for each in near if math.isfinite(each) and self.admits(int(each)))
        return next(whole, (self.low + self.high) / 2)

    def __str__(self) -> str:
        return f"{'(['[self.has_low]}{self.low}, {self.high}{')]'[self.has_high]}"

    def require(self, name: str, given: float | tuple[float, ...]) -> None:
        for value in given if isinstance(given, tuple) else (given,):
            if not self.admits(value):
                each = "each to be " * isinstance(given, tuple)
                raise Mismatch(name, each + self._words(value), given)

    def _words(self, refused: float) -> str:
        low = f"{self.low} or more" if self.has_low else f"more than {self.low}"
        high = f"{self.high} or less" if self.has_high else f"less than {self.high}"
        ends = [text for text, end in ((low, self.low), (high, self.high)) if math.isfinite(end)]
        is_at_an_open_end = math.isinf(refused) and refused in (self.low, self.high)
        return " and ".join(ends + ["finite"] * is_at_an_open_end)


def _as_range(given: str | Range | None) -> Range | None:
    if given is None or isinstance(given, Range):
        return given
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        ends = map(str.strip, given[1:-1].split(","))
        low, high = (int(end) if end.lstrip("-").isdigit() else float(end) for end in ends)
        if given[0] in "[(" and given[-1] in ")]" and low <= high:
            return Range(low, high, given[0] == "[", given[-1] == "]")
    raise Mismatch("range", "an interval such as '[0, 1)' or '(0, inf)'", repr(given))


def _as_tuple(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(values)


@attrs.frozen
class Attribute:
    """A named, typed argument.

    `kind` is float, int, bool, str, dtype, axis, or the sequences axes, ints, floats, strs.
    Without a default the attribute is required; only a default of None lets it be None.
    `position` is its place in libnd4j's lists: "t0" is `t_args[0]` and "i1:" is `i_args[1:]`.
    `range` is an interval, such as "[0, 1)", for a number or for each one of a sequence.
    """

    name: str
    kind: str
    default: Any = REQUIRED
    doc: str = ""
    position: str | None = attrs.field(default=None, kw_only=True)
    choices: tuple[Any, ...] = attrs.field(default=(), kw_only=True, converter=_as_tuple)
    range: Range | None = attrs.field(default=None, kw_only=True, converter=_as_range)

    def __attrs_post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise Mismatch(self.name, f"a kind among {', '.join(KINDS)}", repr(self.kind))
        if self.position is not None and not re.fullmatch(r"[itb]\d+:?", self.position):
            raise Mismatch(self.name, "a position such as 't0' or 'i1:'", repr(self.position))
        if self.range is not None and self.kind in ("bool", "str", "strs", "dtype"):
            raise Mismatch(self.name, "a kind of number, since it has a range", repr(self.kind))
        if not self.required:
            object.__setattr__(self, "default", self.convert(self.default))

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    def convert(self, value: Any) -> Any:
        """`value` in its one canonical, hashable form."""
        if value is None and self.default is None:
            return None
        expected, convert = _KINDS[self.kind]
        try:
            converted = convert(value)
        except OverflowError:
            raise Mismatch(self.name, expected, "a number that does not fit 64 bits") from None
        except (TypeError, OpError):
            actual = f"{reprlib.repr(value)} ({type(value).__name__})"
            raise Mismatch(self.name, expected, actual) from None
        if self.choices and converted not in self.choices:
            if self.kind == "dtype":
                raise Mismatch(self.name, f"one of {', '.join(map(str, self.choices))}", converted)
            hint = suggestion(converted, self.choices) if self.kind == "str" else ""
            raise Mismatch(self.name, f"one of {self.choices}", f"{converted!r}.{hint}".rstrip("."))
        if self.range is not None:
            self.range.require(self.name, converted)
        return converted
