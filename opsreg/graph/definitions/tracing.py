"""Runs a definition's function on symbolic values, and so gets its graph."""

import contextlib
import pathlib
import re
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import attrs
import numpy as np

from opsreg.core import draws
from opsreg.core.any_size import for_any_size, refuse_recording
from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import FLOAT32, FLOATS, Array, DType
from opsreg.core.errors import OpError, Undecided
from opsreg.core.opdef import Definition, OpDef, as_tuple, draw_recorder
from opsreg.core.registry import BUILTINS, as_registry, cached_in_bytes, is_internal, lookup
from opsreg.core.spec import Dim, TensorSpec
from opsreg.dispatch.arrays import as_specs
from opsreg.dispatch.binding import bind
from opsreg.formula.rounding import discontinuous_inputs
from opsreg.graph.definitions.bytecode import asks_for_types, catches_errors, mentions_a_generator
from opsreg.graph.definitions.gradient_tracing import GradientCall
from opsreg.graph.definitions.sizes import NEEDS_A_SIZE, Path, every_path
from opsreg.graph.definitions.symbolic_draft import SymbolicDraft
from opsreg.graph.definitions.symbols import Known, Open, Symbol, applied, examples, symbols_in
from opsreg.graph.definitions.tape import AttributeOf, Tape, Trace, are_alike, leaves
from opsreg.graph.definitions.wrapping import wrap_globals
from opsreg.graph.draft import Draft, Mark, Value
from opsreg.graph.ir import Construct, Graph, Node, Spec

_PACKAGE = pathlib.Path(__file__).parents[2]
_NOT_INTEGERS = r"(among u?int|of integers)[^;]*, got b?float[^;]*$"
_DECLARE_INTEGERS = '; an input of integers needs inputs=[opsreg.Input(NAME, "int64")]'
MOST_TAPES = 8
"""For one set of ranks, dtypes and structural attributes."""


class _Trace(SymbolicDraft):
    def __init__(self, op: OpDef, path: Path, tape: Tape | None) -> None:
        super().__init__(op.home, path, tape, is_users=draws.is_users(op))
        self.callees = _definition(op).callees
        self.place: tuple[int, ...] = ()
        self.random_calls = 0

    def outputs(self, op: OpDef, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """Add the steps of an op's definition. An absent optional output is left out."""
        if op.unkeyed is not None:
            self.key, self.place = inputs[0].name, attributes[draws.PLACE.name]
            return self.outputs(op.unkeyed, inputs[1:], draws.without_place(attributes))
        if _definition(op).forward is not None:
            return GradientCall(self, op, inputs, attributes).outputs()
        results = self.results(_definition(op).function, inputs, attributes)
        return [y for y in results if y is not None]

    def results(self, function: Any, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        if self.is_users:
            wrap_globals(function)
        outer = draw_recorder.set(self.called)
        try:
            results = as_tuple(function(*inputs, **named))
        finally:
            draw_recorder.reset(outer)
        return [None if y is None else self.traced(y) for y in results]

    def first_draw(self, since: Mark) -> str | None:
        return next((x.op.name for x in self.nodes[since.nodes :] if node_draws(x, self)), None)

    def would_draw(self, op: OpDef, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
        specs = as_specs(op, [self.specs[x.name] if isinstance(x, Value) else x for x in inputs])
        return call_draws(op, specs, examples(dict(attributes)))

    def append(
        self, op: OpDef | Construct, inputs: tuple[str, ...], count: int, bound: Mapping[str, Any]
    ) -> tuple[Value, ...]:
        if self.key and isinstance(op, OpDef) and draws.may_draw(op) and op.unkeyed is None:
            self.random_calls += 1  # whether it draws or not, so that all traces number alike
            if node_draws(Node(op, inputs, (), bound), self):
                place = {draws.PLACE.name: (*self.place, self.random_calls)}
                op, inputs, bound = draws.keyed(op), (self.key, *inputs), {**bound, **place}
        return super().append(op, inputs, count, bound)

    def called(
        self, op: str | OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any], registry: Any
    ) -> Any:
        """The result of a call that has no value first, or None if it is simply to be executed."""
        if any(isinstance(x, Value) for x in leaves((tuple(inputs), dict(keywords)))):
            return self.op(op, *inputs, **keywords)
        op = lookup(as_registry(registry), op)
        if draws.may_draw(op):  # a draw is a step of the graph even if it reads none of its values
            mark = self.mark()
            results = self.op(op, *inputs, **keywords)
            if any(self.key in n.inputs or node_draws(n, self) for n in self.nodes[mark.nodes :]):
                return results
            self.roll_back(mark)
        has_symbols = symbols_in((tuple(inputs), dict(keywords)))
        return self.on_numbers(op, tuple(inputs), dict(keywords)) if has_symbols else None

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        op = op if isinstance(op, OpDef) else self._callee(op)
        if op.formula is not None and not op.gradient_of and _would_round_a_number(inputs):
            tested = discontinuous_inputs(op, bind(op, inputs, examples(attributes))[1])
            if not any(_is_number(x) for position, x in enumerate(inputs) if position in tested):
                return self._with_unrounded_numbers(op, inputs, attributes)
        return super().op(op, *inputs, **attributes)

    def _callee(self, name: str) -> OpDef:
        if name not in self.callees:
            op = lookup(self.registry or BUILTINS, name)
            self.callees[name] = None if op.home is BUILTINS else op
        return self.callees[name] or lookup(BUILTINS, name)

    def _with_unrounded_numbers(
        self, op: OpDef, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Any:
        """16 bits would make 0 of an epsilon, so the number stays in float32."""
        mark = self.mark()
        rounded = as_tuple(super().op(op, *inputs, **attributes))
        dtypes = [value.dtype for value in rounded]
        self.roll_back(mark)
        wide = [self.traced(x, FLOAT32) if _is_number(x) else x for x in inputs]
        results = [
            value if value.dtype == dtype else self.op("_as_stored", value, dtype=dtype)
            for value, dtype in zip(as_tuple(self.op(op, *wide, **attributes)), dtypes, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)


def _is_number(given: Any) -> bool:
    return type(given.example if isinstance(given, Symbol) else given) in (int, float)


def _would_round_a_number(inputs: Sequence[Any]) -> bool:
    """Whether a Python number stands beside 16-bit floats that may not hold it."""
    specs = (x.spec for x in inputs if isinstance(x, Value))
    dtypes = {s.dtype for s in specs if isinstance(s, TensorSpec) and s.dtype in FLOATS}
    pairs = [(x, d) for x in filter(_is_number, inputs) for d in dtypes if d.itemsize == 2]
    return any(isinstance(x, Open) or applied(_is_rounded, x, dtype) for x, dtype in pairs)


def _is_rounded(number: float, dtype: DType) -> bool:
    return float(dtype.type(number)) != number


def _definition(op: OpDef) -> Definition:
    assert op.definition is not None
    return op.definition


def traced(op: OpDef, specs: Sequence[Spec], attributes: Mapping[str, Any]) -> Graph:
    """The graph of a call whose arranged inputs have these specs. An absent one's is None.

    The graph has an input, named after its position, for each that the function gets as a value.
    It holds for every size that is open. Where no one graph does, this raises `Undecided`.
    """
    return trace_of(op, tuple(specs), ExactKey(attributes.items())).graph


@cached_in_bytes
def trace_of(op: OpDef, specs: tuple[Spec, ...], attributes: tuple[tuple[str, Any], ...]) -> Trace:
    """From a tape if one fits, so that the function is not called for each size."""
    if own_trace := _definition(op).trace:
        return cast(Trace, own_trace(specs, attributes))
    given = dict(attributes)
    if _has_open_sizes(specs) or _does(op, asks_for_types):
        return Trace(_checked_trace(op, specs, given, Path(None, _dims(specs))))
    is_fixed = [part.host and not _has_host_values(op) for part in op.input_slots(len(specs))]
    pairs: Any = zip(is_fixed, specs, strict=True)
    forms = tuple(x if x is None or kept else (x.rank, x.dtype) for kept, x in pairs)
    numbers = ExactKey(float if isinstance(x, float) else x for x in given.values())
    tapes = _tapes(op, forms, numbers)
    for tape, first in tapes.copy():
        if trace := tape.replayed(first, specs, given):
            return trace
    tape = Tape(_outline)
    # If it fails, plain numbers either do better or give the error in the usual words.
    with contextlib.suppress(Exception):
        trace = tape.trace(_checked_trace(op, specs, given, Path(None), tape))
        if tape.is_reusable:
            tapes[:] = (tape, trace), *tapes[: MOST_TAPES - 1]
        return trace
    return Trace(_checked_trace(op, specs, given, Path(None)))


@cached_in_bytes
def _tapes(op: OpDef, specs: Any, attributes: Any) -> list[tuple[Tape, Trace]]:
    return []


def _has_host_values(op: OpDef) -> bool:
    """Whether its host inputs are traced too, as a primitive's gradient rule passes them on."""
    forward = _definition(op).forward
    if forward is None or _definition(op).function is not None:
        return forward is not None and not forward.runs_as_definition
    return forward.definition is not None and _has_host_values(forward)


def _outline(node: Node, draft: Draft) -> Any:
    specs = [draft.specs[name] for name in node.outputs]
    return node_draws(node, draft), [
        (x.dtype, *(n.__class__ for n in x.shape)) if isinstance(x, TensorSpec) else x
        for x in specs
    ]


def _has_open_sizes(specs: Sequence[Spec]) -> bool:
    return any(
        not isinstance(x, TensorSpec) or not all(isinstance(dim, int) for dim in x.shape)
        for x in filter(None, specs)
    )


def _does(op: OpDef, test: Any) -> bool:
    """Whether a user's function, or for a gradient either one, passes a test of its code."""
    if op.definition is None or not draws.is_users(op):
        return False
    forward = op.definition.forward
    return test(op.definition.function) or (forward is not None and _does(forward, test))


def _dims(specs: Sequence[Spec]) -> list[Dim]:
    return [dim for x in specs if isinstance(x, TensorSpec) for dim in x.shape]


def paths(
    op: OpDef, specs: Sequence[Spec], attributes: Mapping[str, Any]
) -> list[tuple[Path, Graph]]:
    """A graph for each way that the function can go without raising, whatever the open sizes.

    Raises `Undecided` if it needs the value of one. Names that a path made up are in its graph.
    """
    if not _has_open_sizes(specs):
        return [(Path(None), traced(op, specs, attributes))]
    return _paths(op, tuple(specs), ExactKey(attributes.items()))


@cached_in_bytes
def _paths(
    op: OpDef, specs: tuple[Spec, ...], attributes: tuple[tuple[str, Any], ...]
) -> list[tuple[Path, Graph]]:
    found, errors = [], []
    for path in every_path(_dims(specs)):
        try:
            found.append((path, _checked_trace(op, specs, dict(attributes), path)))
        except Exception as error:
            if isinstance(error, Undecided) or not path.answers:
                raise
            errors.append(error)
    if not found:
        raise errors[-1]
    return found


def _checked_trace(
    op: OpDef, specs: Any, attributes: Mapping[str, Any], path: Path, tape: Tape | None = None
) -> Graph:
    refuse_recording()
    graph = _trace(op, specs, attributes, path, tape)
    if not draws.is_users(op):
        return graph
    if _graph_draws(graph):
        op.memo[has_drawn] = True
    answers, is_taped = list(path.answers.values()), tape is not None

    def is_repeatable() -> bool:
        again = Path(answers, _dims(specs)), Tape(_outline) if is_taped else None
        return are_alike(graph, _trace(op, specs, attributes, *again))

    if _does(op, mentions_a_generator) and not is_repeatable():
        message = (
            "it gives other numbers each time that it is traced, and one draw would serve "
            "every call: draw with opsreg.ops, such as ops.random_normal, "
            "or pass the numbers in"
        )
        raise inside(op, OpError(message))
    _require_one_meaning(op)
    op.memo.setdefault(_require_one_meaning, is_repeatable)
    return graph


def _require_one_meaning(op: OpDef) -> None:
    """Its first trace must still come out the same: not all that a function reads can be copied."""
    for each in filter(None, (op, op.unkeyed, _definition(op).forward)):
        if (is_repeatable := each.memo.get(_require_one_meaning)) and not is_repeatable():
            message = (
                "something that it reads has changed since it was declared: "
                "pass that in as an input or an attribute, or declare the op again"
            )
            raise inside(op, OpError(message))


def _trace(
    op: OpDef, specs: Any, attributes: Mapping[str, Any], path: Path, tape: Tape | None
) -> Graph:
    if _has_open_sizes(specs) and (_does(op, asks_for_types) or _does(op, catches_errors)):
        path.refuse()  # at some sizes it might go another way, and no symbol would notice
    draft = _Trace(op, path, tape)
    inputs: list[Value | Array | None] = []
    for position, (part, spec) in enumerate(zip(op.input_slots(len(specs)), specs, strict=True)):
        if spec is None:
            inputs.append(None)
        elif part.host and isinstance(spec, TensorSpec) and not _has_host_values(op):
            inputs.append(spec.contents)
        else:
            inputs.append(draft.traced(draft.input(str(position), spec)))
            draft.host_inputs.update([str(position)] * part.host)
    attributes = {
        name: Known(draft, value, AttributeOf(name)) if tape and type(value) is float else value
        for name, value in attributes.items()
    }
    try:
        with np.errstate(all="ignore"):
            outputs = draft.outputs(op, inputs, attributes)
        if draft.has_formatted:
            path.refuse()
    except Undecided:
        raise
    except OpError as error:
        hint = _DECLARE_INTEGERS if draft.is_users and re.search(_NOT_INTEGERS, str(error)) else ""
        raise inside(op, error, _users_line(error) + hint) from None
    except (TypeError, AttributeError, ValueError, IndexError, ArithmeticError) as error:
        path.is_refused |= isinstance(error, TypeError) and Open.__name__ in str(error)
        hint = " (use opsreg.ops and operators)" * isinstance(error, TypeError | AttributeError)
        message = f"{type(error).__name__}: {error}{hint}{_users_line(error)}"
        raise inside(op, OpError(message)) from error
    finally:
        draft.is_finished = True
        if path.is_refused:  # whatever the function made of the refusal
            raise Undecided(NEEDS_A_SIZE)
    graph = draft.graph([value.name for value in outputs])
    return graph.between(graph.inputs, graph.outputs)


def has_drawn(op: OpDef) -> bool:
    """Whether any trace of a user's definition so far has had a step that draws."""
    return has_drawn in op.memo


def call_draws(op: OpDef, specs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
    """Whether a call may draw numbers that no seed or key decides.

    Where open sizes hide the answer, the call goes without a key, and its gradient is refused.
    """
    if not draws.may_draw(op):
        return False
    if not op.runs_as_definition:
        return not (draws.is_seeded(op, attributes) or _is_idle_dropout(op, specs))
    return _definition_draws(op, specs, attributes)


@partial(for_any_size, runs_rules=False)
def _definition_draws(op: OpDef, specs: Sequence[Any], attributes: Mapping[str, Any]) -> bool:
    with contextlib.suppress(OpError):
        return any(_graph_draws(graph) for _, graph in paths(op, specs, attributes))
    return op.random


def node_draws(node: Node, graph: Graph | Draft) -> bool:
    if not isinstance(node.op, OpDef):
        return node.op.random or any(map(_graph_draws, node.op.graphs))
    if not draws.may_draw(node.op):
        return False
    specs = []
    for part, name in zip(node.op.input_slots(len(node.inputs)), node.inputs, strict=True):
        spec: Any = graph.specs.get(name)
        if name and not isinstance(spec, TensorSpec) and node.op.runs_as_definition:
            return node.op.random
        is_read = part.host and isinstance(spec, TensorSpec) and name in graph.constants
        specs.append(attrs.evolve(spec, value=graph.constants[name]) if is_read else spec)
    return call_draws(node.op, specs, node.attributes)


def _graph_draws(graph: Graph) -> bool:
    return any(node_draws(node, graph) for node in graph.nodes)


def _is_idle_dropout(op: OpDef, specs: Sequence[Any]) -> bool:
    """Whether its ratio is 0, or it is not training."""
    switches = [x.value for x in specs[1:] if getattr(x, "value", None) is not None]
    return op is lookup(BUILTINS, "dropout") and not all(x.any() for x in switches)


def _users_line(error: Exception) -> str:
    """The last line on the error's way that is in the file of a user's definition."""
    frames = traceback.extract_tb(error.__traceback__)
    files = [x.filename for x in frames if _PACKAGE not in pathlib.Path(x.filename).parents]
    if not files:
        return ""
    frame = [x for x in frames if x.filename == files[0]][-1]
    text = f": {frame.line}" if frame.line else ""
    return f" (at {pathlib.Path(frame.filename).name}:{frame.lineno}{text})"


def inside(op: OpDef, error: OpError, line: str = "") -> OpError:
    """An error that arose in `op`'s definition, as one of `op`."""
    message = re.sub(r"^(node '[^']*': )+", "", str(error)) + line
    message = re.sub(r"'\?\d+'", "None", message)  # a name that a path made up
    if error.op is not None and (is_internal(error.op) or error.op == "ensure"):
        message = message.removeprefix(f"{error.op}: ")
    elif error.op != op.name:
        message = f"in its definition: {message}"
    return OpError(
        message if error.op == op.name else f"{op.name}: {message}",
        op=op.name,
        argument=error.argument,
        constraint=error.constraint or "definition",
    )
