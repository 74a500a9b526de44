"""A child of `fork` finds every lock free."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, signal, threading, time, warnings
import numpy as np, opsreg
from opsreg.core.locks import Lock
from opsreg.graph import Builder
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on fork with threads
entered, forked = threading.Event(), threading.Event()

def in_child(check):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    forked.set()
    print(os.wait()[1])
"""


def test_fork_while_another_thread_plans_a_session():
    script = """
def stall(x):
    if not entered.is_set():
        entered.set()
        forked.wait()
    return x

opsreg.declare("stall", inputs=["x"], kernel=stall)
g = Builder()
session = opsreg.Session(g.build(y=g.input("x", ("N",)) + g.stall(np.float32(2))))
threading.Thread(target=session.run, args=[{"x": [1]}]).start()
entered.wait()
in_child(lambda: session.run({"x": [1, 2]})["y"].tolist() == [3, 4])
"""
    assert run_python(PRELUDE + script) == "0"


def test_a_fork_waits_for_work_that_must_not_be_half_done():
    script = """
lock, own, done = Lock(fork_waits=True), Lock(), []

def work():
    with lock:
        entered.set()
        time.sleep(0.1)
        done.append(True)

def check():
    own.__exit__()  # the forking thread still holds what it held
    thread = threading.Thread(target=lambda: (lock.__enter__(), own.__enter__()))
    thread.start(), thread.join()
    return done

threading.Thread(target=work).start()
entered.wait()
with own:
    in_child(check)
"""
    assert run_python(PRELUDE + script) == "0"


def test_no_source_makes_a_plain_lock():
    root = Path(__file__).parents[2]
    paths = [*root.glob("opsreg/**/*.py"), *root.glob("kernels/**/*.py")]
    plain = {p.name for p in paths if re.search(r"threading\.R?Lock\(", p.read_text("utf-8"))}
    assert plain == {"locks.py", "pool.py"}  # the pool starts afresh in a child


def test_a_fork_waits_for_an_import_in_another_thread():
    script = """
import os, threading, time
from opsreg.core.locks import importing

started, done = threading.Event(), []

def slow_import():
    with importing():
        started.set()
        time.sleep(0.1)
        done.append(True)

threading.Thread(target=slow_import).start()
started.wait()
if (child := os.fork()) == 0:
    os._exit(0 if done else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
