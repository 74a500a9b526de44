"""`Builder`, which makes a graph from ordinary calls."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opsreg.core.calling import as_declared
from opsreg.core.dtypes import EVERY_DTYPE, Array, as_dtype
from opsreg.core.errors import Mismatch, OpError, UnknownOp, suggestion
from opsreg.core.opdef import Input, OpDef, as_names, as_tuple
from opsreg.core.registry import GLOBAL, Registry, lookup
from opsreg.core.spec import Dim, TensorSpec
from opsreg.dispatch.arrays import as_array
from opsreg.dispatch.binding import bind_attributes
from opsreg.graph.constructs.deferred import CallWithNumbers
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Graph, Unknown, at_node, conflict, describe
from opsreg.graph.runtime.feeds import checked_feeds


class _Draft(Draft):
    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        """`y * 2` goes on working after an op whose outputs only the actual sizes decide."""
        try:
            return super().op(op, *inputs, **attributes)
        except Unknown:
            op = lookup(self.registry or GLOBAL, op)
            if op.output_count != (1, 1) or op.input_count != (len(inputs), len(inputs)):
                raise
        operands = tuple(None if isinstance(x, Value) else copy.copy(x) for x in inputs)
        call = CallWithNumbers(op, operands, bind_attributes(op, attributes))
        return self.construct(call, [x for x in inputs if isinstance(x, Value)])[0]


class Builder:
    """Makes a graph. Any op is a method, and each call is checked as it is made.

    g = Builder()
    x = g.input("x", ("N", 3))
    graph = g.build(y=g.relu(x @ weights, name="hidden") + 1)
    """

    def __init__(self, *, registry: Registry | None = None) -> None:
        self._draft = _Draft(registry)
        self._called: dict[tuple[str, int], str] = {}
        """The name here of each called graph's constant, by its name there and its identity."""

    def input(
        self, name: str, shape: Iterable[Dim], dtype: Any = "float32", *, default: Any = None
    ) -> Value:
        """A value to be fed. A dimension is a size, a name or None."""
        spec = TensorSpec(shape, dtype)
        if default is not None:
            default = _copy_of(checked_feeds({name: default}, {name: spec})[name])
        return self._draft.input(name, spec, default)

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None) -> Value:
        """A copy of an array. One that is passed straight to an op becomes a constant too."""
        array = _copy_of(value)
        return self._draft.constant(array if dtype is None else array.astype(as_dtype(dtype)), name)

    def op(
        self,
        op: str | OpDef,
        /,
        *inputs: Any,
        name: str | Sequence[str] | None = None,
        **attributes: Any,
    ) -> Any:
        """Add a call as `execute` takes it, with a `name` for each output if you wish."""
        draft, names = self._draft, as_names(name or ())
        with draft.all_or_nothing() as mark:
            if not names:
                return draft.op(op, *inputs, **attributes)
            draft.origin = names[0]
            try:
                values = as_tuple(result := draft.op(op, *inputs, **attributes))
                if len(names) != len(values):
                    raise Mismatch("name", f"{len(values)} names, one for each output", len(names))
                draft.name(values, names, mark)
            except OpError as error:
                raise at_node(names[0], error) from None
        named = tuple(Value(draft, each) for each in names)
        return named if isinstance(result, tuple) else named[0]

    def call(self, graph: Graph, /, *inputs: Any, prefix: str = "", **named_inputs: Any) -> Any:
        """Add a whole graph, such as a loaded model. Gives its output, or a tuple for several.

        Its inputs go by position or by name, and one that has a default may be left out. Its
        weights and values keep their names, after `prefix`; one that is taken gets a suffix.
        Calls of one graph with one prefix share their weights.
        """
        if not isinstance(graph, Graph):
            raise Mismatch("graph", "a Graph, as opsreg.onnx.load gives", type(graph).__name__)
        if not isinstance(prefix, str):
            raise Mismatch("prefix", "a string", type(prefix).__name__)
        draft, given = self._draft, _by_input_name(graph, inputs, named_inputs)
        with draft.all_or_nothing():
            names = {name: self._argument(graph, name, x).name for name, x in given.items()}
            for name, array in {**graph.constants, **graph.defaults}.items():
                names[name] = names.get(name) or self._shared(prefix + name, array)
            for node in graph.nodes:
                names.update({name: self._free(prefix + name) for name in node.outputs if name})
                draft.extend([attrs.evolve(node.rewired(names), name=prefix + node.name)])
        draft.pinned.update(names[name] for name in graph.pinned if name in names)
        outputs = tuple(Value(draft, names[name]) for name in graph.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _argument(self, graph: Graph, name: str, given: Any) -> Value:
        declared = graph.specs[name]
        if not isinstance(given, Value):
            return self.constant(checked_feeds({name: given}, {name: declared})[name])
        if given.draft is not self._draft:
            raise Mismatch(f"input {name!r}", "a value of this builder", repr(given))
        if conflict(declared, given.spec):
            raise Mismatch(f"input {name!r}", describe(declared), describe(given.spec))
        return given

    def _shared(self, name: str, array: Array) -> str:
        key = name, id(array)
        if self._draft.constants.get(self._called.get(key, "")) is not array:
            self._called[key] = self._draft.constant(array, self._free(name)).name
        return self._called[key]

    def _free(self, name: str) -> str:
        return self._draft.fresh(name) if name in self._draft.specs else name

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        try:
            return partial(self._method, lookup(self._draft.registry or GLOBAL, op))
        except OpError as error:
            raise UnknownOp(str(error), op=op) from None

    def _method(self, op: OpDef, /, *inputs: Any, **keywords: Any) -> Any:
        name, arrays, attributes = as_declared(op, inputs, keywords)
        return self.op(name, *arrays, **attributes)

    def build(self, /, *outputs: Value, **named_outputs: Value) -> Graph:
        """The graph with these outputs, under their own names or the keywords'."""
        draft = self._draft
        for value in (*outputs, *named_outputs.values()):
            if not isinstance(value, Value) or value.draft is not draft:
                raise Mismatch("outputs", "values of this builder", repr(value))
        if not outputs and not named_outputs:
            raise Mismatch("outputs", "at least one", "none")
        renamed = {name: value for name, value in named_outputs.items() if name != value.name}
        mark = draft.mark()
        try:
            draft.name(list(renamed.values()), list(renamed), mark)
            return draft.graph([*(value.name for value in outputs), *named_outputs])
        finally:
            draft.roll_back(mark)  # so that it can build again


def _by_input_name(graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if len(inputs) > len(graph.inputs):
        raise Mismatch("inputs", f"at most {len(graph.inputs)} {graph.inputs}", len(inputs))
    given = dict(zip(graph.inputs, inputs, strict=False))
    for name in named:
        if name in given:
            raise Mismatch(f"input {name!r}", "one value", "one by position and one by name")
        if name not in graph.inputs:
            raise OpError(f"the graph has no input {name!r}.{suggestion(name, graph.inputs)}")
    given.update(named)
    if missing := [name for name in graph.inputs if name not in {**given, **graph.defaults}]:
        raise OpError(f"missing input: {', '.join(map(repr, missing))}", argument=missing[0])
    return given


def _copy_of(value: Any) -> Array:
    return np.array(as_array(Input("value", EVERY_DTYPE, host=True), value))
