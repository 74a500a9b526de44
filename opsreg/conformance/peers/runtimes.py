"""A whole ONNX runtime as an implementation of each op that has a standard ONNX form."""

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import attrs

from opsreg.conformance.cases.case import forward_of
from opsreg.conformance.cases.making import Cases, declared_dtypes
from opsreg.conformance.cases.recipes import starting_points
from opsreg.conformance.references.evaluation import Evaluator
from opsreg.conformance.subjects import Crash
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL
from opsreg.onnx.exporting import model_of_call
from opsreg.onnx.standard import NoFormError

DEFAULT_TIMEOUT = 30.0
_TIME_TO_START = 120.0


@attrs.frozen
class RuntimeVersion:
    """An op as a runtime computes it: "onnxruntime", "onnx.reference" or a backend's module."""

    runtime: str
    op: str
    timeout: float = DEFAULT_TIMEOUT

    def __call__(self, *inputs: Array, **attributes: Any) -> Any:
        try:
            model, feeds = model_of_call(self.op, inputs, attributes)
        except OpError as error:  # no fault of the runtime's
            raise NotImplementedError(str(error)) from error
        return process_of(self.runtime).ask((model.SerializeToString(), feeds), self.timeout)


def has_onnx_form(op: OpDef) -> bool:
    def exports() -> Iterator[Any]:
        for dtype in sorted(declared_dtypes(op), key=lambda each: each.name != "float32")[:6]:
            cases = Cases(op, dtype, Evaluator(GLOBAL))
            for case in filter(
                None, (cases.valid(each, 0) for each in starting_points(forward_of(op)))
            ):
                with contextlib.suppress(NoFormError):
                    yield model_of_call(op, case.inputs, case.attributes)

    return any(exports())


class _Process:
    """Starts the worker when it is needed, and again after it has crashed or hung."""

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._running: tuple[subprocess.Popen[bytes], queue.Queue[Any]] | None = None
        atexit.register(self.stop)

    def start(self) -> tuple["subprocess.Popen[bytes]", "queue.Queue[Any]"]:
        if self._running is None:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", self._runtime],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._running = process, queue.Queue()
            threading.Thread(target=_listen, args=self._running, daemon=True).start()
            try:
                self._next_answer(self._running[1], _TIME_TO_START)
            except (Crash, RuntimeError) as error:
                self.stop()
                raise OpError(f"cannot load the runtime {self._runtime!r}: {error}") from None
        return self._running

    def stop(self) -> int | None:
        """Gives the exit status."""
        if self._running is None:
            return None
        (process, _), self._running = self._running, None
        process.kill()
        with contextlib.suppress(OSError):
            process.stdin.close()  # type: ignore[union-attr]
        return process.wait()

    def ask(self, request: Any, timeout: float) -> Any:
        process, answers = self.start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # it has died, which the listener reports
            process.stdin.write(pickle.dumps(request))
            process.stdin.flush()
        return self._next_answer(answers, timeout)

    def _next_answer(self, answers: "queue.Queue[Any]", timeout: float) -> Any:
        try:
            word, value = answers.get(timeout=timeout)
        except queue.Empty:
            self.stop()
            raise Crash(f"the runtime gave no answer in {timeout:g} seconds") from None
        if word == "died":
            raise Crash(f"the runtime's process ended with status {self.stop()}")
        if word != "done":
            raise (NotImplementedError if word == "unsupported" else RuntimeError)(value)
        return value


process_of = cache(_Process)


def _listen(process: "subprocess.Popen[bytes]", answers: "queue.Queue[Any]") -> None:
    assert process.stdout is not None
    with process.stdout, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            answers.put(pickle.load(process.stdout))
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)  # for its own status, and not that of being killed
    answers.put(("died", None))
