"""Running sums and products."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    Tensor,
    as_dtype_of,
    at_least_as_wide,
    subscript,
    times_upstream,
)
from opsreg.catalogue.host_inputs import host_integers, scanned_axis
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.dtypes import FLOAT64, REALS
from opsreg.core.rules import axis_in_range, named
from opsreg.declaring import Attribute, Family, Input, Sample, TensorSpec

family = Family("scans")


def _previous(x: Tensor, axis: int, reverse: bool, first: float | None = None) -> Tensor:
    """The element before each in the order of a scan. The first gets `first`, or 0."""
    padded = ops.pad(x, [0, 1] if reverse else [1, 0], first, [axis])
    return subscript(padded, axis, slice(1, None) if reverse else slice(-1))


def _recurrence_gradient(
    factors: Tensor, terms: Tensor, g: Tensor, *, axis: int, reverse: bool, y: Tensor
) -> tuple[Tensor, Tensor]:
    dterms = _recurrence(_previous(factors, axis, reverse), g, axis=axis, reverse=not reverse)
    return times_upstream(y, _previous(dterms, axis, not reverse), factors), dterms


_recurrence = family.declare(
    "_recurrence",
    "y[i] = terms[i] + factors[i - 1] * y[i - 1], where 0 times anything is 0.",
    inputs=["factors", "terms"],
    attributes=[Attribute("axis", "axis"), Attribute("reverse", "bool")],
    infer=lambda terms: TensorSpec(terms.shape, FLOAT64),
    gradient_rule=_recurrence_gradient,
)


def _sum_gradient(
    x: Tensor, axis_input: Tensor, g: Tensor, *, reverse: bool, **rest: Any
) -> Tensor:
    return ops.cumsum(at_least_as_wide(g, x), axis_input, reverse=not reverse, **rest)


def _product_gradient(
    x: Tensor, axis_input: Tensor, g: Tensor, *, exclusive: bool, reverse: bool, axis: int
) -> Tensor:
    """It divides by nothing, so it is right at zeros."""
    axis = scanned_axis(x.spec, axis, None if axis_input is None else axis_input.spec)
    before = ops.cumprod(as_dtype_of(x, FLOAT64), axis=axis, exclusive=True, reverse=reverse)
    terms = _previous(g, axis, not reverse) if exclusive else g
    return times_upstream(before, _recurrence(x, terms, axis=axis, reverse=not reverse), x)


def _logsumexp_gradient(x: Tensor, g: Tensor, *, axis: int, y: Tensor) -> Tensor:
    if y.dtype != FLOAT64:  # exp would magnify its rounding
        y = ops.logcumsumexp(x.astype(FLOAT64), axis=axis)
    shrinkage = ops.exp(_previous(y, axis, False, -np.inf) - y)
    return times_upstream(ops.exp(x - y), _recurrence(shrinkage, g, axis=axis, reverse=True), x)


@named("axis_in_range")
def scanned_axis_in_range(x: TensorSpec, axis: int, axis_input: TensorSpec | None) -> None:
    """The scanned axis is an axis of x."""
    scanned_axis(x, axis, axis_input)


for _name, _result, _rule in (
    ("cumsum", "sum", _sum_gradient),
    ("cumprod", "product", _product_gradient),
):
    family.declare(
        _name,
        f"The running {_result} along an axis. Floats accumulate in float64, and integers wrap.",
        inputs=[
            Input("x", REALS),
            host_integers("axis_input", "Takes the place of `axis`.", optional=True),
        ],
        attributes=[
            Attribute("exclusive", "bool", False, "Leave out the element itself.", position="i0"),
            Attribute("reverse", "bool", False, "Start from the end.", position="i1"),
            Attribute("axis", "axis", 0, position="i2"),
        ],
        constraints=[scanned_axis_in_range],
        gradient_rule=_rule,
        samples=[
            Sample((5,), None),
            Sample((2, 4), None, axis=1, exclusive=True),
            Sample((2, 3, 2), np.array(-2), reverse=True),
            Sample((3, 2), None, exclusive=True, reverse=True),
        ],
        **LIKE_X,
    )

family.declare(
    "logcumsumexp",
    "log(cumsum(exp(x))) along an axis, with no overflow or underflow in exp.",
    inputs=["x"],
    attributes=[Attribute("axis", "axis", 0)],
    constraints=[axis_in_range()],
    along="axis",
    gradient_rule=_logsumexp_gradient,
    samples=[Sample((9,)), Sample((2, 5, 3), axis=-2)],
    **LIKE_X,
)
