"""How an ONNX operator becomes registry ops. The converters are in `operators/`.

    maps("GroupedMatMul", "grouped_matmul", transpose_weights="transB")

    @converts("Softmax", until=12)                  # opsets, ends included; also since=, domain=
    def flattened_softmax(node: OnnxNode) -> Value:
        (x,) = node.inputs                          # one for each in the schema, None if absent
        rows = node.emit("flatten_2d", x, axis=node["axis"])
        return node.emit("reshape", node.mapped(rows, axis=-1), node.emit("shape_of", x))

`maps` pairs an operator with an op, for loading and for export. A converter that is stated after
it takes over in its opsets, and says only what differs: `node.mapped` does the rest.

A converter returns a Value, or a sequence with one for each output. Those that the model does not
use (`node.wants(i)`) may be None or left off the end. It refuses a node by raising an OpError.

A Value has `.dtype`, `.rank`, `.shape` (sizes, names or None), `.size(axis)` and `.sizes` (actual
sizes), `.contents` (a NumPy array) and `.is_constant`, and `+ - * / @` emit ops. Just ask: when
the answer is not known yet, the converter is abandoned and called again later, at the latest on
the actual arrays, so it must have no side effects. Dtypes and ranks are known before a Session
optimises, and cost nothing. Sizes and contents may be known only at run time, which is slow and
hides the node from fusion and gradients: where they can vary, prefer a host input of the op.

An operator without a converter for its opset runs through its function body.
"""

import importlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs
import numpy as np

from opsreg.core.dtypes import as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, lookup
from opsreg.graph.draft import Draft, Value
from opsreg.onnx.tensors import dtype_of

__all__ = ["OnnxNode", "Spelt", "Value", "converts", "dtype_of", "maps", "unset"]


class Spelt(NamedTuple):
    """ONNX's name for an attribute, and those of its values that stand for others of ours."""

    name: str
    values: Mapping[Any, Any] = {}
    only: bool = False
    """Whether it has no other values."""


def unset(name: str, value: Any = 0) -> Spelt:
    """An attribute in which this value means that none is given."""
    return Spelt(name, {value: None})


class Pair(NamedTuple):
    op_type: str
    op: str
    domain: str = ""
    spellings: Mapping[str, Spelt] = {}
    """By our names, the attributes that ONNX does not have under the same name and values."""
    scalars: bool = False
    """Whether ONNX takes the op's host inputs as scalars, rather than as vectors."""


PAIR_OF_OPERATOR: dict[str, Pair] = {}
PAIR_OF_OP: dict[str, Pair] = {}


@attrs.frozen
class OnnxNode:
    """What a converter is given."""

    op_type: str
    opset: int
    """The version of the operator's domain that the model imports."""
    inputs: tuple[Any, ...]
    """A Value for each input of this opset's schema, or None if absent. Variadic ones run on."""
    attributes: Mapping[str, Any]
    """The node's attributes, and the schema's defaults for the rest."""
    wanted: tuple[bool, ...]
    """For each output that the node lists, whether it has a name."""
    draft: Draft
    label: str = ""
    """What tells it from the model's other nodes, however often it is converted."""

    def __getitem__(self, attribute: str) -> Any:
        """A number, str, tuple or NumPy array. None if it is absent and has no default."""
        return self.attributes.get(attribute)

    def get(self, attribute: str, default: Any) -> Any:
        return self.attributes.get(attribute, default)

    def one_of(self, attribute: str, choices: Collection[Any]) -> Any:
        """The attribute, which must have one of these values."""
        if (value := self[attribute]) not in choices:
            named = ", ".join(repr(each) for each in choices if each is not None)
            raise Mismatch(attribute, f"one of {named}", repr(value))
        return value

    def input(self, position: int) -> Any:
        """An input that some opsets lack: a Value or None."""
        return self.inputs[position] if position < len(self.inputs) else None

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    @property
    def output_count(self) -> int:
        return len(self.wanted)

    def emit(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        """Add a registry op, called as with `execute`. Gives a Value, or a tuple for several.

        An input is a Value, None, or an array, list or number, which becomes a constant; a number
        takes the dtype of the Values beside it. An attribute of None keeps the op's default, 0 and
        1 will do for a bool, and ONNX's number of an element type for a dtype.
        """
        declared = lookup(self.draft.registry or GLOBAL, op)
        kinds = {each.name: each.kind for each in declared.attributes}
        given = {
            name: _as_kind(value, kinds.get(name))
            for name, value in attributes.items()
            if value is not None
        }
        return self.draft.op(declared, *inputs, **given)

    def mapped(self, *inputs: Any, **changes: Any) -> Any:
        """Add the op that `maps` pairs with the operator, on these inputs or else on the node's.

        It gets those of the node's attributes that it has, even as inputs, and then `changes`.
        """
        pair = PAIR_OF_OPERATOR[self.op_type]
        op = lookup(self.draft.registry or GLOBAL, pair.op)
        given = {each.name: self.attributes.get(each.name) for each in op.attributes}
        given |= {part.name: self.attributes.get(part.name) for part in op.inputs}
        for ours, (theirs, values, only) in pair.spellings.items():
            value = self.one_of(theirs, values) if only else self[theirs]
            given[ours] = values.get(value, value) if values else value
        return self.emit(op, *without_absent_end(inputs or self.inputs), **given | changes)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        return self.draft.constant(np.array(value, None if dtype is None else as_dtype(dtype)))


def without_absent_end(inputs: Sequence[Any]) -> Sequence[Any]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    return inputs


def _as_kind(value: Any, kind: str | None) -> Any:
    if type(value) is int and kind in ("bool", "dtype"):
        return bool(value) if kind == "bool" else dtype_of(value)
    return value


Converter: TypeAlias = Callable[[OnnxNode], Any]
C = TypeVar("C", bound=Converter)

_CONVERTERS: dict[tuple[str, str], list[tuple[range, Converter]]] = defaultdict(list)
_NEWEST = 2**31
_AREAS = {
    "": "elementwise shape linalg nn reduce windows control quantize image data training microsoft",
    "ai.onnx.ml": "ml ml_models ml_trees",
    "ai.onnx.preview.training": "training",
    "com.microsoft": "microsoft microsoft_attention microsoft_quantized",
}
"""Each domain's modules in `operators/`, the commonest first. Few models need them all."""
_unfinished: set[str] = set()
"""The areas that another thread is importing, or whose import Ctrl-C cut short."""


def converts(
    *op_types: str, since: int = 1, until: int = _NEWEST, domain: str = ""
) -> Callable[[C], C]:
    """Use the decorated function for these operators, in the opsets from `since` to `until`."""

    def register(converter: C) -> C:
        for op_type in op_types:
            _CONVERTERS[domain, op_type].insert(0, (range(since, until + 1), converter))
        return converter

    return register


def maps(
    op_type: str,
    op: str,
    /,
    *,
    since: int = 1,
    domain: str = "",
    scalars: bool = False,
    **attributes: str | Spelt,
) -> None:
    """The operator is this op, on the same inputs and with attributes of the same names.

    Keywords pair our other attributes with ONNX's. Of two pairs for one op or operator, the later
    counts.
    """
    spellings = {ours: Spelt(x) if isinstance(x, str) else x for ours, x in attributes.items()}
    PAIR_OF_OPERATOR[op_type] = PAIR_OF_OP[op] = Pair(op_type, op, domain, spellings, scalars)
    converts(op_type, since=since, domain=domain)(OnnxNode.mapped)


def converter_for(domain: str, op_type: str, opset: int) -> Converter | None:
    for area in _AREAS.get(domain, "").split():
        if (domain, op_type) in _CONVERTERS and not _unfinished:
            break
        _import(area)
    for opsets, converter in _CONVERTERS.get((domain, op_type), ()):
        if opset in opsets:
            return converter
    return None


def import_operators() -> None:
    for area in " ".join(_AREAS.values()).split():
        _import(area)


@cache
def _import(area: str) -> None:
    _unfinished.add(area)
    importlib.import_module(f"opsreg.onnx.operators.{area}")
    _unfinished.discard(area)
