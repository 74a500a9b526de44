"""Results and safety on worker threads, from callers' threads, after fork and at exit."""

import os
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from opsreg.kernels.cpu.threads import pool

import opsreg
from opsreg import execute
from tests.helpers import assert_same, normal, refused, run_python

pytestmark = pytest.mark.usefixtures("restore_threads")

LARGE_CALL = """
import atexit, os, threading, warnings
import numpy as np, opsreg
opsreg.set_num_threads(3)
x = np.full(400_001, -4, "float32")
def works():
    return bool((opsreg.execute("lrelu", x, alpha=0.25) == -1).all())
"""


def test_the_number_of_threads_does_not_change_a_bit():
    x, g, vector = normal((601, 503), "float64"), normal((601, 503), "float64", 1), normal(503)

    def results(threads):
        opsreg.set_num_threads(threads)
        assert opsreg.get_num_threads() == threads
        return [
            execute("gelu", x),
            execute("softmax", x, axis=0),
            *execute("prelu_bp", x, vector, g),
            *execute("prelu_broadcast_bp", x, 0.25, g),
            *execute("layer_norm_bp", x, vector, vector, g),
        ]

    serial = results(1)
    for threads in (2, 3, 8):
        for actual, expected in zip(results(threads), serial, strict=True):
            assert_same(actual, expected)


def test_many_callers_at_once_while_ops_are_declared(registry):
    opsreg.set_num_threads(3)

    def work(number):
        x = normal([5, 3000, 250_000][number % 3] + number, seed=number)
        opsreg.elementwise(lambda x: x + number, name=f"plus{number}", registry=registry)
        assert execute(f"plus{number}", 1, registry=opsreg.Registry(registry)) == number + 1
        for _ in range(5):
            y = execute("lrelu", x, alpha=number, registry=registry)
            assert_same(y, np.where(x < 0, x * np.float32(number), x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(48)))


def test_a_worker_that_tires_of_waiting_does_not_sleep_through_a_job(monkeypatch):
    opsreg.set_num_threads(2)
    workers, turns = pool.started_pool(), threading.Semaphore(0)
    launch, waited = workers.launch, []

    def late(*arguments):
        waited.extend(turns.acquire(timeout=20) for _ in range(3))
        launch(*arguments)

    monkeypatch.setattr(workers, "_serve", lambda number: (turns.release(), time.sleep(0.001)))
    monkeypatch.setattr(workers, "launch", late)
    assert (execute("lrelu", np.full(400_001, -4, "float32"), alpha=0.25) == -1).all()
    assert waited == [True] * 3


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, "2", None])
def test_a_bad_number_of_threads_changes_nothing(count):
    before = opsreg.get_num_threads()
    with refused("n: expected"):
        opsreg.set_num_threads(count)
    assert opsreg.get_num_threads() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_is_in_a_kernel():
    script = """
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on fork with threads
    def keep_busy():
        while works():
            pass
    works()
    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(4):
        if os.fork() == 0:
            os._exit(0 if works() and (opsreg.execute("hardtanh", x) == -1).all() else 1)
        print(os.wait()[1], end="")
    """
    assert run_python(LARGE_CALL + textwrap.dedent(script)) == "0000"


def test_exit_while_workers_spin():
    assert run_python(LARGE_CALL + "print(all([works() for _ in range(20)]))") == "True"


def test_compiled_code_outlives_the_globals_that_exit_clears():
    script = """
    import gc, weakref
    from opsreg.kernels.cpu.jit import compiler
    from opsreg.kernels.cpu.threads import scheduler
    engine = weakref.ref(compiler.load(scheduler.scheduler))
    vars(compiler).clear()
    gc.collect()
    print(engine() is not None)
    """
    assert run_python(script) == "True"


def test_a_first_call_during_exit():
    assert run_python(LARGE_CALL + "atexit.register(lambda: print(works()))") == "True"


def test_a_process_that_cannot_start_threads_works_alone():
    script = """
    def refuse(thread):
        raise RuntimeError("can't start new thread")
    threading.Thread.start = refuse
    print(works(), works())
    """
    assert run_python(LARGE_CALL + textwrap.dedent(script)) == "True True"
