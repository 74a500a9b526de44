"""Other ONNX runtimes, each as a function from a serialized model to a function that runs it."""

import contextlib
import copy
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx

from opsreg.core.dtypes import as_dtype
from opsreg.core.errors import OpError

Run: TypeAlias = Callable[[dict[str, Any]], list[Any]]
Prepare: TypeAlias = Callable[[bytes], Run]

KNOWN_RUNTIMES = ("onnxruntime", "onnx.reference")
_DECLINED = re.compile(
    r"NOT_IMPLEMENTED|under development|[Ss]upport|was false|must be \d|requires"
)
"""How ONNX Runtime words the limits that its kernels check for."""


def load_backend(name: str, *, for_diff: bool = False) -> Prepare:
    """One of the known runtimes, or a module with onnx's Backend interface."""
    if name in KNOWN_RUNTIMES:
        return _onnxruntime(for_diff) if name == "onnxruntime" else _reference
    backend = pkgutil.resolve_name(name)
    if not hasattr(backend, "prepare"):
        raise TypeError("it has no `prepare`, as onnx's Backend interface does")
    return partial(_of_backend, backend)


@contextlib.contextmanager
def _limits_declined() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _DECLINED.search(str(error)):
            raise NotImplementedError(error) from error
        raise


def _onnxruntime(for_diff: bool) -> Prepare:
    """For `diff` it runs each node as it is written, and tries the narrow dtypes too."""
    try:
        import onnxruntime
    except ImportError as error:
        message = "comparing with ONNX Runtime needs it installed: pip install onnxruntime"
        raise OpError(message) from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # or each model would start a pool of its own
    if for_diff:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    @_limits_declined()
    def run(session: Any, feeds: dict[str, Any]) -> list[Any]:
        outputs = zip(session.run(None, feeds), session.get_outputs(), strict=True)
        # It gives this one type as raw bytes.
        return [
            x.view(as_dtype("float8_e4m3fn")) if y.type == "tensor(float8e4m3fn)" else _as_value(x)
            for x, y in outputs
        ]

    @_limits_declined()
    def prepare(model: bytes) -> Run:
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        types = [each.type for each in (*session.get_inputs(), *session.get_outputs())]
        if not for_diff and any(re.search(r"bfloat|float[468]e|int[24]\b", each) for each in types):
            raise NotImplementedError("its Python interface has no such dtype")
        return partial(run, session)

    return prepare


def _reference(serialized: bytes) -> Run:
    from onnx.reference import ReferenceEvaluator

    model = onnx.load_from_string(serialized)
    if any(node.op_type == "Optional" for node in model.graph.node):
        raise OpError("it gives an optional in the same form as a sequence")

    def run(feeds: dict[str, Any]) -> list[Any]:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            # Some of its operators write to their inputs.
            return list(map(_as_value, ReferenceEvaluator(model).run(None, copy.deepcopy(feeds))))

    return run


def _of_backend(backend: Any, serialized: bytes) -> Run:
    model = onnx.load_from_string(serialized)
    if hasattr(backend, "is_compatible") and not backend.is_compatible(model):
        raise NotImplementedError("is_compatible is false")
    prepared = backend.prepare(model, "CPU")

    def run(feeds: dict[str, Any]) -> list[Any]:
        results = prepared.run([feeds[each.name] for each in model.graph.input])
        arrays = map(np.asarray, results.values() if isinstance(results, dict) else results)
        return list(map(_as_value, arrays))

    return run


def _as_value(output: Any) -> Any:
    if isinstance(output, dict):
        return output
    if output is None or isinstance(output, list):
        return output and list(map(_as_value, output))
    array = np.asarray(output)
    return array.astype(object) if array.dtype.kind == "U" else array
