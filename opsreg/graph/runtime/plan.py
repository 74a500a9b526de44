"""The kernels to launch for one signature of a graph's inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core import buffers
from opsreg.core.attributes import ExactKey
from opsreg.core.caches import SMALL_BYTES, Summarised
from opsreg.core.draws import may_draw
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, PORTABLE, Device, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL
from opsreg.core.spec import TensorSpec, shared_spec
from opsreg.dispatch.arrays import is_cupy
from opsreg.dispatch.plan import SMALL_CALL
from opsreg.graph.ir import ABSENT, Graph, Node, at_node, frozen
from opsreg.graph.keys import Key
from opsreg.graph.runtime.context import Bound, Runtime, contents_key, operands_key
from opsreg.graph.runtime.placement import stand_in
from opsreg.graph.runtime.steps import Observer, Step, run_steps
from opsreg.graph.runtime.stretches import Shortcut, Stretch, in_stretches
from opsreg.graph.runtime.tasks import Task, gatherer, placing

FOLDED_ELEMENTS = 1024
"""The largest value that a plan computes beforehand and keeps."""
RUNS_BEFORE_RECORDING = 3
"""Recording costs what Python's share of several runs does, so a passing size is not worth it."""


@attrs.define(eq=False)
class GraphPlan(Summarised):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[Any, Any]
    steps: list[Step]
    runtime: Runtime
    repeats: dict[Any, Any] = attrs.field(factory=dict, init=False)
    """Its programs as the body of a loop, by layout."""
    _runs: int = attrs.field(default=0, init=False)
    recorded: list[Step] | None = attrs.field(default=None, init=False)
    """The steps, with native calls in place of some."""
    shortcut: Shortcut | None = attrs.field(default=None, init=False)

    def holders(self) -> Iterable[Any]:
        large = [x for x in self.constants.values() if x is not None and x.nbytes > SMALL_BYTES]
        launches = {id(step.launch): step.launch for step in self.steps}
        return *launches.values(), *large, self.repeats, self.recorded

    def run(
        self,
        feeds: Sequence[Any],
        observer: Observer | None = None,
        check: Callable[[], None] | None = None,
    ) -> list[Any]:
        """`check` is called before each step, and ends the run by raising."""
        values = self.constants.copy()
        values.update(zip(self.inputs, feeds, strict=True))
        steps: Iterable[Step] = self.steps
        if observer is None and not buffers.recorder():
            steps = self._until_recorded(values) if self.recorded is None else self.recorded
        run_steps(steps if check is None else _checking(steps, check), values, observer)
        return [values[name] for name in self.outputs]

    def _until_recorded(self, values: dict[Any, Any]) -> Iterable[Step]:
        self._runs += 1
        if self._runs <= RUNS_BEFORE_RECORDING:
            return self.steps
        if self.may_record(values.values()):
            return self._recording(values)
        self.recorded = self.steps
        return self.steps

    def may_record(self, operands: Iterable[Any]) -> bool:
        """Whether it is optimised, and likely to have compiled kernels."""
        runtime = self.runtime
        if runtime.device is not CPU or runtime.kernel == PORTABLE or not runtime.passes:
            return False
        is_large = any(getattr(x, "size", 0) > SMALL_CALL for x in operands)
        return is_large or runtime.compiles_small or runtime.kernel is not None

    def _recording(self, values: dict[Any, Any]) -> Iterator[Step]:
        steps = []
        for step in in_stretches(
            self.steps, self.constants, values, self.runtime.registry or GLOBAL
        ):
            steps.append(step)
            yield step
        if len(steps) == 1 and isinstance(steps[0].launch, Stretch):
            self.shortcut = steps[0].launch.shortcut(self.inputs, self.outputs)
        self.recorded = steps


def _checking(steps: Iterable[Step], check: Callable[[], None]) -> Iterator[Step]:
    for step in steps:
        check()
        yield step


class _Pending(NamedTuple):
    task: Task
    launch: Runner
    device: Device
    keys: tuple[Any, ...]
    """Its inputs: names, or (name, device) for the device's copy of a constant."""


class Planner:
    """Follows shapes through a graph, as far as they do not depend on data.

    It remembers its last plan, and looks again only at the nodes that new shapes reach.
    """

    def __init__(self, graph: Graph, tasks: Sequence[Task], runtime: Runtime) -> None:
        self.graph, self.tasks, self.runtime = graph, tasks, runtime
        self.folds = "fold_constants" in runtime.passes
        self._forget()

    def _forget(self) -> None:
        self.known: dict[str, Any] = {ABSENT: None, **self.graph.constants}
        """An array where the contents are known, a TensorSpec where only the shape is."""
        self.on_host: dict[str, bool] = {}
        """On a GPU, the side that each feed and each planned result is on."""
        self.pending: list[_Pending | None] = [None] * len(self.tasks)
        """None for a task that is folded."""
        self.last: GraphPlan | None = None
        self.places: dict[int, int] = {}
        """Where in the last plan each task's step is."""

    def plan_for(self, feeds: Sequence[Any], fixed: Collection[str] = ()) -> GraphPlan:
        """The inputs in `fixed` will be these very arrays in each run of the plan."""
        # An error, or a fork, may have cut the last plan short.
        last, self.last = self.last, None
        if last is None:
            self._forget()
        self.last = self._replanned(feeds, fixed, last)
        return self.last

    def _replanned(
        self, feeds: Sequence[Any], fixed: Collection[str], last: GraphPlan | None
    ) -> GraphPlan:
        changed: set[str] = set()
        for name, feed in zip(self.graph.inputs, feeds, strict=True):
            if name in fixed:
                self._learn(name, feed, changed)
            elif hasattr(feed, "shape"):
                self._learn(name, shared_spec(feed.shape, feed.dtype), changed)
                self.on_host[name] = not is_cupy(feed)
        if last is None:
            self.pending = [self._visited(task, changed) for task in self.tasks]
            return self._plan()
        were_folded = [pending is None for pending in self.pending]
        visited = self._revisited(changed)
        is_alike = were_folded == [pending is None for pending in self.pending]
        return self._patched(last, visited, changed) if is_alike else self._plan()

    def _visited(self, task: Task, changed: set[str]) -> _Pending | None:
        try:
            pending, outputs = self._add(task)
        except OpError as error:
            raise at_node(task.node.name, error) from None
        for name, output in zip_longest(task.node.outputs, outputs):
            self._learn(name, output, changed)
        return pending

    def _revisited(self, changed: set[str]) -> list[int]:
        """The tasks that the changes reach. Layers repeat, so most copy an earlier task."""
        known, visited = self.known, []
        has_two_sides = self.runtime.device is not CPU
        firsts: dict[Any, int] = {}
        for number, (task, varying, forms) in enumerate(self._forms):
            if changed.isdisjoint(varying):
                continue
            visited.append(number)
            was_folded = self.pending[number] is None
            key: Any = forms[was_folded], *map(id, map(known.get, varying))
            if has_two_sides:
                key += tuple(map(self.on_host.get, varying))
            if (first := firsts.get(key)) is None:
                pending = self.pending[number] = self._visited(task, changed)
                if known.keys() >= {*task.node.outputs} and (was_folded or pending):
                    firsts[key] = number
                continue
            like = self.pending[first]
            self.pending[number] = like and self._later(task, like.launch, like.device)
            for name, twin in zip(task.node.outputs, self.tasks[first].node.outputs, strict=True):
                if has_two_sides and twin in self.on_host:
                    self.on_host[name] = self.on_host[twin]
                if known.get(name) is not known[twin]:
                    known[name] = known[twin]
                    changed.add(name)
        return visited

    @cached_property
    def _forms(self) -> list[tuple[Task, list[str], list[int]]]:
        """Each task, its inputs that are no constants, and two numbers that like tasks share.

        The first goes by its constants' shapes, which choose a kernel. The second goes by the
        constants themselves, which folding reads.
        """
        numbers: dict[Any, int] = {}
        constants, found = self.graph.constants, []
        for task in self.tasks:
            node, given = task.node, [constants.get(name) for name in task.node.inputs]
            absent = tuple(name == ABSENT for name in node.inputs + node.outputs)
            call = node.op, task.device, ExactKey(node.attributes.values()), absent
            keys = [operands_key(given, task.hosts), tuple(map(id, given))]
            is_plain = isinstance(node.op, OpDef)
            forms = [
                numbers.setdefault((call, x) if is_plain else node, len(numbers)) for x in keys
            ]
            found.append((task, [name for name in node.inputs if name not in constants], forms))
        return found

    def _learn(self, name: str, value: Any, changed: set[str]) -> None:
        """None stands for nothing known."""
        old = self.known.get(name)
        if old is value or (type(old) is type(value) and _key(old) == _key(value)):
            return
        changed.add(name)
        if value is None:
            del self.known[name]
        else:
            self.known[name] = value

    def _add(self, task: Task) -> tuple[_Pending | None, Sequence[Any]]:
        """Its step, and what is known of its outputs."""
        node = task.node
        operands = self._operands(task)
        if operands is None or not isinstance(node.op, OpDef):
            known = node.op.infer(()) if isinstance(node.op, Key) else ()
            return self._later(task, task.launch, task.device), known
        if task.reads_only_shapes:
            operands = [x if x is None else stand_in(x) for x in operands]
        if self.folds and (results := self._folded(node, node.op, operands)) is not None:
            return None, results
        bound = self.runtime.bind(node.op, operands, node.attributes, task.device)
        if bound.is_static and self.runtime.device is not CPU:
            self.on_host.update(dict.fromkeys(node.outputs, bound.device is CPU))
        pending = self._later(task, self._launcher(task, bound), bound.device)
        return pending, bound.outputs if bound.is_static else ()

    def _operands(self, task: Task) -> Sequence[Any] | None:
        try:
            operands = task.gather(self.known)
        except KeyError:
            return None
        for position in task.hosts:
            if type(operands[position]) is not np.ndarray:
                return None
        return operands

    def _folded(self, node: Node, op: OpDef, operands: Sequence[Any]) -> Sequence[Array] | None:
        if may_draw(op) or TensorSpec in map(type, operands):
            return None
        bound = self.runtime.bind(op, operands, node.attributes, CPU, folding=True)
        if any((spec.size or 0) > FOLDED_ELEMENTS for spec in bound.outputs):
            return None
        return list(map(frozen, bound.launch(operands, None)))

    def _launcher(self, task: Task, bound: Bound) -> Runner:
        if self.runtime.device is CPU:
            return bound.launch
        if task.reads_only_shapes:
            return task.launch
        inputs = (name for i, name in enumerate(task.node.inputs) if i not in task.hosts)
        on_host = bound.device is CPU
        in_place = all(self.on_host.get(name, on_host) == on_host for name in inputs)
        return bound.launch if in_place else placing(bound, task.hosts)

    def _later(self, task: Task, launch: Runner, device: Device) -> _Pending:
        keys: tuple[Any, ...] = task.node.inputs
        if device is not CPU:
            keys = tuple(
                (name, device)
                if i not in task.hosts and type(self.known.get(name)) is np.ndarray
                else name
                for i, name in enumerate(keys)
            )
        return _Pending(task, launch, device, keys)

    def _plan(self) -> GraphPlan:
        """Walks backwards, so that the first sight of a value is its last use."""
        live: set[Any] = set(self.graph.outputs)
        steps = {}
        for number, pending in reversed(list(enumerate(self.pending))):
            if pending is None or live.isdisjoint(pending.task.node.outputs):
                continue  # it is folded, or only its shape was needed
            task, launch, _, keys = pending
            node = task.node
            last_uses = [key for key in dict.fromkeys(keys + node.outputs) if key not in live]
            live.update(keys)
            gather = task.gather if keys is node.inputs else gatherer(keys)
            steps[number] = Step(node, launch, gather, node.outputs, last_uses)
        constants: dict[Any, Any] = {ABSENT: None}
        for key in live:
            if isinstance(key, tuple):
                constants[key] = self.runtime.uploaded(self.known[key[0]])
            elif type(self.known.get(key)) is np.ndarray:
                constants[key] = self.known[key]
        self.places = {number: place for place, number in enumerate(reversed(steps))}
        ordered = [*steps.values()][::-1]
        return GraphPlan(self.graph.inputs, self.graph.outputs, constants, ordered, self.runtime)

    def _patched(self, last: GraphPlan, visited: Sequence[int], changed: set[str]) -> GraphPlan:
        """The last plan's steps, with other kernels and constants."""
        steps = last.steps.copy()
        for number in visited:
            if (pending := self.pending[number]) and (place := self.places.get(number)) is not None:
                node, _, gather, outputs, last_uses = steps[place]
                steps[place] = Step(node, pending.launch, gather, outputs, last_uses)
        news: dict[Any, Any] = {n: self.known[n] for n in changed if n in last.constants}
        if (device := self.runtime.device) is not CPU:
            uploads = (name for name in changed if (name, device) in last.constants)
            news |= {(name, device): self.runtime.uploaded(self.known[name]) for name in uploads}
        return GraphPlan(last.inputs, last.outputs, last.constants | news, steps, self.runtime)


def _key(known: Any) -> Any:
    """Equal for equal specs, and for equal arrays."""
    return (known.shape, known.dtype, contents_key(known)) if type(known) is np.ndarray else known
