"""A whole ONNX runtime as an implementation of each op that has a standard ONNX form."""

import atexit
import contextlib
import multiprocessing
from typing import Any

import attrs

from opsreg.conformance.cases.making import starting_cases
from opsreg.conformance.peers.worker import serve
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
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.worker = context.Process(target=serve, args=(runtime, theirs))
        with theirs:  # closed here, so that the pipe ends when the worker does
            self.worker.start()
        atexit.register(self._stop)
        try:
            self._answer(_TIME_TO_START)
        except (Crash, RuntimeError) as error:
            self._stop()
            raise OpError(f"cannot load the runtime {runtime!r}: {error}") from None

    def ask(self, request: Any, timeout: float) -> Any:
        with contextlib.suppress(OSError):  # it has died, as the answer will show
            self._pipe.send(request)
        return self._answer(timeout)

    def _answer(self, timeout: float) -> Any:
        try:
            if not self._pipe.poll(timeout):
                self._stop()
                raise Crash(f"the runtime gave no answer in {timeout:g} seconds")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.worker.join(1)  # for its own status, and not that of being killed
            self._stop()
            raise Crash(f"the runtime's process ended with status {self.worker.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _stop(self) -> None:
        self.worker.kill()
        self.worker.join()


def process_of(runtime: str) -> _Process:
    if runtime not in _processes or not _processes[runtime].worker.is_alive():
        _processes[runtime] = _Process(runtime)
    return _processes[runtime]
