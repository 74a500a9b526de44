"""The process in which an ONNX runtime runs, so that its crash or hang ends only one case.

It reads pickled requests from its standard input, and answers each with a word and a value.
"""

import contextlib
import os
import pickle
import sys
import unittest
import warnings
from functools import lru_cache
from typing import Any

from opsreg.conformance.peers.backends import Prepare, load_backend


def _answer(prepare: Prepare, model: bytes, feeds: dict[str, Any]) -> tuple[str, Any]:
    try:
        return "done", prepare(model)(feeds)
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
        prepare = lru_cache(maxsize=1)(load_backend(name))
    except Exception as error:
        send(("raised", f"{type(error).__name__}: {error}"))
        return
    send(("done", None))
    with contextlib.suppress(EOFError):
        while True:
            send(_answer(prepare, *pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main(sys.argv[1])
