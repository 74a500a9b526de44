"""The kernels to launch for one signature of a graph's inputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat, zip_longest
from operator import attrgetter, not_
from types import NoneType
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core import buffers
from opsreg.core.any_size import Unrecordable, applied, current, effect, refuse_recording
from opsreg.core.attributes import ExactKey
from opsreg.core.caches import SMALL_BYTES, Summarised
from opsreg.core.draws import may_draw
from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.kernel import CPU, PORTABLE, Runner
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL
from opsreg.core.spec import TensorSpec, shared_spec
from opsreg.core.weights import hold_once
from opsreg.dispatch.plan import SMALL_CALL
from opsreg.graph.ir import ABSENT, Graph, Key, at_node, frozen
from opsreg.graph.runtime.context import (
    Bound,
    Runtime,
    are_known,
    checked,
    contents_key,
    operands_key,
)
from opsreg.graph.runtime.placement import host_nodes, stand_in
from opsreg.graph.runtime.rehearsal import FEWEST_STEPS, compiling_ahead
from opsreg.graph.runtime.steps import Observer, Step, Task, gatherer, placing, run_steps
from opsreg.graph.runtime.stretches import Shortcut, Stretch, in_stretches, is_own

FOLDED_ELEMENTS = 1024
"""The largest value that a plan computes beforehand and keeps."""
COPIED_BYTES = 2**27
"""A graph with more weights than this holds its float matrices once."""
UNPLANNED_ELEMENTS = 2**23
"""A call without a plan frees no value until it ends, so all of them together must fit in this."""
RUNS_BEFORE_RECORDING = 3
"""Recording costs what Python's share of several runs does, so a passing size is not worth it."""


@attrs.define(eq=False)
class GraphPlan(Summarised):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[Any, Any]
    steps: list[Step]
    runtime: Runtime
    first_specs: Mapping[str, Any] | None = None
    """What is known of each value, if it is a graph's first plan and has not run."""
    repeats: dict[Any, Any] = attrs.field(factory=dict, init=False)
    """Its programs as the body of a loop, by layout."""
    _runs: int = attrs.field(default=0, init=False)
    recorded: list[Step] | None = attrs.field(default=None, init=False)
    """The steps, with native calls in place of some."""
    shortcut: Shortcut | None = attrs.field(default=None, init=False)

    def holders(self) -> Iterable[Any]:
        large = [x for x in self.constants.values() if x is not None and x.nbytes > SMALL_BYTES]
        return *map(attrgetter("launch"), self.steps), *large, self.repeats, self.recorded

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
        specs, self.first_specs = self.first_specs, None
        if specs and self.may_record(values.values()):
            return compiling_ahead(self.steps, values, specs, self.runtime.registry or GLOBAL)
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
        if memory := buffers.current.buffers:
            memory.release()  # arenas take their place
        steps = []
        for step in in_stretches(self.steps, self.constants, values, self.runtime.registry):
            steps.append(step)
            yield step
        if len(steps) == 1 and isinstance(steps[0].launch, Stretch):
            self.shortcut = steps[0].launch.shortcut(self.inputs, self.outputs)
        self.recorded = steps


def _checking(steps: Iterable[Step], check: Callable[[], None]) -> Iterator[Step]:
    for step in steps:
        check()
        yield step


class _Layout(NamedTuple):
    """What a plan has besides its kernels, and keeps while the same tasks are folded."""

    numbers: Sequence[int]
    """Those of the tasks that run."""
    columns: Sequence[Sequence[Any]]
    """The fields of their steps, without the kernels."""
    constants: dict[Any, Any]
    """The graph's own. The key of a GPU's copy is its name in a tuple."""
    derived: list[Any]
    """The keys of the constants that each plan has anew."""


class _Twins:
    """The tasks that others copied in a walk, and what must hold for those to copy them again."""

    def __init__(self, rows: Sequence[Any], leaders: Mapping[int, int], changed: set[str]) -> None:
        self.leaders = [leaders.get(number, number) for number in range(len(rows))]
        self.sources: dict[str, str] = {}
        """The leader's value that each output of a twin copies."""
        self.rows, read = [], set[tuple[str, str]]()
        for number, leader in leaders.items():
            _, inputs, varying, outputs, forms = rows[number]
            _, _, its_varying, its_outputs, _ = rows[leader]
            read.update(zip(self._read(varying), self._read(its_varying), strict=True))
            if number == leader:
                self.rows.append((number, self._read(inputs), self._read(varying), outputs, forms))
            else:
                self.sources.update(zip(outputs, its_outputs, strict=True))
        self.may_change = changed - {y for x, y in self.sources.items() if x not in changed}
        self.equal = [(x, y) for x, y in read if x != y and not changed.isdisjoint((x, y))]

    def _read(self, names: Sequence[str]) -> list[str]:
        return [*map(self.sources.get, names, names)]


class Planner:
    """Follows shapes through a graph, as far as they do not depend on data.

    It remembers its last plan, and looks again only at the nodes that new shapes reach.
    """

    def __init__(self, graph: Graph, fed_on_host: Collection[str], runtime: Runtime) -> None:
        self._graph, self._runtime, self._fed_on_host = graph, runtime, fed_on_host
        hosted = set() if runtime.device is CPU else host_nodes(graph, fed_on_host)
        devices = [CPU if node in hosted else runtime.device for node in graph.nodes]
        self._tasks = list(map(Task, graph.nodes, devices, repeat(runtime)))
        self._forms = _forms(self._tasks, graph.constants)
        self._layout: _Layout | None = None
        if sum(x.nbytes for x in graph.constants.values()) > COPIED_BYTES:
            for weight in graph.constants.values():
                hold_once(weight)

    def plan_for(self, feeds: Sequence[Any], fixed: Collection[str] = ()) -> GraphPlan:
        """The inputs in `fixed` will be these very arrays in each run. Others may be specs."""
        # An error, or a fork, may have cut the last plan short.
        layout, self._layout, changed = self._layout, None, set[str]()
        if layout is None:
            changed.add(ABSENT)  # which reaches every task
            self._known: dict[str, Any] = dict(self._graph.constants)
            """An array where the contents are known, a TensorSpec where only the shape is."""
            self._bound: list[Bound | None] = [None] * len(self._tasks)
            """None for a task that is folded."""
            self._on_host = {n: n in self._fed_on_host for n in {*self._graph.inputs} - {*fixed}}
            """On a GPU, the side that each feed and each planned result is on."""
            self._leaders: dict[int, int] = {}
            self._twins: _Twins | None = None
        for name, feed in zip(self._graph.inputs, feeds, strict=True):
            if hasattr(feed, "shape"):
                old = self._known.get(name)
                new = (
                    feed
                    if name in fixed or type(feed) is TensorSpec
                    else shared_spec(feed.shape, feed.dtype)
                )
                if _unless_equal(new, old) is not old:
                    self._known[name] = new
                    changed.add(name)
        folded = [*map(not_, self._bound)]
        if not (self._twins and self._follow_leaders(self._twins, changed.copy())):
            last, self._leaders = self._leaders, self._follow(self._forms, changed)
            repeats = last == self._leaders and len(last) > 2 * len({*last.values()})
            self._twins = _Twins(self._forms, last, changed) if repeats else None
        if current.recording:
            sizes = (y.size or 0 for bound in self._bound if bound for y in bound.outputs)
            if sum(sizes) > UNPLANNED_ELEMENTS:
                raise Unrecordable
        is_first = layout is None
        if layout is None or folded != [*map(not_, self._bound)]:
            layout = self._new_layout()
        plan, self._layout = self._plan(layout), layout
        if is_first and len(plan.steps) > FEWEST_STEPS:
            plan.first_specs = self._known.copy()
        return plan

    def _follow_leaders(self, twins: _Twins, changed: set[str]) -> bool:
        """Visits no twin. If any may have gone its own way, it undoes all and gives False."""
        before: Any = self._known, self._bound, self._on_host
        known, bounds, _ = self._known, self._bound, self._on_host = [x.copy() for x in before]
        with suppress(Exception):  # the whole walk raises it, at the right node
            visited = self._follow(twins.rows, changed)
            holds = [_unless_equal(known.get(x), a := known.get(y)) is a for x, y in twins.equal]
            holds += [_side(bounds[number]) == _side(before[1][number]) for number in visited]
            if all(holds) and changed <= twins.may_change:
                known |= zip(twins.sources, map(known.get, twins.sources.values()), strict=True)
                self._bound = [*map(bounds.__getitem__, twins.leaders)]
                return True
        self._known, self._bound, self._on_host = before
        return False

    def _follow(self, rows: Sequence[Any], changed: set[str]) -> dict[int, int]:
        """Visits the tasks that the changes reach. Gives for each the first that is like it."""
        known, bounds, on_host = self._known, self._bound, self._on_host
        has_two_sides = self._runtime.device is not CPU
        firsts: dict[Any, tuple[int, Bound | None, list[Any]]] = {}
        leaders: dict[int, int] = {}
        for number, inputs, varying, outputs, forms in rows:
            if changed.isdisjoint(varying):
                continue
            was_folded = bounds[number] is None
            key: Any = forms[was_folded], *map(id, map(known.get, varying))
            if has_two_sides:
                key += tuple(map(on_host.get, varying))
            if (found := firsts.get(key)) is None:
                bound, results = self._visited(self._tasks[number], [*map(known.get, inputs)])
                found = number, bound, [*map(_unless_equal, results, map(known.get, outputs))]
                if results and (was_folded or bound):
                    firsts[key] = found
            leaders[number], bounds[number], results = found
            if has_two_sides and (bound := bounds[number]) and bound.is_static:
                on_host.update(dict.fromkeys(outputs, bound.device is CPU))
            for name, result in zip_longest(outputs, results):
                if known.get(name) is not result:
                    known[name] = result
                    changed.add(name)
        return leaders

    def _visited(self, task: Task, operands: list[Any]) -> tuple[Bound | None, Sequence[Any]]:
        """Its kernel unless it is folded, and what is known of its outputs."""
        node, runtime = task.node, self._runtime
        if not isinstance(node.op, OpDef):
            refuse_recording()
            known = node.op.infer(()) if isinstance(node.op, Key) else ()
            return Bound(task.run_construct, task.device, (), False), known
        kinds = [x.__class__ for x in operands]  # a symbol gives that of its value
        lacks_contents = any(kinds[at] is not np.ndarray for at in task.hosts)
        if lacks_contents or kinds.count(NoneType) > node.inputs.count(ABSENT):
            return Bound(task.bind_and_run, task.device, (), False), ()
        specs = operands
        if task.reads_only_shapes:  # one kernel serves all sizes
            operands, kinds = [*map(stand_in, operands)], []
            specs = [shared_spec((1,) * x.ndim, x.dtype) for x in operands]
        folds = TensorSpec not in kinds and "fold_constants" in runtime.passes
        try:
            if folds and (results := applied(partial(_folded, runtime, node), specs, operands)):
                return None, results
            bound = runtime.bind(node.op, operands, node.attributes, task.device)
        except OpError as error:
            raise at_node(node.name, error) from None
        except Unrecordable:  # its kernel takes no symbols, so each replay binds it as it runs
            if not is_own(node.op, runtime.registry or GLOBAL):
                raise
            outputs = checked(node.op, operands, node.attributes).outputs
            bound = Bound(partial(effect, task.bind_and_run), CPU, outputs, are_known(outputs))
        if runtime.device is not CPU:
            bound = bound._replace(launch=self._across_sides(task, bound))
        return bound, bound.outputs if bound.is_static else ()

    def _across_sides(self, task: Task, bound: Bound) -> Runner:
        if task.reads_only_shapes:
            return task.bind_and_run
        inputs = (name for i, name in enumerate(task.node.inputs) if i not in task.hosts)
        on_host = bound.device is CPU
        in_place = all(self._on_host.get(name, on_host) == on_host for name in inputs)
        return bound.launch if in_place else placing(bound, task.hosts)

    def _new_layout(self) -> _Layout:
        """Walks backwards, so that the first sight of a value is its last use."""
        arrays = {name for name, x in self._known.items() if isinstance(x, np.ndarray)}
        live: set[Any] = set(self._graph.outputs)
        rows = []
        for number, bound in reversed(list(enumerate(self._bound))):
            task = self._tasks[number]
            if bound is None or live.isdisjoint(outputs := task.node.outputs):
                continue  # it is folded, or only its shape was needed
            keys: list[Any] = list(task.node.inputs)
            for at, name in enumerate(keys) if bound.device is not CPU else ():
                keys[at] = (name,) if name in arrays and at not in task.hosts else name
            last_uses = [key for key in dict.fromkeys((*keys, *outputs)) if key not in live]
            live.update(keys)
            rows.append((number, task.node, gatherer(keys), outputs, last_uses))
        names = {key: key[0] if isinstance(key, tuple) else key for key in live}
        own = {key for key in live if names[key] in self._graph.constants}
        derived = [key for key in live - own if names[key] in arrays]
        numbers, *columns = ([row[at] for row in reversed(rows)] for at in range(5))
        return _Layout(numbers, columns, self._constants([ABSENT, *own]), derived)

    def _constants(self, keys: Iterable[Any]) -> dict[Any, Any]:
        known, uploaded = self._known, self._runtime.uploaded
        return {k: uploaded(known[k[0]]) if isinstance(k, tuple) else known.get(k) for k in keys}

    def _plan(self, layout: _Layout) -> GraphPlan:
        runtime, constants = self._runtime, layout.constants | self._constants(layout.derived)
        bounds: Any = map(self._bound.__getitem__, layout.numbers)
        nodes, *others = layout.columns
        rows = zip(nodes, map(attrgetter("launch"), bounds), *others, strict=True)
        steps = list(map(partial(tuple.__new__, Step), rows))  # with no Python call for each
        return GraphPlan(self._graph.inputs, self._graph.outputs, constants, steps, runtime)


def _folded(runtime: Runtime, node: Any, specs: Any, operands: Any) -> list[Array] | None:
    """The node's results, if they are small and the same in each run."""
    if may_draw(node.op):
        return None
    bound = runtime.bind(node.op, specs, node.attributes, CPU, folding=True)
    is_small = all((spec.size or 0) <= FOLDED_ELEMENTS for spec in bound.outputs)
    return list(map(frozen, bound.launch(operands, None))) if is_small else None


def _forms(tasks: Sequence[Task], constants: Mapping[str, Array]) -> list[tuple[Any, ...]]:
    """Each task's number, inputs, those that may vary, outputs, and two forms that twins share.

    The first goes by its constants' shapes, which choose a kernel. The second goes by the
    constants themselves, which folding reads.
    """
    numbers: dict[Any, int] = {}
    found = []
    for number, task in enumerate(tasks):
        node, given = task.node, [*map(constants.get, task.node.inputs)]
        call = node.op, task.device, ExactKey(node.attributes.values()), *map(bool, node.inputs)
        keys = [(call, operands_key(given, task.hosts)), (call, *map(id, given))]
        is_plain = isinstance(node.op, OpDef)
        forms = [numbers.setdefault(key if is_plain else node, len(numbers)) for key in keys]
        varying = [ABSENT, *(name for name in node.inputs if name not in constants)]
        found.append((number, node.inputs, varying, node.outputs, forms))
    return found


def _side(bound: Bound | None) -> Any:
    return bound and (bound.is_static, bound.device)


def _unless_equal(new: Any, old: Any) -> Any:
    """The old spec or array if it will do, so that what reads it is not visited."""
    if type(new) is not np.ndarray or type(old) is not np.ndarray:
        return old if new is old or (type(new) is type(old) and new == old) else new
    is_equal = (new.shape, new.dtype) == (old.shape, old.dtype)
    return old if is_equal and contents_key(new) == contents_key(old) else new
