"""If, Loop, Scan and SequenceMap, with ONNX's meaning. Each body is optimised and planned alone."""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core.dtypes import BOOL, INT64, Array
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import CPU
from opsreg.core.limits import require_size
from opsreg.core.rules import normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import (
    Body,
    any_shape,
    any_size,
    common_spec,
    specs_of,
    stacked_spec,
    step_spec,
)
from opsreg.graph.constructs.sequences import as_scalar, as_sequence, as_tensor, joined
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Construct, Graph, Run, SequenceSpec, Spec, UnrankedSpec
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.executor import Executor
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.repeats import Progress, Roles, repeated

MANY_STEPS = 8
"""From so many on, a body is compiled however small its arrays, and repeats in native code."""
MOST_COUNTERS = 2**16
"""A Loop that repeats in native code scans an array of counters."""


class Bodies(NamedTuple):
    usual: Run
    compiled: Executor | None = None
    """Without it, `usual` is called for each step, however many there are."""


@attrs.frozen
class If(Construct):
    """Inputs: the condition, then what each branch captures."""

    then_branch: Body
    else_branch: Body

    @property
    def graphs(self) -> Sequence[Graph]:
        return self.then_branch.graph, self.else_branch.graph

    def branches(self, inputs: Sequence[Any]) -> list[tuple[Body, Sequence[Any]]]:
        middle = 1 + self.then_branch.captures
        return [(self.then_branch, inputs[1:middle]), (self.else_branch, inputs[middle:])]

    def expand(self, draft: Draft, inputs: Sequence[Any]) -> Sequence[Value] | None:
        if not draft.folds or not any(value.is_constant for value in inputs):
            return None
        condition, branches = inputs[0], self.branches(inputs)
        if condition.is_constant:
            body, captured = branches[not as_scalar("cond", condition.contents, bool)]
            return draft.inline(body.graph, captured)
        (then, first), (otherwise, second) = (body.with_constants(c) for body, c in branches)
        count = len(then.graph.outputs)
        return draft.construct(If(then, otherwise), [condition, *first, *second], count)

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        """A branch that these specs do not suit is an error only if it is taken."""
        possible, errors = [], []
        for body, captured in self.branches(specs):
            try:
                possible.append(body.output_specs(captured))
            except OpError as error:
                errors.append(error)
        if not possible:
            raise errors[0]
        return [reduce(common_spec, each) for each in zip(*possible, strict=True)]

    def bind(self, runtime: Runtime) -> Run:
        executors = [Executor(b.graph, runtime) for b in (self.then_branch, self.else_branch)]

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            taken = not as_scalar("cond", inputs[0], bool)
            return executors[taken](self.branches(inputs)[taken][1])

        return run


@attrs.frozen
class Iteration(Construct):
    body: Body

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.body.graph,)

    def _split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The node's own inputs, and the captured ones."""
        own = len(inputs) - self.body.captures
        return list(inputs[:own]), list(inputs[own:])

    @property
    def output_count(self) -> int:
        return len(self.body.graph.outputs)

    def expand(self, draft: Draft, inputs: Sequence[Any]) -> Sequence[Value] | None:
        own, captured = self._split(inputs)
        if not draft.folds or not any(value.is_constant for value in captured):
            return None
        body, rest = self.body.with_constants(captured)
        return draft.construct(attrs.evolve(self, body=body), own + rest, self.output_count)

    def bind(self, runtime: Runtime) -> Run:
        compiled = usual = Executor(self.body.graph, runtime)
        if not runtime.compiles_small:
            compiled = Executor(self.body.graph, attrs.evolve(runtime, compiles_small=True))
        run = partial(self.run, runtime, Bodies(usual, compiled))
        return lambda inputs: run(*self._split(inputs))

    def run(self, runtime: Runtime, bodies: Bodies, own: list[Any], captured: list[Any]) -> Any:
        raise NotImplementedError

    def first_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        """What is known of the body's inputs in the first iteration, from the node's inputs."""
        raise NotImplementedError

    def lasting_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        """The same for every iteration. Where the state may change its rank, only dtypes last."""
        first, own = self.first_specs(specs), self.body.arity
        return first if self.infer(specs) else [*map(any_shape, first[:own]), *first[own:]]


def _if_settled(before: Sequence[Spec], after: Sequence[Spec], rest: Sequence[Spec]) -> list[Spec]:
    """What was inferred for the first iteration holds for all, if the state keeps its kind."""
    settled = all(a == common_spec(a, b) for a, b in zip(before, after, strict=False))
    return [*before, *rest] if settled else []


class Loop(Iteration):
    """Inputs: the trip count and the condition, either of which may be absent, then the state."""

    @property
    def output_count(self) -> int:
        return len(self.body.graph.outputs) - 1

    def _declared_shape(self, position: int) -> tuple[int, ...] | None:
        """The shape of the counter or the condition, which some bodies declare as (1,)."""
        declared = (*self.body.declared_inputs, None, None)[position]
        return (1,) * declared.rank if isinstance(declared, TensorSpec) else None

    def first_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        own, captured = self._split(specs)
        counter = TensorSpec(self._declared_shape(0) or (), INT64)
        shape = self._declared_shape(1)
        condition = UnrankedSpec(BOOL) if shape is None else TensorSpec(shape, BOOL)
        return [counter, condition, *map(any_size, own[2:]), *captured]

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        first = self.first_specs(specs)
        state = first[2 : self.body.arity]
        _, *after = self.body.output_specs(first)
        return _if_settled(state, after, [stacked_spec(each, 0) for each in after[len(state) :]])

    def run(self, runtime: Runtime, bodies: Bodies, own: list[Any], captured: list[Any]) -> Any:
        limit, given, *state = own
        length = sys.maxsize if limit is None else as_scalar("M", limit, int)
        condition = np.array(True, BOOL) if given is None else given
        columns: list[list[Array]] = [[] for _ in range(self.output_count - len(state))]
        counter_shape, condition_shape = self._declared_shape(0) or (), self._declared_shape(1)

        def body_inputs(step: int) -> list[Any]:
            flag = as_tensor("cond", condition)
            if condition_shape is not None and flag.size == 1:
                flag = flag.reshape(condition_shape)
            return [np.full(counter_shape, step, INT64), flag, *state, *captured]

        # ONNX ignores the body's condition in a loop with a trip count and no condition.
        is_tested = given is not None or limit is None
        roles = Roles(range(1, 2 + len(state)), range(1), 1 if is_tested else None)
        native = bodies.compiled if length >= MANY_STEPS else None
        body, step = native or bodies.usual, 0
        while step < length and (not is_tested or as_scalar("cond", condition, bool)):
            feeds, progress = body_inputs(step), None
            if native and step:  # the first step may change the state's shape, or be the last
                stop = min(length, step + min(MANY_STEPS * (step + 8), MOST_COUNTERS))
                counters = np.arange(step, stop, dtype=INT64).reshape(-1, *counter_shape)
                progress = repeated(native, roles, [counters[0, ...], *feeds[1:]], [counters])
                native = native if progress else None
            count, (condition, *state), stacked = progress or _one_step(body, roles, feeds)
            _collect(runtime, columns, stacked, step := step + count)
        if all(columns):
            return state + [_stacked(runtime, column) for column in columns]
        specs = specs_of(body_inputs(0))
        return state + self.body.no_steps(specs, 1 + len(state), [0] * len(columns))


def _one_step(body: Run, roles: Roles, feeds: Sequence[Any]) -> Progress:
    results, count = body(feeds), len(roles.carried)
    rows = [as_tensor("scan output", y)[None] for y in results[count:]]
    return Progress(1, results[:count], rows)


def _collect(runtime: Runtime, columns: list[Any], blocks: Sequence[Array], steps: int) -> None:
    """A block has the rows of the latest steps, of which there are now so many."""
    for column, block in zip(columns, blocks, strict=True):
        column.append(block)
        if block.shape[1:] != (shape := column[0].shape[1:]):
            raise OpError(f"cannot join shapes {shape} and {block.shape[1:]} of a scan output")
        require_size((steps, *shape), block.dtype, runtime.max_tensor_bytes)


def _stacked(runtime: Runtime, blocks: Sequence[Array], axis: int = 0, backwards: int = 0) -> Array:
    y = blocks[0] if len(blocks) == 1 else joined(runtime, blocks, 0, new_axis=False)
    axis = normal_axis(axis, y.ndim)
    return y[:: -1 if backwards else 1].transpose(*range(1, axis + 1), 0, *range(axis + 1, y.ndim))


@attrs.frozen
class Scan(Iteration):
    """Inputs: the state, then the arrays to step through. A direction of 1 is backwards."""

    scan_input_axes: tuple[int, ...]
    scan_input_directions: tuple[int, ...]
    scan_output_axes: tuple[int, ...]
    scan_output_directions: tuple[int, ...]

    @property
    def state_count(self) -> int:
        return self.body.arity - len(self.scan_input_axes)

    def first_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        """The state keeps each size that a step does."""
        own, captured = self._split(specs)
        count = self.state_count
        state: list[Spec] = [x if isinstance(x, TensorSpec) else None for x in own[:count]]
        rest = [*map(step_spec, own[count:], self.scan_input_axes), *captured]
        while True:
            pairs = zip(state, self.body.output_specs([*state, *rest]), strict=False)
            kept = [common_spec(before, after) or any_size(before) for before, after in pairs]
            if kept == state:
                return [*state, *rest]
            state = kept

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        first, count = self.first_specs(specs), self.state_count
        after = self.body.output_specs(first)
        pairs = zip(specs[count:], self.scan_input_axes, strict=False)
        lengths = (x.shape[axis] for x, axis in pairs if isinstance(x, TensorSpec))
        stacked = partial(stacked_spec, length=next((n for n in lengths if n is not None), None))
        ys = list(map(stacked, after[count:], self.scan_output_axes))
        return _if_settled(first[:count], after, ys)

    def run(self, runtime: Runtime, bodies: Bodies, own: list[Any], captured: list[Any]) -> Any:
        count = self.state_count
        state, xs = own[:count], own[count:]
        scanned = list(map(_steps_first, xs, self.scan_input_axes, self.scan_input_directions))
        if len(lengths := {len(x) for x in scanned}) > 1:
            raise Mismatch("scan inputs", "one length along their scan axes", sorted(lengths))
        columns: list[list[Array]] = [[] for _ in self.scan_output_axes]
        roles, length = Roles(range(count), range(count, len(own))), len(scanned[0])
        native = bodies.compiled if length >= MANY_STEPS else None
        body, step = native or bodies.usual, 0
        while step < length:
            feeds, progress = [*state, *(x[step, ...] for x in scanned), *captured], None
            if native and step < 2:  # the first step may change the state's shape
                progress = repeated(native, roles, feeds, [x[step:] for x in scanned])
            steps, (*state,), stacked = progress or _one_step(body, roles, feeds)
            _collect(runtime, columns, stacked, step := step + steps)
        if not all(columns):
            slices = map(step_spec, specs_of(xs), self.scan_input_axes)
            specs = [*specs_of(state), *slices, *specs_of(captured)]
            return state + self.body.no_steps(specs, count, self.scan_output_axes)
        layouts = zip(columns, self.scan_output_axes, self.scan_output_directions, strict=True)
        return state + [_stacked(runtime, *layout) for layout in layouts]


def _steps_first(given: Any, axis: int, backwards: int) -> Array:
    x = as_tensor("scan input", given)
    axis = normal_axis(axis, x.ndim, "scan_input_axes")
    return x.transpose(axis, *(a for a in range(x.ndim) if a != axis))[:: -1 if backwards else 1]


class BatchedScan(Scan):
    """Opset 8's Scan: all has a batch axis, and the first input may give each row's length."""

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return ()

    def run(self, runtime: Runtime, bodies: Bodies, own: list[Any], captured: list[Any]) -> Any:
        given, *arrays = own
        count = self.state_count
        shapes = [as_tensor("input", x).shape for x in arrays]
        batch, longest = (*shapes[count], 0, 0)[:2]
        if not batch or any(shape[:1] != (batch,) for shape in shapes):
            raise Mismatch("inputs", "one batch size, of 1 or more", shapes)
        if any(shape[1:2] != (longest,) for shape in shapes[count:]):
            raise Mismatch("scan inputs", "one length along axis 1", shapes[count:])
        lengths = np.full(batch, longest) if given is None else moved(given, CPU)
        if lengths.shape != (batch,) or lengths.min() < 0 or lengths.max() > longest:
            raise Mismatch("sequence_lens", f"{batch} lengths of at most {longest}", lengths)
        rows = []
        for row, length in enumerate(lengths.tolist()):
            cut = [x[row, ...] for x in arrays[:count]] + [x[row, :length] for x in arrays[count:]]
            results = Scan.run(self, runtime, bodies, cut, captured)
            rows.append(results[:count] + [_padded(runtime, y, longest) for y in results[count:]])
        return [joined(runtime, column, 0, new_axis=True) for column in zip(*rows, strict=True)]


def _padded(runtime: Runtime, steps: Array, length: int) -> Array:
    zeros = np.zeros((length - len(steps), *steps.shape[1:]), steps.dtype)
    return joined(runtime, [steps, zeros], 0, new_axis=False)


class SequenceMap(Iteration):
    """Inputs: a sequence, then more of its length, or tensors that each step gets whole."""

    def first_specs(self, specs: Sequence[Spec]) -> list[Spec]:
        own, captured = self._split(specs)
        return [*(x.element if isinstance(x, SequenceSpec) else x for x in own), *captured]

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [SequenceSpec()] * self.output_count

    def run(self, runtime: Runtime, bodies: Bodies, own: list[Any], captured: list[Any]) -> Any:
        length = len(as_sequence("input_sequence", own[0]))
        columns = [each if isinstance(each, list) else [each] * length for each in own]
        if any(len(column) != length for column in columns):
            raise Mismatch("inputs", "sequences of one length", [len(each) for each in columns])
        rows = [bodies.usual([*row, *captured]) for row in zip(*columns, strict=True)]
        return [[as_tensor("output", row[i]) for row in rows] for i in range(self.output_count)]
