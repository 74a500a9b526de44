"""A handle on one value of a graph under construction."""

from typing import Any, Protocol

import attrs

from opsreg.core.dtypes import Array, DType
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.spec import Shape, TensorSpec
from opsreg.graph.ir import OptionalSpec, SequenceSpec, Spec, Unknown, UnrankedSpec, describe


class Owner(Protocol):
    """What a value needs of the draft that it belongs to."""

    specs: dict[str, Spec]
    constants: dict[str, Array]
    pinned: set[str]

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any: ...


def _operator(op: str, *, reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> Any:
        return self.draft.op(op, *((other, self) if reflected else (self, other)))

    return apply


@attrs.frozen(repr=False)
class Value:
    """Stands for an array that the graph will compute. `+ - * / @` add nodes.

    A property raises an OpError if what it asks cannot be known yet.
    """

    draft: Owner
    name: str

    @property
    def spec(self) -> Spec:
        """All that is known. This property never raises."""
        return self.draft.specs[self.name]

    def _tensor(self, what: str) -> TensorSpec:
        spec = self.spec
        if isinstance(spec, SequenceSpec | OptionalSpec):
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

    @property
    def shape(self) -> Shape:
        """Each dimension is a size, a name or None."""
        return self._tensor("rank").shape

    def size(self, axis: int) -> int:
        """The actual length of one axis."""
        if not -self.rank <= axis < self.rank:
            raise OpError(f"{self.name}: expected an axis {axis}, got shape {self.shape}")
        dim = self.shape[axis]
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

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __array_ufunc__ = None  # so that `array + value` comes here, not to NumPy

    def __neg__(self) -> Any:
        return self * -1

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {describe(self.spec)}>"
