"""The names that a model file gives to dimensions, which promise nothing."""

from typing import Any

from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import OptionalSpec, SequenceSpec, Spec, UnrankedSpec


class Label(str):
    """The name of one axis of one value. Exporters give one name to axes of different sizes.

    It equals its text, but not the label of another axis, so no rule or pass takes the two axes
    for equally long, and feeds need not agree on them.
    """

    place: tuple[str, int]

    def __new__(cls, text: str, place: tuple[str, int]) -> "Label":
        label = super().__new__(cls, text)
        label.place = place
        return label

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Label) and other.place != self.place:
            return False
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Label, (str(self), self.place)


def labelled(spec: Spec, value: str) -> Spec:
    """What a file declares for this value, with labels for its names."""
    if isinstance(spec, SequenceSpec | OptionalSpec):
        return type(spec)(labelled(spec.element, value))
    if not isinstance(spec, TensorSpec):
        return spec
    dims = enumerate(spec.shape)
    shape = [Label(dim, (value, axis)) if isinstance(dim, str) else dim for axis, dim in dims]
    return TensorSpec(shape, spec.dtype)


def filled_in(spec: Spec, more: Spec) -> Spec:
    """`spec`, with what `more` says wherever it says nothing."""
    if isinstance(spec, SequenceSpec | OptionalSpec) and type(more) is type(spec):
        return type(spec)(filled_in(spec.element, more.element))
    if spec is None or (isinstance(spec, UnrankedSpec) and isinstance(more, TensorSpec)):
        return more
    if not isinstance(spec, TensorSpec) or not isinstance(more, TensorSpec):
        return spec
    if spec.rank != more.rank or None not in spec.shape:
        return spec
    pairs = zip(spec.shape, more.shape, strict=True)
    return TensorSpec([other if dim is None else dim for dim, other in pairs], spec.dtype)
