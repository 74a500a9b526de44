"""The process in which an ONNX runtime runs, so that its crash or hang ends only one case."""

import os
import unittest
import warnings
from functools import lru_cache
from multiprocessing.connection import Connection

from opsreg.conformance.peers.backends import load_backend


def serve(runtime: str, pipe: Connection) -> None:
    """Answers each model and its feeds with the outputs, or with an exception to raise."""
    for stream in (1, 2):  # what the runtime prints must not land in the report
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    warnings.simplefilter("ignore")
    try:
        prepare = lru_cache(maxsize=1)(load_backend(runtime))
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))
        return
    pipe.send(None)
    while True:
        model, feeds = pipe.recv()
        try:
            pipe.send(prepare(model)(feeds))
        except (NotImplementedError, unittest.SkipTest) as error:
            pipe.send(NotImplementedError(str(error)))
        except Exception as error:  # the runtime's own class may not survive pickling
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))
