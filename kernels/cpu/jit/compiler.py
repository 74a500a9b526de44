"""Compiles LLVM IR for this CPU, through the disk cache, and loads it."""

import ctypes
import os
import platform
from collections.abc import Callable, Hashable
from functools import cache, partial, wraps
from typing import Any, TypeVar

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from opsreg.core.locks import Lock, uninterrupted

from ...common.cache import cached, key_of, read, write
from .code import I64, POINTER, Code
from .recipes import recipe_for

T = TypeVar("T")

KERNEL_PARAMETERS = (POINTER, POINTER, I64, I64)
"""A kernel takes its arrays' addresses, its parameters, and the units to start and stop at."""

_lock = Lock(fork_waits=True)
"""A child must not inherit a compiler that another thread was in the middle of."""
_kernels: dict[Hashable, int] = {}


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


def kernel_address(emit: Callable[..., None], *variant: Hashable, quickly: bool = False) -> int:
    """The address of the kernel that `emit(code, *variant)` writes.

    `quickly` halves the time to compile, for loops that few of LLVM's passes could improve.
    """
    if (emit, variant) not in _kernels:
        code = _machine_code(partial(_kernel, emit, variant), recipe_for(emit, variant), quickly)
        _kernels.setdefault((emit, variant), _address_in(code))
    return _kernels[emit, variant]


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
    return _engine(_machine_code(module, recipe_for(module, ()), quickly=False))


def _machine_code(module: Callable[[], ir.Module], recipe: str | None, quickly: bool) -> bytes:
    """It is filed under its IR, and a recipe only points there: so most outlasts an upgrade."""
    setting = f"{llvmlite.__version__} {llvm.llvm_version_info} {_target()} {quickly}\n"
    shortcut = recipe and key_of(f"recipe {setting}{recipe}")
    if shortcut and (key := read(shortcut)) and (code := read(key)):
        return code
    source = str(module())
    code = cached(setting + source, partial(_compile, source, quickly))
    if shortcut:
        write(shortcut, key_of(setting + source))
    return code


@cache
@using_llvm
def _target() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = "" if platform.machine() == "arm64" else llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine() -> llvm.TargetMachine:
    triple, cpu, features = _target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)


def _engine(code: bytes) -> llvm.ExecutionEngine:
    """The code stays in this process for good: a thread may be running it."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # Not a global list, which the interpreter would clear at exit while workers still spin.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@using_llvm
def _compile(source: str, quickly: bool) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops are already as wide as they should be.
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    (_few_passes() if quickly else builder.getModulePassManager()).run(module, builder)
    code: bytes = machine.emit_object(module)
    return code


def _few_passes() -> llvm.ModulePassManager:
    """Code generation does the rest: it merges repeated work, and hoists what is cheap."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    return passes
