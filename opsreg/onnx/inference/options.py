"""The options of a session and of a run, and the providers."""

import ctypes
import enum
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import attrs

from opsreg.core import threads
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.locks import Lock
from opsreg.graph.runtime.session import parsed_device
from opsreg.onnx.inference.errors import Fail

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    """The first switches off every pass, and any other runs them all."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@attrs.define(kw_only=True)
class _Options:
    """What a session and a run both accept, with no effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = attrs.field(factory=dict, init=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise OpError(f"no configuration entry {key!r} was added")
        return self._entries[key]


@attrs.define
class SessionOptions(_Options):
    """The first two fields and profiling take effect. The rest tune ONNX Runtime's insides."""

    intra_op_num_threads: int = 0
    """0 is `opsreg.get_num_threads()`."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    free_dimensions: dict[str, int] = attrs.field(factory=dict, init=False)

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size


@attrs.define
class RunOptions(_Options):
    terminate: bool = False
    """Setting it, from any thread, ends the runs that were given these options."""
    only_execute_path_to_fetches: bool = False

    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._entry

    def require_going(self) -> None:
        if self.terminate:
            raise Fail("the run was ended, since its options say terminate")


def _has_gpu() -> bool:
    """CuPy is slow to import, and of no use without the driver."""
    try:
        if "cupy" not in sys.modules:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        parsed_device("cuda")
    except (OSError, OpError):
        return False
    return True


def get_available_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER] if _has_gpu() else [CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if _has_gpu() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """opsreg keeps no log. What it has to say comes as exceptions and Python's warnings."""


def chosen_providers(
    providers: Sequence[Any] | None, options: Sequence[Mapping[str, Any]] | None
) -> dict[str, dict[str, Any]]:
    """Those that are available, with their options, and the CPU last unless it was named."""
    if isinstance(providers, str):
        raise Mismatch("providers", "a list of names or (name, options) pairs", repr(providers))
    given = list(providers or ())
    if options and len(options) != len(given):
        raise Mismatch("provider_options", f"{len(given)}, one for each provider", len(options))
    chosen = {}
    for each, separate in zip(given, options or [{}] * len(given), strict=True):
        is_pair = isinstance(each, tuple | list) and len(each) == 2
        name, own = each if is_pair else (each, separate)
        if not isinstance(name, str) or not isinstance(own, Mapping):
            raise Mismatch("providers", "names or (name, options) pairs", repr(each))
        if name == CPU_PROVIDER:
            chosen[name] = dict(own)
        elif name == CUDA_PROVIDER and _has_gpu():
            chosen[name] = {"device_id": 0, **own}
        else:
            warnings.warn(f"the provider {name!r} is not available, so it is skipped", stacklevel=4)
    chosen.setdefault(CPU_PROVIDER, {})
    return chosen


class _ThreadCounts:
    """A run's count is its own. A BLAS has one for the process, and gets the least of them."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._running: dict[object, int] = {}
        self._idle_counts: list[int] = []

    def limited(self, count: int, run: Callable[[], Any]) -> Any:
        outer = threads.current.count
        try:
            threads.current.count = count
            with self._lock:
                self._idle_counts = self._idle_counts or [x.get_num_threads() for x in _blas()]
                self._running[run] = count
                self._apply()
            return run()
        finally:
            threads.current.count = outer
            with self._lock:
                self._running.pop(run, None)
                self._apply()

    def _apply(self) -> None:
        for library, idle in zip(_blas(), self._idle_counts, strict=False):
            library.set_num_threads(min(self._running.values(), default=idle))
            if hasattr(library, "clear_controlling_thread"):  # or no other thread could restore it
                library.clear_controlling_thread()
        if not self._running:
            self._idle_counts = []


@cache
def _blas() -> list[Any]:
    from threadpoolctl import ThreadpoolController  # only a session with its own count needs it

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


with_threads = _ThreadCounts().limited
