"""Replaces CuPy's calls into the CUDA runtime and driver. It relies on CuPy 14.2's insides."""

import atexit
import ctypes
import itertools
import re
import sysconfig

from . import compiler, gxx, memory
from .state import STATE, NotModelled

DEVICES = 2
COPIES = {1: "upload", 2: "download"}
# An H100's, by the numbers of cudaDeviceAttr: compute capability, multiprocessors, warp and block.
ATTRIBUTES = {75: 9, 76: 0, 16: 132, 10: 32, 1: 1024}
PROPERTIES = {"name": b"host emulation", "warpSize": 32, "major": 9, "minor": 0}
LEFT_REAL = {
    "check_status",
    "get_build_version",
    "runtimeGetVersion",
    "driverGetVersion",
    "_getCUDAMajorVersion",
}

_stream_handles = itertools.count(100)
_kept_alive = []


def _copy(destination, source, size, kind, stream=0):
    STATE.waits += COPIES.get(kind) == "download"
    STATE.note(COPIES.get(kind, "copy"), stream)
    ctypes.memmove(destination, source, size)


def _fill(address, value, size, stream=0):
    STATE.note("memset", stream)
    ctypes.memset(address, value, size)


def _wait(stream=None):
    STATE.waits += 1
    STATE.note("wait", stream)


def _set_device(device):
    STATE.device = device


def _nothing(*_):
    return None


def _zero(*_):
    return 0


REPLACEMENTS = {
    "getDevice": lambda: STATE.device,
    "setDevice": _set_device,
    "getDeviceCount": lambda: DEVICES,
    "getDeviceProperties": lambda device: PROPERTIES,
    "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
    "deviceCanAccessPeer": _zero,
    "_ensure_context": _nothing,
    "malloc": memory.allocate,
    "free": memory.free,
    "hostAlloc": lambda size, flags: memory.allocate(size),
    "freeHost": memory.free,
    "pointerGetMemoryType": _zero,
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memset": _fill,
    "memsetAsync": _fill,
    "deviceSynchronize": _wait,
    "streamSynchronize": _wait,
    "eventSynchronize": _wait,
    "streamCreateWithFlags": lambda flags: next(_stream_handles),
    "streamCreateWithPriority": lambda flags, priority: next(_stream_handles),
    "streamDestroy": _nothing,
    "streamIsCapturing": _zero,
    "streamWaitEvent": lambda stream, *_: STATE.note("wait for event", stream),
    "eventCreateWithFlags": lambda flags: 1,
    "eventRecord": lambda event, stream: STATE.note("record", stream),
    "eventQuery": _zero,
    "eventDestroy": _nothing,
    "moduleLoadData": compiler.load_module,
    "moduleUnload": _nothing,
    "moduleGetFunction": compiler.get_function,
    "launchKernel": compiler.launch,
}


def _replacement(name):
    def missing(*args, **kwargs):
        raise NotModelled(name)

    return REPLACEMENTS.get(name, missing)


def _trampoline(name, result, parameters):
    """C++ for a function of this signature that calls `table[name]`."""
    types = [each for each in parameters.split(", ") if each != "void" and "__pyx_" not in each]
    types = ["int" if each in ("cudaMemcpyKind", "CUdevice") else each for each in types]
    declared = ", ".join(f"{kind} a{i}" for i, kind in enumerate(types))
    codes = "".join("O" if "*" in kind else "L" for kind in types)
    values = "".join(
        f", {'' if '*' in kind else '(long long)'}a{i}" for i, kind in enumerate(types)
    )
    call = f'PyObject_CallFunction(PyDict_GetItemString(table, "{name}"), "({codes})"{values})'
    if result.endswith("*"):
        return f"PyObject* call_{name}({declared}) {{ return {call}; }}"
    return f"""{result} call_{name}({declared}) {{
        PyObject* object = {call};
        if (!object) return {"0" if result == "intptr_t" else "-1"};
        long long value = PyLong_AsLongLong(object);
        Py_DECREF(object);
        return value;
    }}"""


def _replace_exports(module):
    """Cython modules call each other through the capsules in `__pyx_capi__`, so we swap those."""
    signatures, functions = {}, []
    for name, capsule in module.__pyx_capi__.items():
        signature = repr(capsule).split('"')[1]
        parts = re.fullmatch(r"(.*?) ?\((.*)\)", signature)
        if parts and name not in LEFT_REAL and not parts[1].startswith("cuda"):
            signatures[name] = signature.encode()
            functions.append(_trampoline(name, *parts.groups()))
    source = "\n".join(["#include <Python.h>", 'extern "C" {', "PyObject* table;", *functions, "}"])
    library = ctypes.PyDLL(gxx.library(source, ["-I" + sysconfig.get_paths()["include"]]))
    table = {name: _replacement(name) for name in signatures}
    ctypes.c_void_p.in_dll(library, "table").value = id(table)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # arrays are still freed at exit
    atexit.register(table.update, free=_nothing, freeHost=_nothing)  # modules go before arrays do
    _kept_alive.extend([signatures, library])
    new_capsule = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )(("PyCapsule_New", ctypes.pythonapi))
    for name, signature in signatures.items():
        address = ctypes.cast(library[f"call_{name}"], ctypes.c_void_p)
        module.__pyx_capi__[name] = new_capsule(address, signature, None)
        setattr(module, name, table[name])


def install():
    from cupy_backends.cuda.api import driver, runtime

    _replace_exports(runtime)
    _replace_exports(driver)
