"""Fixes a function's meaning, since an op's function is traced again long after it is declared.

The user's functions, classes, modules and objects are copied, as far as the function can reach
them. A library's code is shared, and its objects are copied if it allows that.
"""

import abc
import copy
import dis
import functools
import os
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opsreg.core.weights import shared

_CONTAINERS = (dict, list, set, frozenset, types.SimpleNamespace, functools.partial)
_MODULE_HEADER = ("__name__", "__package__", "__builtins__")
_CLASS_HEADER = ("__module__", "__slots__", "__orig_bases__")
"""What Python needs to know when it makes a class."""
_OF_DATACLASSES = ("__eq__", "__repr__", "__lt__", "__le__", "__gt__", "__ge__")
"""They read `__class__`, but no attribute of it."""
_NOT_COPIED = ("__del__", "__init_subclass__", "__abstractmethods__", "_abc_impl")
"""A copy shares files and the like with its original, so it must not close them."""


def snapshot(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that keeps today's values of all the variables and attributes that it uses."""
    inner = getattr(function, "func", function)
    frozen: Callable[..., Any] = _Snapshot(_package(getattr(inner, "__module__", ""))).of(function)
    return frozen


class _Globals(dict[str, Any]):
    """A name that is not defined yet, such as a helper further down the file, is read later."""

    read: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.read(name))


class _Twin:
    """A base of each copy of a class. Code that is not copied takes its objects for originals."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        original, mentioned = vars(type(self)).get("__origin_and_names__", (type(self), ()))
        return type(self) if "__class__" in mentioned else original


class _Snapshot:
    def __init__(self, package: str) -> None:
        self._package = package
        """It counts as the user's even where it is installed as a library."""
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []
        """They are kept alive, so that no other object gets the id of one."""
        self._mentioned: set[str] = set()
        self._attributes: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        """Those of classes and modules wait until some code names them: one may be a data set."""

    def of(self, value: Any) -> Any:
        frozen = self._copy(value)
        while due := self._mentioned & self._attributes.keys():
            for name in due:
                for owner, attribute in self._attributes.pop(name):
                    setattr(owner, name, self._copy(attribute))
        return frozen

    def _is_users(self, module: str | None) -> bool:
        package = _package(module)
        if package == "opsreg" or package in sys.stdlib_module_names:
            return False
        files = (getattr(sys.modules.get(each or ""), "__file__", "") for each in (package, module))
        folders = {folder for file in files for folder in Path(file or "").parts}
        return package == self._package or not {"site-packages", "dist-packages"} & folders

    def _copy(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes, object):
            return value
        if id(value) not in self._copies:
            count = len(self._copies)
            try:
                self._keep(value, self._copier(value)(value))
            except Exception:  # a lock, a file or the like
                while len(self._copies) > count:
                    self._copies.popitem()
                self._keep(value, value)
        return self._copies[id(value)]

    def _keep(self, original: Any, twin: Any) -> Any:
        """Done before the parts are copied, since one may refer to the whole."""
        self._originals.append(original)
        return self._copies.setdefault(id(original), twin)

    def _copier(self, value: Any) -> Callable[[Any], Any]:
        kind = type(value)
        copiers: dict[type, Callable[[Any], Any]] = {
            types.FunctionType: self._function,
            types.ModuleType: self._module,
            type: self._class,
            abc.ABCMeta: self._class,
            types.MethodType: lambda x: kind(self._copy(x.__func__), self._copy(x.__self__)),
            staticmethod: lambda x: kind(self._copy(x.__func__)),
            classmethod: lambda x: kind(self._copy(x.__func__)),
            property: lambda x: kind(self._copy(x.fget), self._copy(x.fset)),
            types.MappingProxyType: lambda x: kind(self._copy(dict(x))),
            tuple: lambda x: kind(map(self._copy, x)),
            np.ndarray: shared,
        }
        if kind in copiers and not (kind is np.ndarray and value.dtype.hasobject):
            return copiers[kind]
        is_plain = isinstance(value, _CONTAINERS) or kind.__module__ == "argparse"
        is_plain = is_plain or self._is_users(kind.__module__)
        if is_plain and not hasattr(kind, "__deepcopy__") and not isinstance(value, type):
            return self._object
        return lambda x: copy.deepcopy(x, self._copies)

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        live = names = function.__globals__
        is_users = self._is_users(live.get("__name__"))
        if is_users:
            names = _Globals({key: live[key] for key in _MODULE_HEADER if key in live})
            package = self._package
            names.read = lambda name: _Snapshot(package).of(live[name])
        elif not hasattr(function, "__wrapped__") or not self._is_users(function.__module__):
            return function  # it is not a library's wrapper of a function of the user's either
        originals = function.__closure__ or ()
        copied = object if is_users else types.FunctionType
        cells = tuple(types.CellType() if cell_holds(cell, copied) else cell for cell in originals)
        frozen = self._keep(function, types.FunctionType(function.__code__, names, closure=cells))
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            value = getattr(function, name)
            setattr(frozen, name, self._copy(value) if is_users else value)
        for code in nested_code(function.__code__) if is_users else ():
            used = {*code.co_names, *(x for x in code.co_consts if type(x) is str)}
            self._mentioned |= used - {"__class__"} if code.co_name in _OF_DATACLASSES else used
            names.update({key: self._copy(live[key]) for key in globals_in(code) if key in live})
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self._copy(original.cell_contents)
        return frozen  # type: ignore[no-any-return]

    def _module(self, module: types.ModuleType) -> Any:
        live = vars(module)
        if module is os:
            variables = dict(os.environ)
            live = {
                "environ": variables,
                "getenv": lambda key, default=None: variables.get(key, default),
            }
        elif not self._is_users(module.__name__):
            return module
        twin = types.ModuleType(module.__name__)
        vars(twin).update(live)
        # What the module gains later, such as a submodule, is found there.
        twin.__getattr__ = functools.partial(getattr, module)  # type: ignore[method-assign]
        for name, value in live.items():
            if not name.startswith("__"):
                self._attributes[name].append((twin, value))
        return twin

    def _class(self, kind: type) -> Any:
        if not self._is_users(kind.__module__) or issubclass(kind, BaseException):
            return kind
        own = {
            name: value
            for name, value in vars(kind).items()
            if name not in _NOT_COPIED and getattr(value, "__objclass__", None) is not kind
        }
        header = {name: own.pop(name) for name in _CLASS_HEADER if name in own}
        header["__origin_and_names__"] = kind, self._mentioned
        bases = [each for each in self._copy(kind.__bases__) if each is not object]
        twin = self._keep(kind, abc.ABCMeta(kind.__name__, (*bases, _Twin), header))
        twin.register(kind)
        for name, value in own.items():
            is_special_method = name.startswith("__") and callable(value)
            setattr(twin, name, self._copy(value) if is_special_method else value)
            if not name.startswith("__"):
                self._attributes[name].append((twin, value))
        return twin

    def _object(self, value: Any) -> Any:
        """Made anew as `copy` would, but a part that cannot be copied does not stop the rest."""
        make, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
        twin = self._keep(value, self._copy(make)(*self._copy(arguments)))
        if state is not None and hasattr(twin, "__setstate__"):
            twin.__setstate__(self._copy(state))
        elif state is not None:
            for part in state if isinstance(state, tuple) else [state]:  # with slots there are two
                for name, attribute in (part or {}).items():
                    object.__setattr__(twin, name, self._copy(attribute))
        for item in items or ():
            twin.append(self._copy(item))
        for key, item in pairs or ():
            twin[self._copy(key)] = self._copy(item)
        return twin


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def cell_holds(cell: types.CellType, kind: type) -> bool:
    try:
        return isinstance(cell.cell_contents, kind)
    except ValueError:  # the variable has no value yet
        return False


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of the functions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def globals_in(code: types.CodeType) -> Iterator[str]:
    return (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
