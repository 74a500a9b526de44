"""Fixes a function's meaning, since an op's function is traced again long after it is declared."""

import copy
import dis
import types
from collections.abc import Callable, Iterator
from typing import Any


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that keeps today's values of the variables that it and its module's functions use."""
    frozen: Callable[..., Any] = _Snapshot(getattr(function, "__globals__", None)).of(function)
    return frozen


class _Globals(dict[str, Any]):
    """A name that is not defined yet, such as a helper further down the file, is read later."""

    live: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, _Snapshot(self.live).of(self.live[name]))


class _Snapshot:
    def __init__(self, module_globals: dict[str, Any] | None) -> None:
        self._live = module_globals
        self._copies: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is self._live:
            return self._copies.get(id(value)) or self._function(value)
        try:
            return copy.deepcopy(value, self._copies)
        except Exception:  # a module, a lock or the like, which holds no number of the op's
            return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        live, names = function.__globals__, _Globals()
        names.live = live
        names.update({key: live[key] for key in ("__name__", "__builtins__") if key in live})
        originals = function.__closure__ or ()
        cells = tuple(types.CellType() if _is_filled(cell) else cell for cell in originals)
        frozen = types.FunctionType(function.__code__, names, closure=cells)
        self._copies[id(function)] = frozen  # first, since it may call itself
        frozen.__defaults__ = self.of(function.__defaults__)
        frozen.__kwdefaults__ = self.of(function.__kwdefaults__)
        names.update({n: self.of(live[n]) for n in _names_in(function.__code__) if n in live})
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.of(original.cell_contents)
        return frozen


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals that it reads, in nested functions too."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
