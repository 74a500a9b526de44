"""Ops that put elements in order. NaN comes after every number."""

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import axis_or_none_in_range
from opsreg.catalogue.composing import Tensor, filled
from opsreg.catalogue.host_inputs import host_integers, single
from opsreg.catalogue.signatures import SORTABLE
from opsreg.core.dtypes import INT64, REALS
from opsreg.core.rules import axis_in_range, exceeds, with_dim
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("sorting")

_REPEATS = np.array([[2.0, 1.0, 2.0, 5.0], [0.0, 3.0, 0.0, 3.0], [2.0, 1.0, 2.0, 5.0]])


def k_within_axis(x: TensorSpec, k: TensorSpec, axis: int) -> None:
    """k is one number, from 0 to the size of the axis."""
    if (count := single(k, "k")) < 0 or exceeds(count, x.shape[axis]):
        raise Mismatch("k", f"from 0 to {x.shape[axis]}, the size of axis {axis}", count)


def _top_k_specs(x: TensorSpec, k: TensorSpec, axis: int) -> tuple[TensorSpec, TensorSpec]:
    shape = with_dim(x.shape, axis, None if k.value is None else single(k, "k"))
    return TensorSpec(shape, x.dtype), TensorSpec(shape, INT64)


def _top_gradient(
    x: Tensor, k: Tensor, g: Tensor, *, axis: int, largest: bool, indices: Tensor
) -> Tensor:
    return ops.scatter_elements(filled(g, list(x.shape), 0), indices, g, axis=axis)


family.declare(
    "top_k",
    """The k largest or smallest elements along an axis, in order, and their indices.

    Among equals the lower index comes first. NaN is larger than every number.
    """,
    inputs=[Input("x", REALS), host_integers("k")],
    outputs=["values", "indices"],
    dtype_of={"values": "x", "indices": "int64"},
    attributes=[Attribute("axis", "axis", -1), Attribute("largest", "bool", True)],
    constraints=[axis_in_range(), k_within_axis],
    infer=_top_k_specs,
    gradient_rule=_top_gradient,
    samples=[
        Sample((3, 5), np.array(2)),
        Sample((300, 2), np.array([3]), axis=0, largest=False),
        Sample(np.arange(600.0) % 7, np.array(4)),
        Sample(_REPEATS, np.array(0)),
        Sample((3,), np.array(4), violates="k_within_axis"),
    ],
)


def _unique_specs(x: TensorSpec, axis: int | None) -> list[TensorSpec]:
    values = (None,) if axis is None else with_dim(x.shape, axis, None)
    inverse = TensorSpec((x.size if axis is None else x.shape[axis],), INT64)
    per_value = TensorSpec((None,), INT64)
    return [TensorSpec(values, x.dtype), per_value, inverse, per_value]


family.declare(
    "unique_all",
    "The distinct elements of x, or its distinct slices along an axis. All NaNs are one value.",
    inputs=[Input("x", SORTABLE)],
    outputs=[
        Output("values", SORTABLE),
        Output("indices", ["int64"], "Where each value first occurs."),
        Output("inverse", ["int64"], "The place in `values` of each element or slice of x."),
        Output("counts", ["int64"]),
    ],
    attributes=[
        Attribute("axis", "axis", None),
        Attribute("sorted", "bool", True, "Ascending order, rather than that of first occurrence."),
    ],
    shapes={"indices": "_distinct", "inverse": "_all", "counts": "_distinct"},
    dtype_of={"values": "x"},
    constraints=[axis_or_none_in_range],
    infer=_unique_specs,
    samples=[
        Sample((5,)),
        Sample(_REPEATS, sorted=False),
        Sample(_REPEATS, axis=0),
        Sample(_REPEATS, axis=-1, sorted=False),
        Sample((0,)),
    ],
)
