"""Runs the real CuPy on a pretend GPU made of host memory.

Load it as a pytest plugin, which gives it a process where CuPy has not been imported yet:

    pytest -p tests.cuda.emulation tests/cuda

Arrays, type promotion, argument packing and generated kernels are CuPy's own. Only the calls into
the CUDA runtime and driver are replaced, and each kernel is built with g++ (see cuda_on_host.h).
Blocks run one after another with the host's arithmetic, so races between blocks, stream order and
speed go unseen. Results from here are "host-emulated".
"""

import os
import sys

import pytest

from . import compiler, runtime
from .state import STATE, NotModelled

__all__ = ["STATE", "NotModelled"]


def pytest_configure(config):
    if "cupy" in sys.modules:
        raise pytest.UsageError("the emulation must load before CuPy")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is precompiled device code
    runtime.install()
    import cupy

    compiler.install(cupy)
    _refuse_precompiled_code(cupy)
    cupy.cuda.set_allocator(None)  # without the pool, each array has its own guard page
    STATE.installed = True


def _refuse_precompiled_code(cupy):
    """It would crash or, worse, leave its output untouched."""

    def refusal(what):
        def refuse(*args, **kwargs):
            raise NotModelled(what)

        return refuse

    for name in ("sort", "argsort", "lexsort"):
        setattr(cupy.cuda.thrust, name, refusal("sorting"))
    for name in ("default_rng", "RandomState", "XORWOW", "MRG32k3a", "Philox4x3210"):
        setattr(cupy.random, name, refusal("random numbers"))
    for name in ("matmul", "dot", "tensordot", "einsum"):
        setattr(cupy, name, refusal("cuBLAS"))
    for name in ("det", "slogdet", "inv", "solve"):
        setattr(cupy.linalg, name, refusal("cuSOLVER"))
    for name in ("fft", "ifft", "rfft", "irfft"):
        setattr(cupy.fft, name, refusal("cuFFT"))


def pytest_report_header(config):
    return "CUDA is host-emulated"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that needs what the emulation lacks is listed as skipped, never as passed."""
    try:
        return (yield)
    except NotModelled as missing:
        pytest.skip(f"not verified without a GPU: {missing}")
