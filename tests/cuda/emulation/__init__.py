"""Runs the real CuPy on a pretend GPU made of host memory.

Load it as a pytest plugin, which gives it a process where CuPy has not been imported yet:

    pytest -p tests.cuda.emulation tests/cuda

Arrays, type promotion, argument packing and generated kernels are CuPy's own. Only the calls into
the CUDA runtime and driver are replaced, and each kernel is built with g++ (see cuda_on_host.h).
Blocks run one after another with the host's arithmetic, so races between blocks, stream order and
speed go unseen. NumPy stands in for cuBLAS, Thrust, cuFFT and cuSOLVER (see libraries.py). Results
from here are "host-emulated".
"""

import os
import sys
from collections import Counter

import pytest

from . import compiler, libraries, runtime
from .state import STATE, NotModelled

__all__ = ["STATE", "NotModelled"]

LABEL = "numpy_stood_in_for"


def pytest_configure(config):
    if "cupy" in sys.modules:
        raise pytest.UsageError("the emulation must load before CuPy")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is precompiled device code
    runtime.install()
    import cupy

    compiler.install(cupy)
    libraries.install(cupy)
    cupy.cuda.set_allocator(None)  # without the pool, each array has its own guard page
    STATE.installed = True


def pytest_report_header(config):
    return "CUDA is host-emulated, and NumPy stands in for cuBLAS, Thrust, cuFFT and cuSOLVER"


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    counts = Counter(name for test in passed for key, name in test.user_properties if key == LABEL)
    for library, count in sorted(counts.items()):
        terminalreporter.line(f"{count} tests passed with NumPy standing in for {library}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that needs what the emulation lacks is listed as skipped, never as passed."""
    STATE.stand_ins.clear()
    try:
        return (yield)
    except NotModelled as missing:
        pytest.skip(f"not verified without a GPU: {missing}")
    finally:
        item.user_properties += [(LABEL, library) for library in STATE.stand_ins]
