"""A handle on one value of a graph under construction."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Protocol

import attrs
import numpy as np

from opsreg.catalogue.elementwise.arithmetic import as_small_fraction, true_divide
from opsreg.core.dtypes import BOOL, FLOAT64, FLOATS, Array, DType
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef, Symbolic
from opsreg.core.spec import Shape, TensorSpec
from opsreg.graph.ir import ContainerSpec, Spec, Unknown, UnrankedSpec, describe
from opsreg.graph.methods import ArrayMethods
from opsreg.graph.subscripts import indexed

CANNOT_BRANCH = (
    "Python cannot branch on or read a value that is not computed yet: "
    "choose with ops.select(condition, a, b), and combine conditions with & and |"
)
_ON_TRUTHS = {"add": "boolean_or", "multiply": "boolean_and"}


class Owner(Protocol):
    """What a value needs of the draft that it belongs to."""

    specs: dict[str, Spec]
    constants: dict[str, Array]
    pinned: set[str]

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any: ...

    def meets(self, other: Any) -> None: ...


def _dtype_if_known(x: Any) -> str | None:
    dtype = getattr(x.spec if isinstance(x, Value) else x, "dtype", None)
    return getattr(dtype, "name", None)


def _is_truth(x: Any) -> bool:
    return isinstance(x, bool) or _dtype_if_known(x) == "bool"


def _as_number(x: Any, beside: Any) -> Any:
    """As in NumPy, a boolean is 0 or 1 in the dtype of the number beside it."""
    if not _is_truth(x) or _is_truth(beside) or isinstance(beside, str | None):
        return x
    if isinstance(x, bool):
        return int(x)
    dtype = _dtype_if_known(beside) or ("int64" if isinstance(beside, int) else "float64")
    is_known = not isinstance(beside, Value) or beside.spec is not None
    return x.astype(dtype if is_known else np.uint8)


def _called(x: Any, y: Any, op: str | OpDef) -> Any:
    return (x if isinstance(x, Value) else y).draft.op(op, x, y)


def _quotient(x: Any, y: Any) -> Any:
    """True division. Unlike the op `divide`, it gives float64 for integers."""
    if not any(_dtype_if_known(each) in FLOATS.names for each in (x, y)):
        if any(isinstance(each, Value) and each.spec is None for each in (x, y)):
            return _called(x, y, true_divide)
        x, y = (each.astype(FLOAT64) if isinstance(each, Value) else each for each in (x, y))
    return _called(x, y, "divide")


def _floor_quotient(x: Any, y: Any) -> Any:
    """The quotient rounded towards 0, less 1 where C's remainder is not Python's."""
    remainder = x % y
    if remainder.dtype in FLOATS:
        c_remainder = _called(x, y, "fmod")
        whole = remainder.draft.op("rint", (x - c_remainder) / y) - (c_remainder != remainder)
        return whole.draft.op("select", y == 0, x / y, whole)
    quotient = _called(x, y, "divide")
    return quotient - (x - quotient * y != remainder)


def _operator(op: Any, *, reflected: bool = False) -> Any:
    """`op` is a name, or a function of the two operands."""

    def apply(self: "Value", other: Any) -> Any:
        x, y = (other, self) if reflected else (self, other)
        if op in _ON_TRUTHS and _is_truth(x) and _is_truth(y):
            return self.draft.op(_ON_TRUTHS[op], x, y)
        x, y = _as_number(x, y), _as_number(y, x)
        return op(x, y) if callable(op) else self.draft.op(op, x, y)

    return apply


def _logic(name: str) -> Any:
    def apply(self: "Value", other: Any) -> Any:
        return self.draft.op(f"{'boolean' if self._may_be_bool else 'bitwise'}_{name}", self, other)

    return apply


@attrs.frozen(repr=False, eq=False)
class Value(Symbolic, ArrayMethods):
    """Stands for an array that the graph will compute. Operators, `[]` and `opsreg.ops` add nodes.

    A property raises an OpError if what it asks cannot be known yet.
    """

    draft: Owner
    name: str

    @property
    def spec(self) -> Spec:
        """All that is known. This property never raises."""
        return self.draft.specs.get(self.name)

    def _tensor(self, what: str) -> TensorSpec:
        spec = self.spec
        if isinstance(spec, ContainerSpec):
            raise OpError(f"{self.name}: expected a tensor, got {describe(spec)}")
        if not isinstance(spec, TensorSpec):
            raise Unknown(self.name, what)
        return spec

    @property
    def dtype(self) -> DType:
        spec = self.spec
        return (spec if isinstance(spec, UnrankedSpec) else self._tensor("dtype")).dtype

    @property
    def rank(self) -> int:
        return self._tensor("rank").rank

    ndim = rank

    @property
    def shape(self) -> Shape:
        """Each dimension is a size, a name or None."""
        return self._tensor("rank").shape

    def size(self, axis: int) -> int:
        """The actual length of one axis."""
        if not -self.rank <= axis < self.rank:
            raise OpError(f"{self.name}: expected an axis {axis}, got {describe(self.spec)}")
        dim = self._tensor("rank").shape[axis]
        if not isinstance(dim, int):
            raise Unknown(self.name, "shape")
        return dim

    @property
    def sizes(self) -> tuple[int, ...]:
        """The actual shape."""
        return tuple(map(self.size, range(self.rank)))

    @property
    def is_constant(self) -> bool:
        return self.name in self.draft.constants

    @property
    def contents(self) -> Array:
        """The elements, as a read-only NumPy array."""
        if not self.is_constant:
            raise Unknown(self.name, "contents")
        self.draft.pinned.add(self.name)
        return self.draft.constants[self.name]

    def record(self, op: str | OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self.draft.op(op, *inputs, **keywords)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator(_quotient), _operator(_quotient, reflected=True)
    __floordiv__ = _operator(_floor_quotient)
    __rfloordiv__ = _operator(_floor_quotient, reflected=True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __rpow__ = _operator("pow", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__ = __rand__ = _logic("and")
    __or__ = __ror__ = _logic("or")
    __xor__ = __rxor__ = _logic("xor")
    __array_ufunc__ = None  # so that `array + value` comes here, not to NumPy

    def __neg__(self) -> Any:
        return self.draft.op("neg", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> Any:
        return self.draft.op("abs", self)

    def __invert__(self) -> Any:
        return self.draft.op("boolean_not" if self._may_be_bool else "toggle_bits", self)

    def __pow__(self, power: Any) -> Any:
        is_tensor = isinstance(self.spec, TensorSpec | UnrankedSpec)
        is_float = is_tensor and self.dtype in FLOATS
        if is_tensor and not is_float and isinstance(power, float) and not power.is_integer():
            return self.astype(FLOAT64) ** power  # the op would cut a root down to an integer
        if is_float and isinstance(power, Real) and (fraction := as_small_fraction(float(power))):
            return self.draft.op("rational_pow", self, **fraction)
        return self.draft.op("pow", self, power)

    def __getitem__(self, index: Any) -> Any:
        return indexed(self, index)

    def __iter__(self) -> Iterator[Any]:
        """One split, whose gradient is one join. That of each slice would be as large as all."""
        return iter(self.draft.op("unstack", self, axis=0) if self.size(0) else ())

    @property
    def _may_be_bool(self) -> bool:
        return self.spec is None or self.dtype == BOOL

    def __bool__(self) -> bool:
        if isinstance(self.spec, TensorSpec | UnrankedSpec) and self.dtype == BOOL:
            raise OpError(CANNOT_BRANCH)
        return True

    def __eq__(self, other: Any) -> Any:
        return self._compared("equals", other)

    def __ne__(self, other: Any) -> Any:
        return self._compared("not_equals", other)

    def __hash__(self) -> int:
        return hash(self.name)

    def _beside_a_number(self, op: str, other: Any) -> Any:
        return _operator(op)(self, other)

    def _compared(self, op: str, other: Any) -> Any:
        is_same = isinstance(other, Value) and (other.draft, other.name) == (self.draft, self.name)
        truth = is_same == (op == "equals")
        try:
            return _Comparison(self.draft, self._beside_a_number(op, other).name, truth)
        except OpError:
            if isinstance(other, Value | str | None):
                return truth
            raise

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {describe(self.spec)}>"


@attrs.frozen(repr=False, eq=False)
class _Comparison(Value):
    """What `==` and `!=` give. To `if`, `in` and dicts it says if two handles are the same."""

    truth: bool

    def __bool__(self) -> bool:
        return self.truth
