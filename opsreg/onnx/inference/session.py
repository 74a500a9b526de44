"""`InferenceSession`."""

import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import CPU
from opsreg.core.threads import MOST_THREADS
from opsreg.graph.ir import Graph, OptionalSpec
from opsreg.graph.runtime.executor import checkpoint, profiler
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.profiles import Profile
from opsreg.graph.runtime.session import Session
from opsreg.onnx.inference import errors
from opsreg.onnx.inference.binding import IOBinding, OrtValue
from opsreg.onnx.inference.descriptions import ModelMetadata, NodeArg, node_arg
from opsreg.onnx.inference.options import (
    CUDA_PROVIDER,
    RunOptions,
    SessionOptions,
    chosen_providers,
    with_threads,
)
from opsreg.onnx.loading import Model, graph_of, read_source
from opsreg.onnx.package import onnx

MOST_EVENTS = 10**6


class InferenceSession:
    """Runs an ONNX model through onnxruntime's interface. Its errors are `OpError`s.

    Packages read `_model_path`, `_providers` and the like, so these have onnxruntime's names.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Other keywords, such as `disabled_optimizers`, name ONNX Runtime's insides."""
        self._sess_options = options = SessionOptions() if sess_options is None else sess_options
        self._threads = _thread_count(options)
        self._optimize = int(options.graph_optimization_level) != 0
        if options.optimized_model_filepath:
            warnings.warn("optimized_model_filepath is ignored: no file is written", stacklevel=2)
        self._events: list[dict[str, Any]] | None = [] if options.enable_profiling else None
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        model, graph = _loaded(path_or_bytes, getattr(options, "free_dimensions", {}))
        self._graph = graph
        specs = graph.specs
        listed = [node_arg(x, specs[x.name]) for x in model.graph.input if x.name in graph.inputs]
        self._inputs = [each for each in listed if each.name not in graph.defaults]
        self._initializers = [each for each in listed if each.name in graph.defaults]
        self._outputs = [node_arg(y, specs[y.name]) for y in model.graph.output]
        self._metadata = ModelMetadata(model)
        optional = (x.name for x in self._inputs if isinstance(specs[x.name], OptionalSpec))
        self._unless_fed = dict.fromkeys(optional)
        self._scalars = [x.name for x in listed if getattr(specs[x.name], "shape", None) == ()]
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """The first that is available runs the model."""
        chosen = chosen_providers(providers, provider_options)
        name, options = next(iter(chosen.items()))
        device = f"cuda:{options['device_id']}" if name == CUDA_PROVIDER else "cpu"
        self._session = Session(self._graph, device=device, optimize=self._optimize)
        self._providers = list(chosen)
        self._provider_options = {
            name: {key: str(value) for key, value in own.items()} for name, own in chosen.items()
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays."""
        results = self._run(output_names, input_feed, run_options)
        return [moved(y, CPU) for y in results] if CUDA_PROVIDER in self._providers else results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(outputs, user_data, error_text)`."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                outputs, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # nobody else is there to catch it
                outputs, failure = [], str(error) or repr(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding.places:
            raise OpError("no output is bound")
        iobinding.deliver(self._run(list(iobinding.places), iobinding.inputs, run_options))

    def _run(
        self, names: Sequence[str] | None, given: Mapping[str, Any], options: RunOptions | None
    ) -> list[Any]:
        if options is not None:
            options.require_going()
        try:
            wanted, feeds = self._wanted(names), self._feeds(given)
            chosen = None if wanted == self._graph.outputs else wanted
            run = partial(self._session.run, feeds, chosen)
            if options is not None or self._events is not None:
                run = partial(copy_context().run, self._watched, run, options)
            results = with_threads(self._threads, run) if self._threads else run()
            return [results[name] for name in wanted]
        except errors.Fail:
            raise
        except OpError as error:
            kind = errors.NodeFailure if str(error).startswith("node ") else errors.InvalidArgument
            raise errors.recast(kind, error) from None

    def _wanted(self, names: Sequence[str] | None) -> tuple[str, ...]:
        outputs = self._graph.outputs
        if names is None:
            return outputs
        if isinstance(names, str):
            raise Mismatch("output_names", "a list of names, or None", repr(names))
        wanted = tuple(names)
        for name in wanted:
            if name not in outputs:
                raise OpError(f"the model has no output named {name!r}.{suggestion(name, outputs)}")
        return wanted or outputs

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """As in onnxruntime, None is no feed, and a scalar may have the shape (1,)."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise Mismatch("input_feed", "a dict of arrays by name", type(given).__name__)
        feeds: dict[str, Any] = self._unless_fed | {
            name: x.array if isinstance(x, OrtValue) else x
            for name, x in given.items()
            if x is not None
        }
        for name in self._scalars:
            if getattr(feeds.get(name), "shape", None) == (1,):
                feeds[name] = feeds[name].reshape(())
        return feeds

    def _watched(self, run: Callable[[], Any], options: RunOptions | None) -> Any:
        """Sets context variables, and so runs in a copy of the caller's context."""
        events = self._events
        profile = None if events is None else Profile()
        checkpoint.set(options.require_going if options else None)
        profiler.set(profile)
        results = run()
        if events is not None and profile and len(events) < MOST_EVENTS:
            events += _trace_events(profile)
        return results

    def end_profiling(self) -> str:
        """Write the runs so far as a Chrome trace. Gives its path, or "" if profiling is off."""
        if self._events is None:
            return ""
        stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        path = f"{self._sess_options.profile_file_prefix}_{stamp}.json"
        Path(path).write_text(json.dumps(self._events), "utf-8")
        self._events = None
        return path

    def get_inputs(self) -> list[NodeArg]:
        """Those that have no stored value."""
        return list(self._inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._initializers)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(own) for name, own in self._provider_options.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """There is nothing to switch: a run that fails is never tried on another provider."""

    enable_fallback = disable_fallback


def _loaded(source: Model, sizes: Mapping[str, int]) -> tuple[onnx.ModelProto, Graph]:
    kind: type[OpError]
    try:
        model, path = read_source(source)
    except OpError as error:
        is_missing = isinstance(source, str | os.PathLike) and not Path(source).exists()
        kind = errors.NoSuchFile if is_missing else errors.InvalidProtobuf
        raise errors.recast(kind, error) from None
    model = _with_fixed_dimensions(model, sizes) if sizes else model
    try:
        return model, graph_of(model, path)
    except OpError as error:
        kind = errors.Unsupported if error.constraint == "operator" else errors.BadModel
        raise errors.recast(kind, error) from None


def _trace_events(profile: Profile) -> Iterator[dict[str, Any]]:
    """Those of a run that has just ended, laid end to end, in microseconds."""
    timings = profile.timings()
    start = time.time() - sum(each.seconds for each in timings)
    for node, op, seconds in timings:
        event = {"cat": "Node", "name": f"{node}_kernel_time", "ph": "X", "args": {"op_name": op}}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        yield event | place | {"ts": round(start * 1e6), "dur": round(seconds * 1e6)}
        start += seconds


def _thread_count(options: SessionOptions) -> int:
    if not hasattr(options, "intra_op_num_threads"):
        raise Mismatch("sess_options", "SessionOptions", type(options).__name__)
    attribute = Attribute("intra_op_num_threads", "int", range=f"[0, {MOST_THREADS}]")
    return int(attribute.convert(options.intra_op_num_threads))


def _with_fixed_dimensions(model: onnx.ModelProto, sizes: Mapping[str, int]) -> onnx.ModelProto:
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for value in fixed.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return fixed
