"""`Session`, which runs a graph."""

import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.buffers import BufferPool
from opsreg.core.caches import remember
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import CPU, Device, Runner
from opsreg.core.locks import Lock
from opsreg.core.opdef import as_names
from opsreg.core.services import service
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import common_device, is_cupy
from opsreg.dispatch.plan import SMALL_CALL
from opsreg.graph.ir import Graph, Node, Spec
from opsreg.graph.passes import PASSES
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES, Runtime
from opsreg.graph.runtime.executor import Executor, checkpoint, profiler
from opsreg.graph.runtime.feeds import PLAIN_DTYPES, arrays_in, checked_feeds, unshared
from opsreg.graph.runtime.placement import data_inputs, fits_device, moved, with_one_wait
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.profiles import Profile, Timing
from opsreg.graph.runtime.steps import Observer
from opsreg.graph.runtime.stretches import Shortcut

CACHED_EXECUTORS = 16
CHECKED_CALLS = 2048

Hook: TypeAlias = Callable[[Node, Sequence[Any], Sequence[Any]], object]


class Session:
    """Runs a graph, or the ONNX model at a path, from any number of threads.

    It runs on the device of its feeds, unless `device` ("cpu", "cuda" or "cuda:1") is given; then
    feeds are moved there. `optimize=False` switches off every pass, and `skip` those it names.
    A tensor of more than `max_tensor_bytes` is refused before it is allocated.
    """

    def __init__(
        self,
        graph: Graph | str | os.PathLike[str],
        *,
        device: str | None = None,
        optimize: bool = True,
        skip: Iterable[str] = (),
        max_tensor_bytes: int = MAX_TENSOR_BYTES,
    ) -> None:
        if not isinstance(max_tensor_bytes, int | float | np.number):
            raise Mismatch("max_tensor_bytes", "a number", type(max_tensor_bytes).__name__)
        if isinstance(graph, str | os.PathLike):
            graph = service("load")(graph, max_tensor_bytes=max_tensor_bytes)
        if not isinstance(graph, Graph):
            expected = "a path, or a Graph as opsreg.onnx.load gives"
            raise Mismatch("graph", expected, type(graph).__name__)
        skipped = as_names(skip)
        for name in set(skipped) - set(PASSES):
            actual = f"{name!r}.{suggestion(name, PASSES)}"
            raise Mismatch("skip", f"passes among {', '.join(PASSES)}", actual)
        self.graph = graph
        self._options: dict[str, Any] = {
            "device": device,
            "optimize": optimize,
            "skip": skipped,
            "max_tensor_bytes": max_tensor_bytes,
        }
        self._device = None if device is None else parsed_device(device)
        passes = tuple(name for name in PASSES if optimize and name not in skipped)
        sizes_vary = not all(_is_fixed(graph.specs[name]) for name in graph.inputs)
        # A large weight needs the compiler anyway, and small steps in NumPy would split programs.
        is_large = optimize and any(x.size > SMALL_CALL for x in graph.constants.values())
        runtime = Runtime(CPU, graph.registry, max_tensor_bytes, passes, sizes_vary or is_large)
        self._runtimes = {CPU: runtime}
        self._executors: dict[Any, Executor] = {}
        self._checked: dict[Any, tuple[Executor, weakref.ref[GraphPlan]]] = {}
        """For calls that have passed every check, by `_call_key`."""
        self._buffers = BufferPool()
        self._lock = Lock()

    def run(
        self,
        feeds: Mapping[str, Any] | None = None,
        fetch: Iterable[str] | None = None,
        *,
        override: Mapping[str, Any] | None = None,
        hook: Hook | None = None,
    ) -> dict[str, Any]:
        """The graph's outputs by name, or the values named in `fetch`.

        `override` replaces any values by name. `hook(node, inputs, outputs)` is called after each
        node; so that it sees them all, that run is not optimised.
        """
        if hook is None:
            key = None if override is not None else _call_key(feeds, fetch)
            if (checked := self._checked.get(key)) and (plan := checked[1]()):
                return self._results(checked[0], plan.shortcut, feeds, None)
            return self._run(feeds, fetch, override, None, key)

        def observe(node: Node, launch: Runner, inputs: Sequence[Any]) -> Sequence[Any]:
            outputs = launch(inputs, None)
            hook(node, inputs, outputs)
            return outputs

        return self._run(feeds, fetch, override, observe)

    def profile(
        self, feeds: Mapping[str, Any] | None = None, fetch: Iterable[str] | None = None
    ) -> list[Timing]:
        """Run once, and time each node that is left after optimisation, in bodies too."""
        context, profile = copy_context(), Profile()
        context.run(profiler.set, profile)
        context.run(self.run, feeds, fetch)
        return profile.timings()

    def _run(
        self,
        feeds: Mapping[str, Any] | None,
        fetch: Iterable[str] | None,
        override: Mapping[str, Any] | None,
        observer: Observer | None,
        key: Any = None,
    ) -> dict[str, Any]:
        """A later call with the same `key` need not be checked."""
        given = self._given(_by_name("feeds", feeds), _by_name("override", override))
        fetched = self.graph.outputs if fetch is None else as_names(fetch)
        self.graph.require(fetched)
        device = self._device or self._device_of(given)
        executor = self._executor(tuple(sorted(given)), fetched, device, observer is None)
        # Only a run of part of the graph may leave out an input.
        needed = self.graph.inputs if fetch is None and not override else executor.graph.inputs
        if missing := [n for n in needed if n not in given and n not in self.graph.defaults]:
            raise OpError(f"missing feed: {', '.join(map(repr, missing))}", argument=missing[0])
        if device is not CPU or self._device:
            data = self._data
            given = {name: moved(x, device if name in data else CPU) for name, x in given.items()}
        if device is not CPU:
            with device.xp.cuda.Device(device.index):
                run = partial(self._results, executor, None, given, observer)
                results = run() if observer or self._has_loops else with_one_wait(run)
            return {name: moved(y, device) for name, y in results.items()}
        results = self._results(executor, None, given, observer)
        if key is not None:
            plan = executor.plan([given[name] for name in executor.graph.inputs])
            remember(self._checked, key, (executor, weakref.ref(plan)), CHECKED_CALLS)
        return results

    def _results(
        self, executor: Executor, shortcut: Shortcut | None, given: Any, observer: Observer | None
    ) -> dict[str, Any]:
        graph = executor.graph
        values = [given[name] for name in graph.inputs]
        results = None
        if shortcut and not (self._buffers.idle or profiler.get()) and checkpoint.get() is None:
            results = shortcut(values)
        results = results or self._buffers.run(_unshared_results, executor, values, observer)
        return dict(zip(graph.outputs, results, strict=True))

    def _given(self, feeds: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
        graph = self.graph
        for name in feeds.keys() - graph.inputs:
            hint = suggestion(name, graph.inputs)
            hint = " Use override= for any other value." if name in graph.specs else hint
            raise OpError(f"surplus feed {name!r}: it is not an input of the graph.{hint}")
        graph.require(override)
        for name in graph.pinned.intersection(override):
            raise OpError(f"cannot override {name!r}: its contents decided the graph's structure")
        return checked_feeds({**feeds, **override}, graph.specs)

    @cached_property
    def _data(self) -> set[str]:
        return data_inputs(self.graph)

    @cached_property
    def _has_loops(self) -> bool:
        """Such a graph might never end, if it went on past a bad index."""
        return any(node.op.name == "Loop" for each in self.graph.nested() for node in each.nodes)

    def _device_of(self, given: Mapping[str, Any]) -> Device:
        """Strings and shapes may be NumPy arrays beside CuPy ones. Other data may not."""
        if not any(map(is_cupy, arrays_in(given.values()))):
            return CPU
        arrays = [
            (name, array)
            for name, value in given.items()
            for array in arrays_in([value])
            if is_cupy(array) or (name in self._data and fits_device(array.dtype))
        ]
        return common_device("Session", arrays)

    def _executor(
        self, given: tuple[str, ...], fetched: tuple[str, ...], device: Device, optimize: bool
    ) -> Executor:
        key = (given, fetched, device, optimize)
        if (executor := self._executors.get(key)) is not None:
            return executor
        with self._lock:
            if device not in self._runtimes:
                self._runtimes[device] = attrs.evolve(self._runtimes[CPU], device=device)
            runtime = self._runtimes[device]
            executor = self._executors.get(key) or Executor(
                self.graph.between(given, fetched),
                runtime if optimize else attrs.evolve(runtime, passes=()),
            )
            remember(self._executors, key, executor, CACHED_EXECUTORS)
            self._checked.clear()  # or it could keep more executors alive
        return executor

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Session, **self._options), (self.graph,)


def _call_key(feeds: Any, fetch: Any) -> Any:
    """All that a call's checks depend on. None unless each feed is a plain NumPy array."""
    are_names = fetch is None or (type(fetch) in (list, tuple) and {*map(type, fetch)} == {str})
    if type(feeds) is not dict or not are_names:
        return None
    key: list[Any] = [fetch and tuple(fetch)]
    for name, x in feeds.items():
        if type(x) is not np.ndarray or x.dtype not in PLAIN_DTYPES:
            return None
        key.append((name, x.shape, x.dtype))
    return tuple(key)


def _unshared_results(executor: Executor, feeds: list[Any], observer: Observer | None) -> list[Any]:
    return unshared(executor(feeds, observer), feeds)


def _is_fixed(spec: Spec) -> bool:
    return isinstance(spec, TensorSpec) and spec.size is not None


def _by_name(argument: str, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise Mismatch(argument, "a dict of arrays by name", type(given).__name__)
    return given or {}


def parsed_device(text: str) -> Device:
    if text == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", str(text))
    if match is None:
        raise Mismatch("device", "'cpu', 'cuda' or 'cuda:N'", repr(text))
    device = Device("cuda", int(match[1] or 0))
    if device.index >= (count := device.xp.cuda.runtime.getDeviceCount()):
        raise Mismatch("device", f"one of this machine's {count} GPUs", repr(text))
    return device
