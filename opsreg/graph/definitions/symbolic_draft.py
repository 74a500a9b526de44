"""A draft whose values have symbols for sizes, and whose ops take symbols for numbers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, cast

import attrs
import numpy as np

from opsreg.catalogue.composing import is_open
from opsreg.core.dtypes import INT64, INTEGERS, Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, Registry, lookup
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.execution import execute
from opsreg.graph.definitions.sizes import OUTPUT_SIZES, Path
from opsreg.graph.definitions.symbols import (
    Known,
    Open,
    Symbol,
    applied,
    examples,
    plain,
    proved_size,
    symbols_in,
)
from opsreg.graph.definitions.tape import Call, SizeOf, Tape, Variable, mapped
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import ABSENT, Node, Spec
from opsreg.graph.runtime.placement import reads_only_shapes, stand_in
from opsreg.graph.value import CANNOT_BRANCH


@attrs.frozen(repr=False, eq=False)
class Traced(Value):
    """A value inside a definition. Its sizes pass for plain integers."""

    @property
    def spec(self) -> Spec:
        return cast(SymbolicDraft, self.draft).spec_with_symbols(self.name)

    def __len__(self) -> int:
        return self.size(0)

    def __bool__(self) -> NoReturn:
        raise OpError(CANNOT_BRANCH)

    __int__ = __float__ = __index__ = __bool__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise OpError("NumPy cannot read a value that is not computed yet: use opsreg.ops")

    def __pow__(self, power: Any) -> Any:
        """Only whole and half powers have steps of their own, so no other need be looked at."""
        is_number = isinstance(power, int | float)
        if symbols_in(power) and (not is_number or is_open(power) or power * 2 % 1 != 0):
            return self.draft.op("pow", self, power)
        return Value.__pow__(self, power)

    def _compared(self, op: str, other: Any) -> Any:
        return NotImplemented if other is None else self._beside_a_number(op, other)


class SymbolicDraft(Draft):
    """With a tape, known sizes are symbols too, and it records how the graph follows from them."""

    def __init__(
        self, registry: Registry | None, path: Path, tape: Tape | None, *, is_users: bool
    ) -> None:
        super().__init__(registry)
        self.path, self.tape, self.is_users = path, tape, is_users
        self.is_finished = False
        self.has_formatted = False
        """Whether the function has made text of an open size, which does for an error only."""
        self.host_inputs: set[str] = set()
        """Those that are values. The tape holds for any contents, unless the function looks."""
        self._symbolic_specs: dict[str, TensorSpec] = {}
        self._contents: dict[str, Any] = {}
        """What is proved of the elements of operands that come from open sizes."""

    def value(self, name: str) -> Value | None:
        return None if name == ABSENT else Traced(self, name)

    def spec_with_symbols(self, name: str) -> Spec:
        spec = self.specs.get(name)
        if self.tape and name in self.host_inputs:
            self.tape.is_reusable = False
        if isinstance(spec, TensorSpec) and name not in self._symbolic_specs:
            shape = tuple(self._symbol(name, *each) for each in enumerate(spec.shape))
            self._symbolic_specs[name] = attrs.evolve(spec)
            object.__setattr__(self._symbolic_specs[name], "shape", shape)  # past its converter
        return self._symbolic_specs.get(name, spec)

    def _symbol(self, name: str, axis: int, dim: Any) -> Any:
        if isinstance(dim, int):
            return Known(self, dim, SizeOf(name, axis)) if self.tape else dim

        def computed() -> Any:
            return self.op("gather", self._node("shape_of", Traced(self, name)), np.array(axis))

        return Open(self, 1, computed, self.path.size(dim))

    def sources(self, given: Any) -> Any:
        """For the tape. An array is copied, since the function may change it later."""

        def source(x: Any) -> Any:
            if isinstance(x, Symbol):
                return x.source if x.draft is self else x.plain()
            return x.copy() if isinstance(x, np.ndarray) else x

        return mapped(source, given)

    def traced(self, given: Any, dtype: Any = None) -> Traced:
        """A value for a number or an array, in its own dtype unless another is given."""
        if isinstance(given, Open):
            given = given.computed()
        elif not isinstance(given, Value):
            if not isinstance(given, np.ndarray | np.generic | int | float):
                raise OpError(f"expected it to return values, got {type(given).__name__}")
            given = self._element(given, dtype)
        if given.draft is not self:
            raise OpError(f"expected it to return its own values, got {given!r} of another graph")
        value = Traced(self, given.name)
        return value if dtype is None or value.dtype == dtype else value.astype(dtype)

    def constant(self, array: Array, name: str | None = None) -> Value:
        value = super().constant(array, name)
        if self.tape:
            self.tape.constants[value.name] = array
        return value

    def _varying(self, name: str, given: Any) -> str:
        """The operand for `given`, of whose examples the constant of this name was made."""
        symbols = symbols_in(given)
        if not symbols:
            return name
        dtype = self.constants[name].dtype
        if not any(isinstance(x, Open) for x in symbols):
            assert self.tape is not None
            del self.tape.constants[name]
            self.tape.steps.append(Variable(name, self.sources(given), dtype))
            return name
        proved: Any
        if isinstance(given, Open):
            value = self.traced(given, dtype)
            proved = given.proved if isinstance(given, np.ndarray) else [given.proved]
        else:
            parts = (self.op("expand_dims", self._element(x, dtype), [0]) for x in given)
            value = self.op("concat", *parts)
            proved = list(map(proved_size, given)) if value.rank == 1 else None
        self._contents[value.name] = proved if dtype in INTEGERS else None
        return str(value.name)

    def _element(self, given: Any, dtype: Any) -> Value:
        constant = self.constant(np.array(examples(given), dtype))
        return Traced(self, self._varying(constant.name, given))

    def _operands(self, op: OpDef, arranged: Sequence[Any]) -> tuple[str, ...]:
        names = super()._operands(op, examples(arranged))
        return tuple(map(self._varying, names, arranged))

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        if inputs and reads_only_shapes(op):
            return self._read_shape(op, self.traced(inputs[0]), attributes)
        return self._node(op, *inputs, **attributes)

    def _node(self, op: str | OpDef, /, *inputs: Any, **keywords: Any) -> Any:
        op = lookup(BUILTINS, op)
        names = {each.name for each in op.attributes}
        varying = {name: x for name, x in keywords.items() if name in names and symbols_in(x)}
        if any(isinstance(x, Open) for x in symbols_in(varying)):
            self.path.refuse()
        try:
            results = super().op(op, *inputs, **keywords | examples(varying))
        except Exception:  # the function may catch it, and so branch
            if self.tape:
                self.tape.is_reusable = False
            raise
        if self.tape and varying:
            self.tape.attributes[id(self.nodes[-1].attributes)] = self.sources(varying)
        return mapped(self.traced, results)

    def _read_shape(self, op: Any, x: Traced, attributes: Mapping[str, Any]) -> Any:
        """A NumPy array, as a call on an array gives."""
        attributes = plain(attributes)
        symbols = symbols_in(x.shape)
        if not any(isinstance(size, Open) for size in symbols):
            read = partial(_shape_reading, op, x.dtype, attributes)
            return applied(read, *x.shape)
        value = self._node(op, x, **attributes)
        read_sizes = x.shape[attributes.get("start", 0) : attributes.get("end")]
        return Open.of(value, list(map(proved_size, read_sizes)) if value.rank else None)

    def on_numbers(self, op: OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A call on symbols and plain arrays. Its results pass for NumPy arrays."""
        symbols = symbols_in((inputs, keywords))
        if any(isinstance(x, Open) for x in symbols):
            return mapped(Open.of, self.op(op, *inputs, **keywords))
        if "out" in keywords:
            return _executed(op, *plain((inputs, keywords)))
        return symbols[0]._applied(partial(_executed, op), (inputs, keywords))

    def add(self, node: Node) -> None:
        super().add(node)
        if self.tape:
            self.tape.steps.append(Call(node, self.tape.outline(node, self)))
            self.tape.is_reusable &= self.nodes[-1:] == [node]  # else it gave way to others

    def _define(self, name: str, spec: Spec) -> Value:
        """Every size has a name, so that it is known again wherever a shape rule hands it on."""
        if isinstance(spec, TensorSpec) and None in spec.shape and not self.tape:
            shape = [self.path.dim(None) if dim is None else dim for dim in spec.shape]
            spec = attrs.evolve(spec, shape=shape)
        return super()._define(name, spec)

    def _infer(self, op: OpDef, names: Sequence[str], bound: Mapping[str, Any]) -> Sequence[Spec]:
        specs = super()._infer(op, names, bound)
        y = specs[0] if specs else None
        if self.tape or op.home is not BUILTINS or op.name not in OUTPUT_SIZES:
            return specs
        if not isinstance(y, TensorSpec) or None not in y.shape:
            return specs
        parts = list(zip(op.input_slots(len(names)), names, strict=True))
        if any(
            part.host and name and getattr(self.specs[name], "size", None) is None
            for part, name in parts
        ):
            return specs
        operands = [self._sizes(name, part.host) for part, name in parts]
        sizes = OUTPUT_SIZES[op.name](*operands, **bound)
        pairs = zip(y.shape, sizes, strict=True)
        return [TensorSpec([self.path.dim(n) if dim is None else dim for dim, n in pairs], y.dtype)]

    def _sizes(self, name: str, is_host: bool) -> Any:
        spec = self.specs.get(name)
        if not isinstance(spec, TensorSpec):
            return None
        if not is_host:
            return list(map(self.path.size, spec.shape))
        if name in self.constants and spec.rank < 2:
            return list(map(proved_size, self.constants[name].ravel()))
        return self._contents.get(name) or [None] * (spec.size or 0)


def _executed(op: OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    return execute(op, *inputs, **keywords)


def _shape_reading(op: OpDef, dtype: Any, attributes: Mapping[str, Any], *shape: int) -> Array:
    return execute(op, stand_in(TensorSpec(shape, dtype)), **attributes).astype(INT64)
