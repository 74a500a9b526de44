"""Runs the body of a Scan or a Loop for many steps in one native call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.caches import remember
from opsreg.core.dtypes import Array
from opsreg.core.threads import get_num_threads
from opsreg.graph.runtime.executor import Executor, checkpoint, profiler
from opsreg.graph.runtime.plan import GraphPlan
from opsreg.graph.runtime.stretches import MOST_LAYOUTS, Recording


class Roles(NamedTuple):
    """Positions among a body's inputs."""

    carried: range
    """Those that get its first outputs in the next step. Its other outputs are stacked."""
    scanned: range
    """Those that get the next row of an array."""
    condition: int | None = None
    """A carried one that must be true for a step to run."""


class Progress(NamedTuple):
    steps: int
    carried: Sequence[Array]
    stacked: Sequence[Array]


def repeated(
    body: Executor, roles: Roles, feeds: Sequence[Any], scanned: Sequence[Array]
) -> Progress | None:
    """`feeds` are the first step's. It may stop early, before a step that Python must look at."""
    if profiler.get() or not all(type(x) is np.ndarray for x in feeds):
        return None
    plan = body.plan(feeds)
    if not plan.may_record(feeds):
        return None
    feeds = [x.copy("K") if i in roles.carried else x for i, x in enumerate(feeds)]
    key = (roles, get_num_threads(), *[x.strides for x in feeds])
    if (recorded := plan.repeats.get(key)) is None:
        remember(plan.repeats, key, recorded := _recorded(plan, roles, feeds), MOST_LAYOUTS)
    if not recorded:
        return None
    program, rows = recorded
    # Past the limit, Python takes a step and refuses.
    room = [plan.runtime.max_tensor_bytes // max(row.nbytes, 1) for row in rows]
    length = int(min([len(scanned[0]), *room]))
    stacked = [np.empty((length, *row.shape), row.dtype) for row in rows]
    others = [x for i, x in enumerate(feeds) if i not in roles.scanned]
    done, check = 0, checkpoint.get()
    while done < length:
        if check is not None:
            check()
        if not (more := program.repeat([x[done:length] for x in (*scanned, *stacked)], others)):
            break
        done += more
    carried = [feeds[i] for i in roles.carried]
    return Progress(done, carried, [y[:done] for y in stacked]) if done else None


def _recorded(plan: GraphPlan, roles: Roles, feeds: Sequence[Array]) -> tuple[Any, ...]:
    """One step's program, and a buffer like each row that it stacks. Nothing if it needs Python."""
    recording = Recording(plan.constants, {}, plan.runtime.registry)
    recorder = recording.recorder
    inputs = [recorder.input(x) for x in feeds]
    if any(x is None for x in inputs):
        return ()
    recording.inputs.update(zip(plan.inputs, inputs, strict=True))
    if roles.condition is not None:
        recorder.attempt(lambda: recorder.expect(inputs[roles.condition], True) or ())
    if recording.follow(plan.steps) < len(plan.steps):
        return ()
    results, count = [recording.known[name] for name in plan.outputs], len(roles.carried)
    rows = [recorder.input(np.empty((1, *y.shape), y.dtype)[0, ...]) for y in results[count:]]
    # The carried ones are written last, so that a step that ends early can be run again.
    targets = [*rows, *(inputs[i] for i in roles.carried)]
    if recorder.attempt(_store, targets, [*results[count:], *results[:count]]) is None:
        return ()
    others = [x for i, x in enumerate(inputs) if i not in roles.scanned]
    program = recorder.program([*(inputs[i] for i in roles.scanned), *rows, *others], [])
    return program, [row.buffer for row in rows]


def _store(targets: Sequence[Any], results: Sequence[Any]) -> tuple[()]:
    """All at once, as in `a, b = b, a`."""
    pairs = [(x, y) for x, y in zip(targets, results, strict=True) if x is not y]
    if any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in pairs):
        raise ValueError("a carried value changes its shape or dtype")
    written = {x.buffer for x, _ in pairs}
    for target, y in [(x, y.copy() if getattr(y, "buffer", 0) in written else y) for x, y in pairs]:
        target[...] = y
    return ()
