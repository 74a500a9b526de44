"""What `diff` gives."""

from collections.abc import Mapping
from typing import Any

import attrs
import onnx


@attrs.frozen(kw_only=True, eq=False)
class Divergence:
    """A node whose results differ by more than rounding explains."""

    node: str
    op: str
    message: str
    errors: Mapping[str, float]
    """By side, the largest distance from the float64 result where the two differ, if known."""
    nearer: str | None
    """The side that is nearer the float64 result, if one is."""
    model: onnx.ModelProto = attrs.field(repr=False)
    """The node alone. With `inputs`, it reproduces the divergence."""
    inputs: Mapping[str, Any] = attrs.field(repr=False)


@attrs.frozen
class Skip:
    """A node, or some outputs of one, that was not compared."""

    node: str
    op: str
    reason: str


@attrs.frozen
class Diff:
    sides: tuple[str, str]
    compared: int
    """How many nodes were compared, those that diverge included."""
    divergences: tuple[Divergence, ...]
    skipped: tuple[Skip, ...]

    @property
    def passed(self) -> bool:
        return self.compared > 0 and not self.divergences

    def __bool__(self) -> bool:
        return self.passed
