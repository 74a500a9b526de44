"""A whole ONNX runtime as an implementation of each op that has a standard ONNX form."""

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from typing import Any

import attrs

from opsreg.conformance.cases.making import starting_cases
from opsreg.conformance.subjects import Crash
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL
from opsreg.onnx.exporting import model_of_call
from opsreg.onnx.standard import NoFormError

_TIME_TO_START = 120.0
_processes: dict[str, "_Process"] = {}


@attrs.frozen
class RuntimeVersion:
    """An op as a runtime computes it: "onnxruntime", "onnx.reference" or a backend's module."""

    runtime: str
    op: str
    timeout: float

    def __call__(self, *inputs: Array, **attributes: Any) -> Any:
        try:
            model, feeds = model_of_call(self.op, inputs, attributes)
        except OpError as error:  # no fault of the runtime's
            raise NotImplementedError(str(error)) from error
        return process_of(self.runtime).ask((model.SerializeToString(), feeds), self.timeout)


def has_onnx_form(op: OpDef) -> bool:
    for case in starting_cases(op, GLOBAL, most_dtypes=6):
        with contextlib.suppress(NoFormError):
            model_of_call(op, case.inputs, case.attributes)
            return True
    return False


class _Process:
    """A worker, from its start until it crashes or hangs."""

    def __init__(self, runtime: str) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.worker", runtime],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._answers: queue.Queue[tuple[str, Any]] = queue.Queue()
        self.is_stopped = False
        atexit.register(self._stop)
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._next_answer(_TIME_TO_START)
        except (Crash, RuntimeError) as error:
            self._stop()
            raise OpError(f"cannot load the runtime {runtime!r}: {error}") from None

    def ask(self, request: Any, timeout: float) -> Any:
        with contextlib.suppress(OSError):  # it has died, which the listener reports
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
        return self._next_answer(timeout)

    def _stop(self) -> None:
        self.is_stopped = True
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def _listen(self) -> None:
        with self._process.stdout, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._answers.put(pickle.load(self._process.stdout))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)  # for its own status, and not that of being killed
        self._answers.put(("died", None))

    def _next_answer(self, timeout: float) -> Any:
        try:
            word, value = self._answers.get(timeout=timeout)
        except queue.Empty:
            self._stop()
            raise Crash(f"the runtime gave no answer in {timeout:g} seconds") from None
        if word == "died":
            self._stop()
            raise Crash(f"the runtime's process ended with status {self._process.returncode}")
        if word != "done":
            raise (NotImplementedError if word == "unsupported" else RuntimeError)(value)
        return value


def process_of(runtime: str) -> _Process:
    if runtime not in _processes or _processes[runtime].is_stopped:
        _processes[runtime] = _Process(runtime)
    return _processes[runtime]
