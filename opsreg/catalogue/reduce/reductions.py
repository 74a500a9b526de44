"""Ops that combine the elements along some axes into one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import axis_or_none_in_range
from opsreg.catalogue.composing import (
    along,
    chosen_axes,
    merged_last,
    positions,
    times_upstream,
    unmerged,
)
from opsreg.catalogue.host_inputs import host_integers, length, reduced_axes
from opsreg.catalogue.reduce import formulas
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, NUMBERS, REALS, Array, DTypes
from opsreg.core.rules import axis_in_range, named, reduced_shape, unknown
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("reductions")

_KEEPDIMS = Attribute("keepdims", "bool", False, "Leave reduced axes with size 1.", position="b0")


@named("axes_valid")
def reduced_axes_valid(
    x: TensorSpec, axes: tuple[int, ...] | None, axes_input: TensorSpec | None
) -> None:
    """The reduced axes are axes of x, each named once."""
    reduced_axes(x, axes, axes_input)


def _reduced(
    x: TensorSpec, axes: tuple[int, ...] | None, axes_input: TensorSpec | None, keepdims: bool
) -> TensorSpec:
    if axes_input is not None and axes_input.value is None and axes_input.shape != (0,):
        return TensorSpec(unknown(x.rank if keepdims else x.rank - length(axes_input)), x.dtype)
    return TensorSpec(reduced_shape(x.shape, reduced_axes(x, axes, axes_input), keepdims), x.dtype)


_SAMPLES = [
    Sample((3, 4), None),
    Sample((2, 3, 4), None, axes=(0, -1), keepdims=True),
    Sample((2, 37), np.array([1])),
    Sample((2, 3), np.array([], INT64), axes=()),
    Sample((), None),
    Sample((2, 0), None, axes=(1,)),
]
_POSITIVE = np.arange(1.0, 13.0).reshape(2, 3, 2)


Kept: TypeAlias = Callable[..., Any]
"""`function(x, axes=...)`, which keeps the axes, and gets them counted from the right."""


def _axes_of(x: Any, axes_input: Array | None, axes: tuple[int, ...] | None) -> tuple[int, ...]:
    given = None if axes_input is None else TensorSpec(axes_input.shape, INT64, value=axes_input)
    return formulas.negative_axes(reduced_axes(x.spec, axes, given), x)


def _reduction(
    name: str,
    doc: str,
    kept: Kept,
    dtypes: DTypes = REALS,
    samples: Sequence[Sample] = _SAMPLES,
    gradient: Callable[..., Any] | bool = True,
) -> None:
    @family.define(
        name=f"reduce_{name}",
        doc=doc,
        inputs=[
            Input("x", dtypes),
            host_integers("axes_input", "Takes the place of `axes`, unless empty.", optional=True),
        ],
        outputs=[Output("y", dtypes)],
        dtype_of={"y": "x"},
        attributes=[
            Attribute("axes", "axes", None, "None is every axis, and () none.", position="i0:"),
            _KEEPDIMS,
        ],
        constraints=[reduced_axes_valid],
        infer=_reduced,
        gradient=gradient,
        samples=[*samples, Sample((2, 3), None, axes=(1, -1), violates="axes_valid")],
    )
    def reduce(
        x: Any, axes_input: Array | None, *, axes: tuple[int, ...] | None, keepdims: bool
    ) -> Any:
        axes = _axes_of(x, axes_input, axes)
        y = kept(x, axes=axes)
        return y if keepdims or not axes else ops.squeeze(y, axes)


def _through_floats(kept: Kept) -> Kept:
    def reduce(x: Any, axes: tuple[int, ...]) -> Any:
        if x.dtype in FLOATS:
            return kept(x, axes=axes)
        return kept(x.astype(FLOAT64), axes=axes).astype(x.dtype)

    return reduce


def _mean(x: Any, axes: tuple[int, ...]) -> Any:
    return (formulas.kept_mean if x.dtype in FLOATS else formulas.integer_mean)(x, axes=axes)


def _log_of_sum(x: Any, axes: tuple[int, ...]) -> Any:
    return ops.log(formulas.kept_sum(x.astype(FLOAT64), axes=axes)).astype(x.dtype)


def _product_gradient(
    x: Any, axes_input: Array | None, g: Any, *, axes: tuple[int, ...] | None, keepdims: bool
) -> Any:
    axes = _axes_of(x, axes_input, axes)
    g = g if keepdims or not axes else ops.expand_dims(g, axes)
    return times_upstream(_product_of_others(x, axes=axes), g, x)


def _before_times_after(x: Any, *, axes: tuple[int, ...]) -> Any:
    """A quotient would fail at zeros."""
    chosen = chosen_axes(x, axes)
    lines = merged_last(x.astype(FLOAT64), chosen)
    before, after = (ops.cumprod(lines, axis=-1, exclusive=True, reverse=r) for r in (False, True))
    return unmerged(before * after, x, chosen)


_product_of_others = family.declare(
    "_product_of_others",
    inputs=[Input("x", REALS)],
    attributes=[Attribute("axes", "axes")],
    infer=lambda x: TensorSpec(x.shape, FLOAT64),
    definition=_before_times_after,
)

_reduction(
    "sum",
    "The sum over some axes. Floats are added in float64, and integers wrap.",
    formulas.kept_sum,
)
_reduction("mean", "The mean over some axes. That of integers is rounded towards 0.", _mean)
_reduction("prod", "The product over some axes.", formulas.kept_product, gradient=_product_gradient)
_reduction(
    "max",
    "The maximum over some axes, or the lowest value if they are empty. Ties share the gradient.",
    formulas.kept_max,
    NUMBERS,
)
_reduction(
    "min",
    "The minimum over some axes, or the highest value if they are empty. Ties share the gradient.",
    formulas.kept_min,
    NUMBERS,
)
_reduction(
    "norm1", "sum(abs(x)) over some axes.", lambda x, axes: formulas.kept_sum(abs(x), axes=axes)
)
_reduction(
    "norm2",
    "sqrt(sum(x * x)) over some axes, with no overflow in the squares.",
    _through_floats(lambda x, axes: formulas.kept_norm(x, axes=axes, double=formulas.is_double(x))),
)
_reduction(
    "sqnorm", "sum(x * x) over some axes.", lambda x, axes: formulas.kept_sum(x * x, axes=axes)
)
_reduction(
    "logsumexp",
    "log(sum(exp(x))) over some axes, with no overflow in exp.",
    _through_floats(formulas.kept_logsumexp),
)
_reduction(
    "logsum",
    "log(sum(x)) over some axes.",
    _log_of_sum,
    samples=[Sample(_POSITIVE, None), Sample(_POSITIVE, np.array([0, -1]), keepdims=True)],
)


def has_candidates(x: TensorSpec, axis: int | None) -> None:
    """There is an element to choose."""
    if (x.size if axis is None else x.shape[axis]) == 0:
        raise Mismatch("x", "an element to choose along the axis", f"shape {x.shape}")


def _positions(x: TensorSpec, axis: int | None, keepdims: bool) -> TensorSpec:
    axes = range(x.rank) if axis is None else [axis % x.rank]
    return TensorSpec(reduced_shape(x.shape, axes, keepdims), INT64)


_TIES = np.array([[1.0, 3.0, 3.0, 1.0], [2.0, 2.0, 0.0, 0.0]])

for _name, _extreme in {"argmax": "maximum", "argmin": "minimum"}.items():
    family.declare(
        _name,
        f"The index of the {_extreme} along an axis, or in the flattened array. NaN always wins.",
        inputs=[Input("x", NUMBERS)],
        outputs=[Output("indices", ["int64"])],
        attributes=[
            Attribute("axis", "axis", None, position="i0"),
            _KEEPDIMS,
            Attribute("last", "bool", False, "Among equals choose the last, not the first."),
        ],
        constraints=[axis_or_none_in_range, has_candidates],
        infer=_positions,
        samples=[
            Sample((3, 4)),
            Sample((2, 5, 3), axis=1, keepdims=True),
            Sample(_TIES, axis=-1),
            Sample(_TIES, axis=-1, last=True),
        ],
    )


@family.define(
    attributes=[Attribute("axis", "axis", -1)],
    constraints=[axis_in_range()],
    along="axis",
    gradient=False,
    samples=[Sample((2, 5, 3), axis=1), Sample(_TIES), Sample((2, 0))],
    **LIKE_X,
)
def hardmax(x: Any, *, axis: int) -> Any:
    """1 at the first maximum along an axis, and 0 elsewhere."""
    if x.size(axis) == 0:
        return x
    places = along(positions(x, x.size(axis)), axis, x.ndim)
    return (places == ops.argmax(x, axis=axis, keepdims=True)).astype(x.dtype)
