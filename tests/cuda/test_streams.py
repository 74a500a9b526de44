"""What orders work between streams. The emulation has no order, so these watch the calls made."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import opsreg
from opsreg.core import streams
from opsreg.graph import Builder

from .emulation import STATE
from .support import assert_close, normal, upload

pytestmark = pytest.mark.skipif(not STATE.installed, reason="they read the emulation's log")


@pytest.fixture
def log():
    """Each call that copies, launches or orders, as its name and its stream."""
    STATE.log = []
    yield STATE.log
    STATE.log = None


def scaling(size):
    g = Builder()
    return opsreg.Session(g.build(y=g.input("x", (size,)) * np.arange(size, dtype="f4")))


def test_weights_have_arrived_before_any_stream_reads_them(cupy, log):
    session, x = scaling(5000), upload(np.ones(5000, "f4"))
    log.clear()
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for stream in (first, second):
        with stream:
            y = session.run({"x": x})["y"]
    log[:] = [each for each in log if each[0] != "record"]  # CuPy's, to free its staging memory
    own = log[0][1]
    assert own not in (0, first.ptr, second.ptr)  # so the caller's earlier work is not waited for
    assert log == [("upload", own), ("wait", own), ("launch", first.ptr), ("launch", second.ptr)]
    assert_close(y, np.arange(5000, dtype="f4"))


def test_a_large_weight_is_given_back_only_once_the_device_is_idle(log):
    session = scaling(2**18)
    session.run({"x": upload(np.ones(2**18, "f4"))})
    gc.collect()
    log.clear()
    del session
    gc.collect()
    assert log == [("wait", None)]


def test_small_constants_are_given_back_in_batches(log):
    streams.resident(np.zeros(streams.MOST_RETIRED_BYTES, "u1"))  # which ends the last batch
    log.clear()
    addresses = [streams.resident(np.zeros(4)).data.ptr for _ in range(streams.MOST_RETIRED)]
    assert len(set(addresses)) == len(addresses)
    assert log.count(("wait", None)) == 1
    assert log[-1] == ("wait", None)


@pytest.fixture
def torch(cupy, monkeypatch):
    """As much of PyTorch as DLPack needs, with its tensors on the emulated GPU."""

    class Tensor:
        is_cuda, device = True, SimpleNamespace(index=0)

        def __init__(self, array):
            self.__dlpack_device__ = array.__dlpack_device__
            self.__dlpack__ = lambda **options: array.__dlpack__(**options | {"stream": -1})

    fake = SimpleNamespace(Tensor=Tensor, stream=0)
    fake.autograd = SimpleNamespace(graph=SimpleNamespace(increment_version=id))
    fake.cuda = SimpleNamespace(
        current_stream=lambda _: SimpleNamespace(
            cuda_stream=fake.stream, __cuda_stream__=lambda: (0, fake.stream)
        )
    )
    monkeypatch.setitem(sys.modules, "torch", fake)
    return fake


@pytest.mark.parametrize("caller", ["execute", "out", "Session"])
def test_pytorchs_stream_waits_for_a_call_on_its_tensors(cupy, torch, log, caller):
    x, session = torch.Tensor(upload(normal(8))), scaling(8)
    call = {
        "execute": lambda: opsreg.execute("lrelu", x),
        "out": lambda: opsreg.execute("lrelu", x, out=x),
        "Session": lambda: session.run({"x": x}),
    }[caller]
    call()
    torch.stream = 7
    with cupy.cuda.Stream(non_blocking=True) as ours:
        log.clear()
        call()
        assert log[:3] == [("launch", ours.ptr), ("record", ours.ptr), ("wait for event", 7)]
        torch.stream = ours.ptr
        log.clear()
        call()
        assert log == [("launch", ours.ptr)]
