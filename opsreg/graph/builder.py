"""`Builder`, which makes a graph from ordinary calls."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import EVERY_DTYPE, Array, as_dtype
from opsreg.core.errors import Mismatch, OpError, UnknownOp
from opsreg.core.opdef import Input, OpDef, as_names, as_tuple
from opsreg.core.registry import GLOBAL, Registry, lookup
from opsreg.core.spec import Dim, TensorSpec
from opsreg.dispatch.arrays import as_array
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Graph, at_node
from opsreg.graph.runtime.feeds import checked_feeds


class Builder:
    """Makes a graph. Any op is a method, and each call is checked as it is made.

    g = Builder()
    x = g.input("x", ("N", 3))
    graph = g.build(y=g.relu(x @ weights, name="hidden") + 1)
    """

    def __init__(self, *, registry: Registry | None = None) -> None:
        self._draft = Draft(registry)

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
        mark = draft.mark()
        draft.origin = names[0] if names else ""
        try:
            result = draft.op(op, *inputs, **attributes)
            if not names:
                return result
            values = as_tuple(result)
            if len(names) != len(values):
                raise Mismatch("name", f"{len(values)} names, one for each output", len(names))
            draft.name(values, names, mark)
        except OpError as error:
            draft.roll_back(mark)
            raise (at_node(names[0], error) if names else error) from None
        finally:
            draft.origin = ""
        named = tuple(Value(draft, each) for each in names)
        return named if isinstance(result, tuple) else named[0]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        try:
            return partial(self.op, lookup(self._draft.registry or GLOBAL, op))
        except OpError as error:
            raise UnknownOp(str(error), op=op) from None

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


def _copy_of(value: Any) -> Array:
    return np.array(as_array(Input("value", EVERY_DTYPE, host=True), value))
