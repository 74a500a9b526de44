"""Compiles LLVM IR for this CPU, through the disk cache, and loads it."""

import ctypes
import os
import platform
from collections.abc import Callable, Hashable
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from opsreg.core.caches import Opaque
from opsreg.core.locks import Lock, uninterrupted

from ...common.cache import key_of, read, write
from .code import I64, POINTER, Code
from .codegen import Order, Target, machine_for, object_code
from .recipes import recipe_for

T = TypeVar("T")

KERNEL_PARAMETERS = (POINTER, POINTER, I64, I64)
"""A kernel takes its arrays' addresses, its parameters, and the units to start and stop at."""

_lock = Lock(fork_waits=True)
"""A child must not inherit a compiler that another thread was in the middle of."""
_kernels: dict[Hashable, "MachineCode"] = {}
misses = SimpleNamespace(count=0)
"""Of the kernels that the disk cache has lacked."""


def using_llvm(function: Callable[..., T]) -> Callable[..., T]:
    """For whatever calls llvmlite. Ctrl-C in there can leave a lock held, or free memory twice."""

    def locked(*arguments: Any) -> T:
        with _lock:
            return function(*arguments)

    return wraps(function)(partial(uninterrupted, locked))


@cache
@using_llvm
def host_is_supported() -> bool:
    """The kernels need fused multiply-add and float16 conversion in hardware."""
    if os.name != "posix":
        return False
    if platform.machine() in ("aarch64", "arm64"):
        return True
    features = llvm.get_host_cpu_features()
    return all(features.get(name) for name in ("avx2", "fma", "f16c"))


@cache
def has_feature(name: str) -> bool:
    """Of the CPU that kernels are compiled for, by LLVM's name."""
    return f"+{name}" in _target()[2].split(",")


def register_bytes() -> int:
    """The width that vectors and tiles are planned for. Narrower registers are used in pairs."""
    return 64 if has_feature("avx512f") else 32


class MachineCode(Opaque):
    """That of the module which a function writes. It is read or compiled when first needed.

    On disk it is filed under its IR, and a recipe only points there: so most outlasts an upgrade.
    """

    def __init__(self, module: Callable[[], ir.Module], recipe: Any, quickly: bool) -> None:
        self._module, self._recipe, self._quickly = module, recipe, quickly
        self._code: bytes | None = None
        self._order: Order | None = None
        self._address = 0

    def order(self) -> Order | None:
        """What must be compiled. None if the code is at hand, or on order already."""
        if self._code or self._order:
            return None
        setting = f"{llvmlite.__version__} {llvm.llvm_version_info} {_target()} {self._quickly}\n"
        recipe = recipe_for(*self._recipe)
        shortcut = recipe and key_of(f"recipe {setting}{recipe}")
        if not (shortcut and (key := read(shortcut)) and (code := read(key))):
            source = str(self._module())
            self._key = key_of(setting + source)
            if shortcut:
                write(shortcut, self._key)
            if not (code := read(self._key)):
                misses.count += 1
                self._order = order = source, _target(), self._quickly
                return order
        self._code = code
        return None

    def keep(self, code: bytes) -> None:
        write(self._key, code)
        self._code, self._order = code, None

    def code(self) -> bytes:
        while self._code is None:
            if order := self.order() or self._order:
                self.keep(compiled(*order))
        return self._code

    def address(self) -> int:
        self._address = self._address or _address_in(self.code())
        return self._address


compiled = using_llvm(object_code)


def native_kernel(
    emit: Callable[..., None], *variant: Hashable, quickly: bool = False
) -> MachineCode:
    """The kernel that `emit(code, *variant)` writes.

    `quickly` halves the time to compile, for loops that few of LLVM's passes could improve.
    """
    if (found := _kernels.get(key := (emit, variant))) is None:
        found = _kernels.setdefault(key, MachineCode(partial(_kernel, *key), key, quickly))
    return found


def _kernel(emit: Callable[..., None], variant: tuple[Hashable, ...]) -> ir.Module:
    code = Code(ir.Module(), "kernel", KERNEL_PARAMETERS)
    emit(code, *variant)
    code.finish()
    return code.module


@using_llvm
def _address_in(code: bytes) -> int:
    address: int = _engine(code).get_function_address("kernel")
    return address


@using_llvm
def load(module: Callable[[], ir.Module]) -> llvm.ExecutionEngine:
    """The module that a function writes, as machine code in this process."""
    return _engine(MachineCode(module, (module, ()), quickly=False).code())


@cache
@using_llvm
def _target() -> Target:
    features = "" if platform.machine() == "arm64" else llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _engine(code: bytes) -> llvm.ExecutionEngine:
    """The code stays in this process for good: a thread may be running it."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine_for(_target()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # Not a global list, which the interpreter would clear at exit while workers still spin.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
