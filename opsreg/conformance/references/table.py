"""The references of opsreg's own ops, by name. Each area's module fills the table.

A reference takes the inputs by position and the attributes that it names after `*`. Floats come
in float64 or wider, and results are rounded for it. It may also name

- `like`, the declared spec of the first output;
- `options`, a dict of every attribute, with that output's `shape`;
- `previous`, what `out` held, for an op that reads it.

It raises IndexError for data that any implementation must refuse, `Refused` for data that only
opsreg promises to refuse, `Unspecified` where any result will do, and NotImplementedError for a
call that it does not cover. No reference may use opsreg's kernels or their helpers. A formula or a
definition needs none, as its text is evaluated.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opsreg.conformance.cases.case import Case
from opsreg.core.dtypes import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Options: TypeAlias = Mapping[str, Any]


class Refused(Exception):
    """The data are an error in opsreg. Other libraries leave the result undefined."""


class Unspecified(Exception):
    """The op does not say what these data give."""


class Entry(NamedTuple):
    function: Callable[..., Any]
    keywords: list[str]
    exact: bool
    """Whether the op rounds nothing, or only once, so that there is no tolerance."""
    native: bool
    """Whether the inputs come in their own dtypes."""


REFERENCES: dict[str, Entry] = {}


def reference(
    *names: str, exact: bool = False, native: bool = False
) -> Callable[[Function], Function]:
    """Make a function the reference of these ops, or of the op that has its name."""

    def add(function: Function) -> Function:
        keywords = inspect.getfullargspec(function).kwonlyargs
        for name in names or [function.__name__]:
            REFERENCES[name] = Entry(function, keywords, exact, native)
        return function

    return add


def moving(*names: str) -> Callable[[Function], Function]:
    """The same, for an op that only moves elements, whatever their dtype."""
    return reference(*names, exact=True, native=True)


def options_of(case: Case) -> dict[str, Any]:
    return {**case.attributes, "shape": case.outputs[0].shape}


def require_within(values: Array, least: int, most: int, error: type[Exception]) -> None:
    if values.size and not least <= int(values.min()) <= int(values.max()) <= most:
        raise error(f"expected values from {least} to {most}, got {values.min()} to {values.max()}")
