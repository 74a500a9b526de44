"""Where ops and their kernels are found by name."""

import importlib
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

from opsreg.core.any_size import Unrecordable
from opsreg.core.caches import Cache, Opaque, remember
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.gradient import named_gradient
from opsreg.core.kernel import Kernel
from opsreg.core.locks import Lock, importing
from opsreg.core.opdef import OpDef, function_of
from opsreg.core.other_names import hint
from opsreg.core.plugins import load_plugins
from opsreg.core.services import service

T = TypeVar("T")

CACHED_RESULTS = 4096
CACHED_TRACES = 256


class Registry(Opaque):
    """A scope for ops and kernels. It sees all that its parent has, and never changes the parent.

    The parent is the global registry unless another is given.
    """

    def __init__(self, parent: "Registry | None" = None) -> None:
        self._start(as_registry(parent, "parent"))

    def _start(self, parent: "Registry | None") -> None:
        self._ancestors: tuple[Registry, ...] = (parent, *parent._ancestors) if parent else ()
        self._ops: dict[str, OpDef] = {}
        self._kernels: weakref.WeakKeyDictionary[OpDef, list[Kernel]] = weakref.WeakKeyDictionary()
        self._children: weakref.WeakSet[Registry] = weakref.WeakSet()
        self._plans = Cache(CACHED_RESULTS)
        self._memo: dict[Any, Any] = {}
        """Caches about built-in ops in this scope."""
        if parent is not None:
            with _lock:
                parent._children.add(self)

    def __contains__(self, name: object) -> bool:
        self._load_plugins()
        return self._find(name) is not None

    def _load_plugins(self) -> None:
        """Before any answer, since one may replace an op or add a kernel to it."""
        if self is not BUILTINS:
            load_plugins()

    def __deepcopy__(self, memo: Any) -> "Registry":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels with an op declared in it, to a process that has only its own registries."""
        return pkgutil.resolve_name, (f"{__name__}:{'BUILTINS' if self is BUILTINS else 'GLOBAL'}",)

    def _find(self, name: object) -> OpDef | None:
        if not isinstance(name, str):
            return None
        if (module := _pending.get(name)) and _import(module):
            _pending.pop(name, None)
        for scope in (self, *self._ancestors):
            if op := scope._ops.get(name):
                break
        else:
            return named_gradient(name, self._find)
        if op.name != name:  # a synonym follows its op's name, which may have been declared again
            return self._find(op.name)
        # An op that replaced another must not be left with the other's gradient.
        forward = self._find(op.gradient_of)
        return op if op.gradient_of is None or (forward and forward.gradient == name) else None

    def _names(self) -> list[str]:
        for module in _families:
            _import(module)
        with _lock:
            names = [name for each in (self, *self._ancestors) for name in each._ops]
            return [name for name in names if self._find(name) and not is_internal(name)]

    def _forget_plans(self) -> None:
        # A new cache, so that a plan still being made from the old state lands in the old one.
        self._plans = Cache(CACHED_RESULTS)
        for child in list(self._children):
            child._forget_plans()


def as_registry(given: object, argument: str = "registry") -> Registry:
    """What a caller passed as a registry. None is the global one."""
    if not isinstance(given, Registry | None):
        raise Mismatch(argument, "an opsreg.Registry", type(given).__name__)
    return given or GLOBAL


def declare_on_demand(modules: Mapping[str, str], index: Iterable[Sequence[str]]) -> None:
    """`modules` declare the built-in families. `index` pairs each op's names with its family."""
    _families.extend(modules.values())
    _pending.update({name: modules[family] for name, family in index if family in modules})


def _import(module: str) -> bool:
    """It waits for another thread's import. False if this thread is itself still in the module."""
    with importing():
        return not getattr(importlib.import_module(module).__spec__, "_initializing", False)


def builtin_names() -> set[str]:
    """Those of every built-in op, without importing its family."""
    return {*_pending, *BUILTINS._ops}


def is_internal(name: str) -> bool:
    """Whether it names a building block of opsreg's own definitions, which is never listed."""
    return name.startswith("_") and (name in _pending or name in BUILTINS._ops)


def lookup(registry: Registry, name: str | OpDef) -> OpDef:
    if isinstance(name, OpDef):
        return name
    registry._load_plugins()
    op = registry._find(name)
    if op is None:
        if not isinstance(name, str):
            raise Mismatch("op", "the name of an op", type(name).__name__)
        # Last of all, so that libnd4j's names stay free for users' and plugins' ops.
        op = service("only_in_libnd4j")(name)
    if op is None:
        known = registry._names()  # which also declares an op that is newer than the index
        if (op := registry._find(name)) is None:
            raise OpError(f"unknown op {name!r}.{hint(name, known)}", op=name)
    return op


def all_ops(registry: Registry) -> list[OpDef]:
    load_plugins()
    return sorted({lookup(registry, name) for name in registry._names()}, key=lambda op: op.name)


def add_ops(registry: Registry, *ops: OpDef, replace: bool = False) -> None:
    """Add all of `ops`, or none if one of their names is taken."""
    by_name = {name: op for op in ops for name in op.names}
    if registry is BUILTINS:
        # No plan can have missed them, and the lock's holder may be waiting for this import.
        for name, op in by_name.items():
            # A family that Ctrl-C cut short declares its ops again.
            assert BUILTINS._ops.get(name, op).family == op.family, f"two families declare {name}"
            BUILTINS._ops[name] = op
        return
    with _lock:
        for name in () if replace else by_name:
            if taken := registry._find(name):
                problem = f"the name {name!r} belongs to op {taken.name!r}"
                raise OpError(f"{problem}: pass replace=True to replace it", op=name)
        registry._forget_plans()  # beforehand too, in case of Ctrl-C
        registry._ops.update(by_name)
        registry._forget_plans()


def add_kernel(registry: Registry, op: OpDef, kernel: Kernel) -> None:
    if registry is BUILTINS:
        builtin_kernel(op, kernel)
        return
    registry._load_plugins()  # first, as the newest kernel wins
    with _lock:
        registry._forget_plans()
        registry._kernels.setdefault(op, []).append(kernel)
        registry._forget_plans()


def builtin_kernel(op: str | OpDef, kernel: Kernel) -> None:
    """Add one of opsreg's own kernels. They load before any plan could have passed them over."""
    BUILTINS._kernels.setdefault(lookup(BUILTINS, op), []).append(kernel)


def registered_kernels(registry: Registry, op: OpDef) -> list[Kernel]:
    """The op's kernels, from the innermost scope outwards and the newest first."""
    registry._load_plugins()
    lineage = [registry, *registry._ancestors]
    if op.home is not None and op.home not in lineage and registry is not BUILTINS:
        lineage.append(op.home)  # called as an OpDef, from outside its scope
    scopes = (each._kernels.get(op, []) for each in lineage)
    return [kernel for kernels in scopes for kernel in reversed(kernels)]


def has_added_kernels(registry: Registry, op: OpDef) -> bool:
    """Whether a user has given the op a kernel, which an optimisation must then not bypass."""
    return registered_kernels(registry, op) != registered_kernels(BUILTINS, op)


def cached_with_op(function: Callable[..., T]) -> Callable[..., T]:
    """An `lru_cache` that keeps no op alive, for results that hold no large arrays.

    The first argument is an op, a member of a fused op, or a tuple of members. The result is kept
    by the op that may be the first to go.
    """

    @wraps(function)
    def cached(*arguments: Any) -> T:
        first = arguments[0]
        op = first if isinstance(first, OpDef) else _shortest_lived(arguments)
        results = op.memo.get(function) or op.memo.setdefault(function, {})
        try:
            result = results.get(arguments)
        except Unrecordable:
            return function(*arguments)
        if result is None:
            result = remember(results, arguments, function(*arguments), CACHED_RESULTS)
        return result  # type: ignore[no-any-return]

    return cached


def cached_in_bytes(function: Callable[..., T]) -> Callable[..., T]:
    """The same for results that may hold large arrays. The first argument is an op."""

    @wraps(function)
    def cached(op: OpDef, *arguments: Any) -> T:
        results = op.memo.get(function) or op.memo.setdefault(function, Cache(CACHED_TRACES))
        try:
            result = results.entries.get(arguments)
        except Unrecordable:
            return function(op, *arguments)
        if result is None:
            result = function(op, *arguments)
            results.add({arguments: result}, source=function_of(op))
        return result  # type: ignore[no-any-return]

    return cached


def _shortest_lived(arguments: tuple[Any, ...]) -> Any:
    """A user's op, or else a fused op, which has no home and may hold a user's, or a built-in."""
    parts = arguments[0] if type(arguments[0]) is tuple else arguments
    ops: list[Any] = [getattr(each, "op", each) for each in parts]
    return min(ops, key=lambda op: (op.home is BUILTINS, op.home is None))


_lock = Lock(fork_waits=True)
_families: list[str] = []
"""The modules that declare the built-in ops."""
_pending: dict[str, str] = {}
"""The module of each built-in name that has not been looked up yet."""

BUILTINS = Registry.__new__(Registry)
"""opsreg's own ops. Users' replacements shadow them, so built-in kernels always find theirs."""
BUILTINS._start(None)
GLOBAL = Registry(BUILTINS)
