import platform
from functools import cache

import pytest
from opsreg.kernels.cpu.arrays.launching import job_for
from opsreg.kernels.cpu.jit import compiler
from opsreg.kernels.cpu.jit.code import I8, I32
from opsreg.kernels.cpu.product import integer_gemm, integer_loops
from opsreg.kernels.cpu.product.integer_loops import VNNI_256, VNNI_512, WIDENING

import opsreg
from tests.helpers import slow

_kernels_for = cache(lambda target: {})


def _forget_the_target():
    compiler.has_feature.cache_clear()
    job_for.cache_clear()


@pytest.fixture
def plan_for(monkeypatch):
    """Gives a function after which kernels are planned for registers of so many bytes.

    Those of 32 bytes are compiled for a Haswell, which has AVX2 alone. A CPU without AVX-512 runs
    those of 64 in pairs of its own registers.
    """
    host = triple, cpu, features = compiler._target()

    def plan(width):
        target = host
        if width == 32 and platform.machine() == "x86_64":
            target = triple, "haswell", ""
        elif width != compiler.register_bytes():  # opsreg sees the first flag, and LLVM the last
            target = triple, cpu, f"+avx512f,-avx512f,{features}"
        if target != host:
            monkeypatch.setattr(compiler, "_target", lambda: target)
            monkeypatch.setattr(compiler, "_kernels", _kernels_for(target))
            _forget_the_target()
        assert compiler.register_bytes() == width
        return opsreg.Registry()

    yield plan
    if compiler._target() != host:
        _forget_the_target()


@pytest.fixture(params=[*slow(32), 64], ids=["256-bit", "512-bit"])
def either_width(request, plan_for):
    """A registry that plans for each width of register."""
    return plan_for(request.param)


def spelt_out_vnni(dot, sums, a, b):
    """What vpdpbusd computes: four products of an unsigned byte and a signed one, in each lane."""
    unsigned = integer_loops._recast(a.splat(dot.lanes), I8).cast("zext", I32)
    products = unsigned * b.cast("sext", I32)
    return sum((products.pick(range(i, 4 * dot.lanes, 4)) for i in range(4)), sums)


@pytest.fixture(params=[VNNI_512, VNNI_256, WIDENING], ids=["vnni-512", "vnni-256", "widening"])
def dots(request, monkeypatch, plan_for):
    """A registry that plans for each way to multiply bytes.

    On a CPU without the instruction it is spelt out, which still tests the layout around it.
    """
    dot = request.param
    if dot == WIDENING:
        return plan_for(32)
    if integer_gemm.host_dot() not in (dot, VNNI_512):
        monkeypatch.setattr(integer_loops, "_added", spelt_out_vnni)
    monkeypatch.setattr(integer_gemm, "host_dot", lambda: dot)
    return opsreg.Registry()
