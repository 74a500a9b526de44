"""Runs one graph: optimised once for its inputs' ranks and dtypes, planned for their shapes."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import compress, repeat
from typing import Any

import numpy as np

from opsreg.core import buffers, limits
from opsreg.core.caches import Cache, remember
from opsreg.core.locks import Lock
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph, Map, SequenceSpec, Spec
from opsreg.graph.passes import optimized
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.plan import GraphPlan, Planner
from opsreg.graph.runtime.steps import Observer

CACHED_PLANS = 64
CACHED_STEPS = 2**15
"""A small graph keeps more plans, as many as have this many steps."""
CACHED_BYTES = 2**25
"""What the plans before the last two may hold, besides the weights."""
CACHED_PLANNERS = 8

profiler: ContextVar[Observer | None] = ContextVar("profiler", default=None)
"""Observes the runs in this context, those of bodies included."""
checkpoint: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint", default=None)
"""Is called before each graph, body and step in this context. It ends the run by raising."""


class Executor:
    """Takes feeds that fit the graph, in order. Its results may alias feeds and weights."""

    def __init__(self, graph: Graph, runtime: Runtime) -> None:
        self.graph = graph
        self._runtime = runtime
        self._planners: dict[Any, Planner] = {}
        most_plans = max(CACHED_PLANS, CACHED_STEPS // (len(graph.nodes) + 16))
        self._plans = Cache(most_plans, CACHED_BYTES)
        self._planning = Lock()

    def __call__(self, feeds: Sequence[Any], observer: Observer | None = None) -> list[Any]:
        if (check := checkpoint.get()) is not None:
            check()  # a Loop's body may have no nodes
        current = limits.current
        outer, current.limit = current.limit, self._runtime.max_tensor_bytes
        try:
            return self.plan(feeds).run(feeds, observer or profiler.get(), check)
        finally:
            current.limit = outer

    def plan(self, feeds: Sequence[Any]) -> GraphPlan:
        key = tuple([signature(feed) for feed in feeds])
        plan: GraphPlan | None = self._plans.entries.get(key)
        if plan is None:
            with self._planning:  # constants outlast the run, and so take none of its buffers
                if (plan := self._plans.entries.get(key)) is None:
                    plan = buffers.using(None, lambda: self._planner(feeds).plan_for(feeds))
                    if self._plans.add({key: plan}):
                        self._runtime.forget_calls()
        return plan

    def _planner(self, feeds: Sequence[Any]) -> Planner:
        specs = tuple(map(_general_spec, map(self.graph.specs.get, self.graph.inputs), feeds))
        on_host = tuple(compress(self.graph.inputs, map(isinstance, feeds, repeat(np.ndarray))))
        if (planner := self._planners.get((specs, on_host))) is None:
            planner = Planner(optimized(self.graph, specs, self._runtime), on_host, self._runtime)
            remember(self._planners, (specs, on_host), planner, CACHED_PLANNERS)
        return planner


def signature(value: Any) -> Any:
    if value is None or type(value) in (list, Map):
        return type(value)
    return value.shape, value.dtype, type(value)


def _general_spec(declared: Spec, feed: Any) -> Spec:
    """What holds for every feed of this rank and dtype."""
    if isinstance(feed, Map):
        return feed.spec
    if feed is None or isinstance(feed, list):
        return None if feed is None else SequenceSpec()
    if isinstance(declared, TensorSpec):
        return declared
    return TensorSpec((None,) * feed.ndim, feed.dtype)
