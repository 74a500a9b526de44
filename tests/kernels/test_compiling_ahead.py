"""With an empty cache, a graph's kernels are found ahead and compiled by several processes."""

import subprocess
import time

import numpy as np
import pytest
from opsreg.kernels.cpu.jit import codegen, compiler, workers

import opsreg
from opsreg import ops
from opsreg.graph import Builder
from tests.helpers import normal

pytestmark = pytest.mark.skipif(
    not compiler.host_is_supported(), reason="no compiled CPU kernels here"
)

UNARY = {"sin": np.sin, "tanh": np.tanh, "cos": np.cos, "abs": np.abs, "sqrt": np.sqrt}
UNARY |= {"neg": np.negative, "exp": np.exp, "square": np.square}


@pytest.fixture
def children(monkeypatch, tmp_path):
    """The workers' processes, on a machine with three cores and no kernel compiled."""
    started, start = [], subprocess.Popen
    monkeypatch.setenv("OPSREG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(workers, "usable_cpus", lambda: 3)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    return started


def run_a_chain(shape):
    """Each formula has a kernel of its own, since a roll stands between it and the next."""
    g, expected = Builder(), normal(shape)
    y = g.input("x", shape, "float32")
    for name, function in UNARY.items():
        y = ops.gather(getattr(ops, name)(y), np.roll(np.arange(shape[0]), 1))
        expected = np.roll(function(expected), 1, 0)
    results = opsreg.Session(g.build(y=y)).run({"x": normal(shape)})
    np.testing.assert_allclose(results["y"], expected, 1e-5)


def test_workers_compile_some_of_a_graphs_kernels_and_then_end(children, monkeypatch):
    delivered, keep, own = [], compiler.MachineCode.keep, []

    def once_a_worker_has_delivered(*order):
        deadline = time.monotonic() + 60
        while not delivered and time.monotonic() < deadline:
            time.sleep(0.01)
        own.append(order)
        return compiler.compiled(*order)

    def rehearsed(kernels):
        monkeypatch.setattr(
            compiler.MachineCode, "keep", lambda *given: (keep(*given), delivered.append(given))
        )
        compile_all(kernels)

    compile_all = workers.compile_all
    monkeypatch.setattr(workers, "compiled", once_a_worker_has_delivered)
    monkeypatch.setattr(workers, "compile_all", rehearsed)
    run_a_chain((64, 70))
    assert len(delivered) > len(own)
    assert 1 <= len(children) <= 2
    assert all(child.returncode is not None for child in children)


def test_a_worker_that_dies_with_a_kernel_only_costs_time(children, monkeypatch, tmp_path):
    program = tmp_path / "dies.py"
    program.write_text(
        "import marshal, os; os.write(1, marshal.dumps(b'')); os.read(0, 9); os.write(1, b's\\x20')"
    )
    monkeypatch.setattr(codegen, "__file__", str(program))
    run_a_chain((65, 70))
    assert children


def test_an_interpreter_inside_another_program_starts_no_worker(children, monkeypatch):
    monkeypatch.setattr("sys.executable", "/usr/bin/some-server")
    run_a_chain((66, 70))
    assert not children
