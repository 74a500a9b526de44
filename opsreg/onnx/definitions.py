"""A definition, expanded for export even where it reads sizes that only a run will know.

Such a size is traced as a number that the graph computes. Python can do arithmetic with it and
hand it to an op, but whatever would branch on it is refused, so the result holds for every size.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import attrs
import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, compute_dtype
from opsreg.core.errors import Undecided
from opsreg.core.opdef import Definition, OpDef
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import Dim, TensorSpec
from opsreg.graph.definitions import tracing
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Graph, Spec
from opsreg.graph.runtime.placement import reads_only_shapes
from opsreg.onnx.forms import SPELT_OUT, Form, NoFormError, OpNode, require

F = TypeVar("F", bound=Callable[..., Any])

_NEEDS_A_SIZE = "its definition needs a size that is not fixed"


def expanded_definition(node: OpNode) -> Any:
    specs: list[Spec] = []
    for part, x in zip(node.op.input_slots(len(node.inputs)), node.inputs, strict=True):
        require(x is None or x.spec is not None, f"the dtype of {part.name} is not known")
        spec = None if x is None else x.spec
        specs.append(attrs.evolve(spec, value=x.contents) if spec and part.host else spec)
    try:
        graph = tracing.traced(node.op, specs, node.attributes)
    except Undecided:
        graph = _traced_with_open_sizes(node, specs)
    return node.draft.inline(graph, [node.inputs[int(name)] for name in graph.inputs])


def spells_out(op: str) -> Callable[[F], F]:
    """Export a primitive and its gradient op as if the decorated function were their definition.

    The op's own operator is still preferred, in the opsets that have it.
    """

    def register(function: F) -> F:
        forward = attrs.evolve(lookup(BUILTINS, op), definition=Definition(function))
        standing_in = [forward]
        if forward.gradient is not None:
            derived = Definition(None, forward)
            standing_in.append(attrs.evolve(lookup(BUILTINS, forward.gradient), definition=derived))
        for each in standing_in:
            SPELT_OUT[each.name].append(Form(partial(_expanded_as, each), ()))
        return function

    return register


def _expanded_as(op: OpDef, node: OpNode) -> Any:
    return expanded_definition(attrs.evolve(node, op=op))


def _traced_with_open_sizes(node: OpNode, specs: Sequence[Any]) -> Graph:
    draft = _OpenTrace(node.op)
    slots = enumerate(zip(node.op.input_slots(len(specs)), specs, strict=True))
    inputs = [
        spec and (spec.contents if part.host else draft.traced(draft.input(str(position), spec)))
        for position, (part, spec) in slots
    ]
    try:
        outputs = tracing._outputs(node.op, draft, inputs, dict(node.attributes))
    except Exception as error:  # the user's function may do anything with what it takes for an int
        raise NoFormError(
            _NEEDS_A_SIZE if isinstance(error, Undecided) else f"{_NEEDS_A_SIZE}: {error}"
        ) from None
    graph = draft.graph([value.name for value in outputs])
    return graph.between(graph.inputs, graph.outputs)


def _arithmetic(apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def combined(a: Any, b: Any) -> Any:
        if not all(isinstance(x, _Number | int | float | np.number) for x in (a, b)):
            return NotImplemented
        draft = (a if isinstance(a, _Number) else b).value.draft
        values = [
            x.value if isinstance(x, _Number) else draft.constant(np.array(x)) for x in (a, b)
        ]
        is_whole = apply not in (operator.truediv, operator.pow)
        dtype = INT64 if is_whole and not any(x.dtype in FLOATS for x in values) else FLOAT64
        return _Number(apply(*(x if x.dtype == dtype else x.astype(dtype) for x in values)))

    return combined, lambda a, b: combined(b, a)


@attrs.frozen(eq=False)
class _Number:
    """Stands for a Python number that depends on an open size."""

    value: Any
    """A scalar, in int64 or float64."""
    dim: Dim = None

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __array_ufunc__ = None

    def __neg__(self) -> Any:
        return _Number(-self.value)

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, _Number) and self.dim is not None and self.dim == other.dim
        return is_same or self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Undecided(_NEEDS_A_SIZE)

    __bool__ = __index__ = __int__ = __float__ = __array__ = __str__ = __format__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse


@attrs.frozen(repr=False, eq=False)
class _OpenValue(tracing.Traced):
    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.size, range(self.rank)))

    def size(self, axis: int) -> Any:
        dim = self._tensor("rank").shape[axis]
        if isinstance(dim, int):
            return dim
        return _Number(
            self.draft.op("gather", self.draft.op("shape_of", self), np.array(axis)), dim
        )


class _OpenTrace(tracing._Trace):
    def traced(self, given: Any) -> tracing.Traced:
        return _OpenValue(self, super().traced(given).name)

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        op = op if isinstance(op, OpDef) else self._callee(op)
        if reads_only_shapes(op) and getattr(inputs[0].spec, "size", None) is None:
            return self.traced(Draft.op(self, op, *inputs, **attributes))
        dtypes = [x.dtype for x in inputs if isinstance(x, Value) and x.spec is not None]
        floats = [dtype for dtype in dtypes if dtype in FLOATS]
        by_name = {name: self._operand_for(x, floats) for name, x in attributes.items()}
        result = super().op(op, *(self._operand_for(x, floats) for x in inputs), **by_name)
        if op.name == "reshape" and len(inputs) == 2 and _holds_a_number(inputs[1]):
            self.specs[result.name] = TensorSpec(map(_as_dim, inputs[1]), result.dtype)
        return result

    def _operand_for(self, given: Any, floats: Sequence[Any]) -> Any:
        """A number takes the dtype of the floats beside it, and a list of sizes is a vector."""
        if isinstance(given, _Number):
            return given.value.astype(compute_dtype(*floats)) if floats else given.value
        if not _holds_a_number(given):
            return given
        parts = [
            self.op("reshape", x.value, [1]) if isinstance(x, _Number) else np.array([x], INT64)
            for x in given
        ]
        return self.op("concat", *parts)


def _holds_a_number(given: Any) -> bool:
    return isinstance(given, tuple | list) and any(isinstance(x, _Number) for x in given)


def _as_dim(size: Any) -> Dim:
    return size.dim if isinstance(size, _Number) else size if size > 0 else None
