"""What `diff` gives."""

import math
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
    relative_error: float = math.inf
    """How far apart the two sides' results are as a whole, measured as `Drift.error` is."""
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


@attrs.frozen(kw_only=True)
class Drift:
    """How far apart the sides are at one value, when each runs on from its own results."""

    node: str
    op: str
    value: str
    error: float
    """The norm of the difference over the larger side's norm. Infinite if there is a `note`."""
    incoming: float
    """The largest `error` among the node's inputs."""
    largest: float
    """The largest difference between two elements."""
    note: str = ""
    """Why the values cannot be subtracted, as when their shapes differ."""


@attrs.frozen
class Diff:
    sides: tuple[str, str]
    compared: int
    """How many nodes were compared, those that diverge included. For two models, values."""
    divergences: tuple[Divergence, ...]
    skipped: tuple[Skip, ...]
    drift: tuple[Drift, ...] = attrs.field(default=(), repr=False)
    """Every value that both sides have, in the order in which they are computed."""
    outputs: tuple[Drift, ...] = ()
    """The model's outputs among those: the end-to-end error."""
    first: Drift | None = None
    """The first value that is off by more than rounding."""
    amplifiers: tuple[Drift, ...] = ()
    """The few values at which the error that reaches the outputs grows most."""
    tolerance: float | None = None
    """The largest error of an output that passes, if outputs are judged."""
    random_inputs: tuple[str, ...] = ()
    of_two_models: bool = False
    """Then no node is judged, since the two need not have the same nodes."""

    @property
    def beyond_tolerance(self) -> tuple[Drift, ...]:
        limit = math.inf if self.tolerance is None else self.tolerance
        return tuple(each for each in self.outputs if each.error > limit)

    @property
    def passed(self) -> bool:
        return self.compared > 0 and not self.divergences and not self.beyond_tolerance

    def __bool__(self) -> bool:
        return self.passed
