"""How a registry op becomes standard ONNX. Each form is in `operators/`, beside its converter.

    @exports("not_equals")
    def not_equals(node: OpNode) -> Value:
        return node.onnx("Not", node.emit("equals", *node.inputs))

`node.onnx` adds an operator, and `node.mapped` the one that `maps` pairs with the op, which is the
whole form where none is stated. `node.emit` and a Value's `+ - * / @` add ops, which are exported
in turn. A form returns a Value or one for each output, and they are cast to the op's dtypes.

A form gives way by raising `NoFormError`, as `node.onnx` does for an operator, attribute or dtype
that the opset lacks, or by asking a Value for what is not known. The op's formula or definition is
then tried, so an op that has one of those needs no form.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from opsreg.core.dtypes import FLOAT64, INT64, INTEGERS, REALS, DType, as_dtypes, promote
from opsreg.core.opdef import OpDef
from opsreg.core.spec import TensorSpec
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import Spec
from opsreg.onnx.converters import PAIR_OF_OP, Pair, Spelt, without_absent_end
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import Schema
from opsreg.onnx.standard import (
    NoFormError,
    add_standard,
    attribute_protos,
    newest_schema,
    standard_schema,
)

__all__ = ["NoFormError", "OpNode", "exports"]


@attrs.frozen
class OpNode:
    """What a form is given."""

    op: OpDef
    inputs: tuple[Any, ...]
    """A Value for each input, or None if it is absent."""
    attributes: Mapping[str, Any]
    outputs: tuple[Spec, ...]
    opset: int
    draft: Draft

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def mapped(self, *inputs: Any, outputs: int | None = None, **changes: Any) -> Any:
        """Add the operator that is paired with the op, on these inputs or else on the node's.

        It gets the node's attributes, after `changes`. One that it lacks must have its default,
        or be changed to None.
        """
        pair, attributes = PAIR_OF_OP[self.op.name], {}
        defaults = {each.name: each.default for each in self.op.attributes}
        known = newest_schema(pair.domain, pair.op_type, self.opset).attribute_types
        for name, value in {**self.attributes, **changes}.items():
            theirs, values, only = pair.spellings.get(name, Spelt(name))
            if values and value is not None:
                spellings = {meaning: spelling for spelling, meaning in values.items()}
                require(not only or value in spellings, f"{pair.op_type} has no {name} {value!r}")
                value = spellings.get(value, value)
            if theirs in known or value != defaults.get(name):
                attributes[theirs] = value
        given, shaped = inputs or self.inputs, self.scalar if pair.scalars else self.vector
        slots = self.op.input_slots(len(self.inputs))
        given = tuple(shaped(x) if part.host else x for part, x in zip(slots, given, strict=False))
        count = outputs or len(self.outputs)
        return self.onnx(pair.op_type, *given, outputs=count, domain=pair.domain, **attributes)

    def emit(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        """Add a registry op, called as with `execute`."""
        return self.draft.op(op, *inputs, **attributes)

    def onnx(
        self, op_type: str, /, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> Any:
        """Add a standard operator. Gives a Value, or a tuple for several outputs.

        An input that is no Value becomes a constant. Inputs that must share a dtype are promoted,
        and integers are cast where only int64 will do.
        """
        schema = standard_schema(domain, op_type, self.opset)
        given = without_absent_end(inputs)
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in given]
        template = onnx.helper.make_node(op_type, [], ["y"] * outputs, domain=domain)
        template.attribute.extend(attribute_protos(schema, attributes))
        results = add_standard(self.draft, schema, template, self._conformed(schema, values))
        return results[0] if outputs == 1 else results

    def _conformed(self, schema: Schema, inputs: Sequence[Any]) -> list[Any]:
        conformed = list(inputs)
        alike = defaultdict(list)
        for position, x in enumerate(inputs):
            if known_dtype(x) is not None:
                formal = schema.inputs[min(position, len(schema.inputs) - 1)]
                types = schema.types_of(formal)
                only_indices = types <= {"tensor(int32)", "tensor(int64)"}
                if only_indices and x.dtype in INTEGERS and f"tensor({x.dtype})" not in types:
                    wide = "tensor(int64)" in types
                    conformed[position] = self.cast(x, INT64 if wide else np.dtype(np.int32))
                if formal.is_homogeneous:
                    alike[formal.type_str].append(position)
        for positions in alike.values():
            dtypes = {conformed[position].dtype for position in positions}
            if len(dtypes) > 1 and all(dtype in REALS for dtype in dtypes):
                for position in positions:
                    conformed[position] = self.cast(conformed[position], promote(*dtypes))
        return conformed

    def constant(self, value: Any, dtype: Any = None) -> Value:
        array = np.array(value, dtype)
        is_empty_list = not array.size and not isinstance(value, np.ndarray) and dtype is None
        return self.draft.constant(array.astype(INT64) if is_empty_list else array)

    def cast(self, x: Any, dtype: DType) -> Any:
        """`x` in a dtype that holds its values, or to which a float is rounded."""
        if x is None or has_dtype(x, dtype):
            return x
        if x.is_constant and x.contents.size <= 64 and x.dtype in REALS and dtype in REALS:
            with np.errstate(all="ignore"):
                return self.constant(x.contents.astype(dtype))
        return self.onnx("Cast", x, to=dtype)

    def number_like(self, value: float, x: Value) -> Any:
        """A scalar in the dtype of `x`, even if that is not known."""
        if (dtype := known_dtype(x)) is None:
            return self.onnx("CastLike", self.constant(value, FLOAT64), x)
        with np.errstate(over="ignore"):
            return self.constant(value, dtype)

    def vector(self, x: Any) -> Any:
        """A host input as ONNX takes it: a scalar there stands for a vector of one."""
        return self._reshaped(x, [-1])

    def scalar(self, x: Any) -> Any:
        """An input of one element, with no axes."""
        return self._reshaped(x, [])

    def _reshaped(self, x: Any, shape: list[int]) -> Any:
        if not isinstance(getattr(x, "spec", None), TensorSpec) or x.rank == len(shape):
            return x
        if x.is_constant:
            return self.constant(x.contents.reshape(shape))
        return self.onnx("Reshape", x, shape)

    def shape(self, x: Value, start: int = 0, end: int | None = None) -> Any:
        """`x.shape[start:end]` as a vector."""
        return self.emit("shape_of", x, start=start, end=end)

    def reshape(self, x: Value, *pieces: Any) -> Any:
        """`x` in the shape that these vectors and lists make together."""
        return self.emit("reshape", x, self.joined(*pieces))

    def joined(self, *pieces: Any) -> Any:
        vectors = [x if isinstance(x, Value) else self.constant(x, INT64) for x in pieces]
        if all(x.is_constant for x in vectors):
            return self.constant(np.concatenate([x.contents for x in vectors]))
        return vectors[0] if len(vectors) == 1 else self.onnx("Concat", *vectors, axis=0)


def known_dtype(x: Value | None) -> DType | None:
    return None if x is None else getattr(x.spec, "dtype", None)


def has_dtype(x: Value | None, dtypes: Any) -> bool:
    """Whether it is known to have one of these. `==` would not do: to NumPy, None is float64."""
    dtype = known_dtype(x)
    return dtype is not None and dtype in as_dtypes(dtypes)


def require(condition: object, reason: str) -> None:
    """Give way, for this reason, unless the condition holds."""
    if not condition:
        raise NoFormError(reason)


Form: TypeAlias = Callable[[OpNode], Any]
F = TypeVar("F", bound=Form)

FORMS: dict[str, Form] = {}


def exports(*ops: str, operator: str | None = None) -> Callable[[F], F]:
    """Use the decorated function for these built-in ops. `operator` pairs them for export alone."""

    def register(form: F) -> F:
        for op in ops:
            FORMS[op] = form
            if operator:
                PAIR_OF_OP[op] = Pair(operator, op)
        return form

    return register
