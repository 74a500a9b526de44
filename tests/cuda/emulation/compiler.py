"""Takes the place of loading and launching device code."""

import ctypes
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from . import gxx
from .state import STATE

HOST_HEADER = Path(__file__).with_name("cuda_on_host.h").read_text()
# For cupyx.scipy.special. The macro would upset glibc's headers, so it comes after them.
SPECIAL_FUNCTIONS = """
#undef __noinline__
#define __noinline__
inline double sinpi(double x) { return sin(M_PI * remainder(x, 2)); }
inline double cospi(double x) { return cos(M_PI * remainder(x, 2)); }
"""
RANKED = re.compile(r"(?:CArray<(?P<type>[^,]+), |CIndexer<)(?P<rank>\d+)(?:, \d)+>")
FAULTS = {1: "a barrier that not all threads reach", 2: "an invalid launch shape"}
NO_BARRIERS, STRICT_BARRIERS, LENIENT_BARRIERS = range(3)
STOP_IF_MISALIGNED = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
"""x86 forgives a load that a GPU would not."""

_kernels = [None]
_modules = [None]


@dataclass
class Kernel:
    name: str
    source: str
    macros: list
    ranks: ctypes.Array = None
    """The rank of each argument that is one of CuPy's arrays or indexers."""

    def __post_init__(self):
        """Takes the ranks out of CuPy's signatures, which leaves far fewer sources to build."""
        signature = re.search(rf"void {re.escape(self.name)}\((.*CIndexer<.*)\) {{", self.source)
        if signature is None or "ndim" in self.source:
            return
        ranked = [RANKED.search(each) for each in re.split(r",(?![^<]*>)", signature[1])]
        self.ranks = (ctypes.c_int * len(ranked))(*(int(m["rank"]) if m else 0 for m in ranked))
        general = RANKED.sub(
            lambda m: f"host::Array<{m['type']}>" if m["type"] else "host::Indexer", signature[1]
        )
        self.source = self.source.replace(signature[1], general)

    @cached_property
    def thread(self):
        """What each thread runs."""
        # CuPy's own headers go into the precompiled header, which halves the time to build.
        includes = re.match(r"(#include <cupy/\S+>\n)*", self.source)[0]
        body = re.sub(
            r"extern\s+__shared__\s+([^;\[]+?)\s+(\w+)\[\];",
            r"\1 *\2 = (\1 *)host::dynamic_shared;",
            self.source.removeprefix(includes),
        )
        if "__noinline__" in body:
            body = SPECIAL_FUNCTIONS + body
        body += f'\nextern "C" EXPORTED void host_thread() {{ host::call(&{self.name}); }}'
        flags = gxx.precompiled_header(HOST_HEADER + includes, _kernel_flags())
        is_checked = self.name.startswith("opsreg") and not STATE.checks_syntax_only
        flags += self.macros + STOP_IF_MISALIGNED * is_checked
        return ctypes.CDLL(gxx.library(body, flags)).host_thread

    @cached_property
    def barriers(self):
        if not re.search("__sync|__shfl", self.source):
            return NO_BARRIERS
        # In CuPy's own scan some threads leave before a barrier.
        return LENIENT_BARRIERS if self.name.startswith("cupy_") else STRICT_BARRIERS


@cache
def _scheduler():
    """Its state is global, so it keeps the GIL. Kernels find its symbols when they load."""
    source = Path(__file__).with_name("scheduler.cpp").read_text()
    return ctypes.PyDLL(gxx.library(source, ["-O2", "-fcf-protection=none"]), ctypes.RTLD_GLOBAL)


@cache
def _kernel_flags():
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    own = Path(cupy.__file__).parent / "_core/include"
    cccl = [own / "cupy/_cccl" / name for name in ("libcudacxx", "thrust", "cub")]
    folders = [find_nvidia_header_directory("cudart"), own, *cccl]
    return ["-fwhole-program", "-D__CUDACC_VER_MAJOR__=13", *(f"-I{folder}" for folder in folders)]


def load_module(image):
    """An image is the source, after a line of macros."""
    macros, source = image.decode().split("\n", 1)
    _modules.append((source, macros.split()))
    return len(_modules) - 1


def get_function(module, name):
    _kernels.append(Kernel(name, *_modules[module]))
    return len(_kernels) - 1


def launch(function, *details):
    *shape, _shared_bytes, stream, arguments, _extra = details
    kernel = _kernels[function]
    STATE.launches.append((kernel.name, STATE.device, stream))
    STATE.note("launch", stream)
    if not STATE.runs_kernels:
        return
    fault = _scheduler().launch(
        kernel.thread,
        (ctypes.c_uint * 6)(*shape),
        ctypes.c_void_p(arguments),
        kernel.ranks,
        STATE.backwards,
        kernel.barriers,
    )
    if fault:
        raise RuntimeError(f"{kernel.name}: {FAULTS[fault]}")


def _image(source, options):
    macros = " ".join(option for option in options if option.startswith("-D"))
    return f"{macros}\n{source}".encode()


def _check_syntax(source):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    headers = f"-I{find_nvidia_header_directory('cudart')}"
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(
            program, ["-arch=sm_90", "--std=c++17", "-fdevice-syntax-only", headers]
        )
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
    return b"valid"


def install(cupy):
    from cupy.cuda import compiler
    from opsreg.kernels.cuda import nvrtc

    real_cache = nvrtc.cached

    def cupy_module(source, options=(), *, name_expressions=None, **_):
        module = cupy.cuda.Module()
        module.load(_image(source, options))
        module._set_mapping({name: name for name in name_expressions or ()})
        return module

    def opsreg_image(recipe, compile_for_gpu):
        """opsreg's own kernels must compile for sm_90 too, though it is the source that runs."""
        source = recipe.split("\n", 1)[1]
        if STATE.checks_syntax_only:
            real_cache(f"syntax of {recipe}", lambda: _check_syntax(source))
        else:
            real_cache(recipe, compile_for_gpu)
        return _image(source, ())

    compiler._compile_module_with_cache = cupy_module
    nvrtc.cached = opsreg_image
