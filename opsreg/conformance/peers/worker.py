"""The process in which an ONNX runtime runs, so that its crash or hang ends only one case.

It reads pickled requests from its standard input, and answers each with a word and a value.
"""

import contextlib
import os
import pickle
import pkgutil
import re
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import onnx

Run: TypeAlias = Callable[[dict[str, Any]], Any]
Prepare: TypeAlias = Callable[[bytes], Run]

_DECLINED = re.compile(
    r"NOT_IMPLEMENTED|under development|[Ss]upport|was false|must be \d|requires"
)
"""How ONNX Runtime words the limits that its kernels check for."""


@contextlib.contextmanager
def _limits_declined() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _DECLINED.search(str(error)):
            raise NotImplementedError(error) from error
        raise


def _onnxruntime() -> Prepare:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # or each model would start a pool of its own

    def prepare(model: bytes) -> Run:
        with _limits_declined():
            providers = ["CPUExecutionProvider"]
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        types = [each.type for each in (*session.get_inputs(), *session.get_outputs())]
        if any(re.search(r"bfloat|float[468]e|int[24]\b", each) for each in types):
            raise NotImplementedError("its Python interface has no such dtype")
        return _limits_declined()(lambda feeds: session.run(None, feeds))

    return prepare


def _reference() -> Prepare:
    from onnx.reference import ReferenceEvaluator

    def prepare(model: bytes) -> Run:
        evaluator = ReferenceEvaluator(onnx.load_from_string(model))
        return lambda feeds: evaluator.run(None, feeds)

    return prepare


def _backend(name: str) -> Prepare:
    backend = pkgutil.resolve_name(name)
    if not hasattr(backend, "prepare"):
        raise TypeError("it has no `prepare`, as onnx's Backend interface does")

    def prepare(serialized: bytes) -> Run:
        model = onnx.load_from_string(serialized)
        if hasattr(backend, "is_compatible") and not backend.is_compatible(model):
            raise NotImplementedError("is_compatible is false")
        prepared = backend.prepare(model, "CPU")
        return lambda feeds: prepared.run([feeds[each.name] for each in model.graph.input])

    return prepare


def _answer(prepare: Prepare, model: bytes, feeds: dict[str, Any]) -> tuple[str, Any]:
    try:
        results = prepare(model)(feeds)
        arrays = map(np.asarray, results.values() if isinstance(results, dict) else results)
        return "done", [x.astype(object) if x.dtype.kind == "U" else x for x in arrays]
    except (NotImplementedError, unittest.SkipTest) as error:
        return "unsupported", str(error)
    except Exception as error:
        return "raised", f"{type(error).__name__}: {error}"


def main(name: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the runtime prints must not land among the answers
    warnings.simplefilter("ignore")

    def send(answer: tuple[str, Any]) -> None:
        answers.write(pickle.dumps(answer))
        answers.flush()

    try:
        known = {"onnxruntime": _onnxruntime, "onnx.reference": _reference}
        prepare = lru_cache(maxsize=1)(known[name]() if name in known else _backend(name))
    except Exception as error:
        send(("raised", f"{type(error).__name__}: {error}"))
        return
    send(("done", None))
    with contextlib.suppress(EOFError):
        while True:
            send(_answer(prepare, *pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main(sys.argv[1])
