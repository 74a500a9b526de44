"""Shapes of the inputs of attention, whose heads are an axis or lie side by side in the last."""

from opsreg.catalogue.checks import expect_multiple, quotient
from opsreg.core.errors import Mismatch
from opsreg.core.rules import differ
from opsreg.core.spec import Shape, TensorSpec


def by_head(name: str, spec: TensorSpec, heads: int | None, attribute: str) -> Shape:
    """The shape as (batch, heads, length, head size). `attribute` is where `heads` comes from."""
    if spec.rank == 4:
        if differ(heads, spec.shape[1]):
            raise Mismatch(attribute, f"{spec.shape[1]}, as in {name} of shape {spec.shape}", heads)
        return spec.shape
    if spec.rank != 3:
        raise Mismatch(name, "rank 3 or 4", f"shape {spec.shape}")
    if heads is None or heads < 1:
        raise Mismatch(attribute, f"1 or more, since {name} has rank 3", heads)
    batch, length, width = spec.shape
    expect_multiple(name, width, heads, "the last axis")
    return batch, heads, length, quotient(width, heads)
