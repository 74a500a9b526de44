"""Takes the place of loading and launching device code."""

import ctypes
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import gxx
from .state import STATE

HOST_HEADER = Path(__file__).with_name("cuda_on_host.h")
FAULTS = {1: "a barrier that not all threads reach", 2: "an invalid launch shape"}
NO_BARRIERS, STRICT_BARRIERS, LENIENT_BARRIERS = range(3)

_kernels = [None]
_modules = [None]


@dataclass
class Kernel:
    name: str
    source: str
    macros: list

    @cached_property
    def entry(self):
        # CuPy's own headers go into the precompiled header, which halves the time to build.
        includes = re.match(r"(#include <cupy/\S+>\n)*", self.source)[0]
        body = re.sub(
            r"extern\s+__shared__\s+([^;\[]+?)\s+(\w+)\[\];",
            r"\1 *\2 = (\1 *)host::dynamic_shared;",
            self.source.removeprefix(includes),
        )
        body += f"""
            extern "C" int host_launch(const unsigned* shape, void** arguments, int backwards,
                                       int barriers) {{
              return host::launch<&{self.name}>(shape, arguments, backwards, barriers);
            }}"""
        flags = gxx.precompiled_header(HOST_HEADER.read_text() + includes, _include_flags())
        return ctypes.CDLL(gxx.library(body, flags + self.macros)).host_launch

    @cached_property
    def barriers(self):
        if not re.search("__sync|__shfl", self.source):
            return NO_BARRIERS
        # In CuPy's own scan some threads leave before a barrier.
        return LENIENT_BARRIERS if self.name.startswith("cupy_") else STRICT_BARRIERS


def _include_flags():
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    own = Path(cupy.__file__).parent / "_core/include"
    cccl = [own / "cupy/_cccl" / name for name in ("libcudacxx", "thrust", "cub")]
    folders = [find_nvidia_header_directory("cudart"), own, *cccl]
    return ["-D__CUDACC_VER_MAJOR__=13", *(f"-I{folder}" for folder in folders)]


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
    fault = kernel.entry(
        (ctypes.c_uint * 6)(*shape), ctypes.c_void_p(arguments), STATE.backwards, kernel.barriers
    )
    if fault:
        raise RuntimeError(f"{kernel.name}: {FAULTS[fault]}")


def _image(source, options):
    macros = " ".join(option for option in options if option.startswith("-D"))
    return f"{macros}\n{source}".encode()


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
        real_cache(recipe, compile_for_gpu)
        return _image(recipe.split("\n", 1)[1], ())

    compiler._compile_module_with_cache = cupy_module
    nvrtc.cached = opsreg_image
