"""Ops that write updates into a copy of an array."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import indexed_slices, indices_fit_inside, require_index_tuples
from opsreg.catalogue.composing import Tensor, filled, places_in, recorded, times_upstream, widened
from opsreg.catalogue.signatures import COMPLEX, INDICES, X, axis_names
from opsreg.core.dtypes import EVERY_DTYPE, FLOAT64, NUMBERS, REALS
from opsreg.core.rules import axis_in_range, shapes_differ
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("scatter")

_UPDATES = Input("updates", EVERY_DTYPE)
_REDUCIBLE = {
    "none": EVERY_DTYPE,
    "add": NUMBERS + COMPLEX,
    "mul": NUMBERS + COMPLEX,
    "max": NUMBERS,
    "min": NUMBERS,
    "mean": REALS,
}
_REDUCTION = Attribute(
    "reduction",
    "str",
    "none",
    "How an element of x and all its updates combine. With none, give each at most one update. "
    "The mean of integers is rounded down. Equal maxima or minima share the gradient.",
    choices=_REDUCIBLE,
)
_WORDS = np.array(["a"], object)


def reduction_suits_dtype(x: TensorSpec, reduction: str) -> None:
    """The reduction has a meaning for the dtype of x."""
    if x.dtype not in _REDUCIBLE[reduction]:
        raise Mismatch("x", f"one of {_REDUCIBLE[reduction]} for reduction {reduction!r}", x.dtype)


Step = Callable[..., Tensor]


def _gradients(
    scatter: Step, gather: Step, x: Tensor, updates: Tensor, g: Tensor, reduction: str
) -> tuple[Tensor, Tensor]:
    """`scatter(x, updates, reduction)` and `gather(x)` have the call's indices."""
    if reduction == "add":
        return g, gather(g)
    if reduction == "none":  # an update that another replaces has no gradient either
        numbers = places_in(x, updates.shape)
        writers = scatter(filled(numbers, list(x.shape), -1), numbers, "none")
        return ops.select(writers < 0, g, 0), ops.select(gather(writers) == numbers, gather(g), 0)
    if reduction == "mul":
        others = _products_of_others(scatter, gather, x, updates)
        return times_upstream(others[0], g, x), times_upstream(others[1], gather(g), updates)
    (g,) = widened(g)
    if reduction == "mean":
        counted = [filled(g, list(each.shape), 1) for each in (x, updates)]
    else:
        y = scatter(x, updates, reduction)
        pairs = (x, y), (updates, gather(y))
        counted = [((each == top) | (each != each)).astype(g.dtype) for each, top in pairs]
    shares = g / scatter(*counted, "add")
    return ops.select(counted[0] > 0, shares, 0), ops.select(counted[1] > 0, gather(shares), 0)


def _products_of_others(scatter: Step, gather: Step, *factors: Tensor) -> list[Tensor]:
    """For x and for the updates. Zeros are kept apart, since they cannot be divided out.

    Where one other factor is 0, the sum of the other zeros stands for it, and has its slope.
    """
    nonzero = [ops.select(each == 0, 1, each).astype(FLOAT64) for each in factors]
    zeros = [ops.select(each == 0, each, 0) for each in factors]
    counts = [(each == 0).astype("int32") for each in factors]
    totals = scatter(*nonzero, "mul"), scatter(*zeros, "add"), scatter(*counts, "add")

    def of_others(at: int, product: Tensor, zero: Tensor, count: Tensor) -> Tensor:
        others, left = product / nonzero[at], count - counts[at]
        with_zero = ops.select(abs(others) < np.inf, others, 0) * (zero - zeros[at])
        return ops.select(left == 0, others, ops.select(left == 1, with_zero, 0))

    return [of_others(0, *totals), of_others(1, *map(gather, totals))]


def _rule(scatter: str, gather: str) -> Step:
    def rule(
        x: Tensor, indices: Tensor, updates: Tensor, g: Tensor, *, reduction: str, **axis: int
    ) -> tuple[Tensor, Tensor]:
        def write(x: Tensor, updates: Tensor, reduction: str) -> Tensor:
            return recorded(g, scatter, x, indices, updates, reduction=reduction, **axis)

        read = partial(recorded, g, gather, indices=indices, **axis)
        return _gradients(write, read, x, updates, g, reduction)

    return rule


def _elements(x_rank: int) -> dict[str, str]:
    places = " ".join(axis_names(x_rank, "i"))
    return {"x": "*shape", "indices": places, "updates": places, "y": "*shape"}


family.declare(
    "scatter_elements",
    "A copy of x with `updates` written to the places that `gather_elements` would read.",
    inputs=[X, INDICES, _UPDATES],
    dtype_of={"updates": "x", "y": "x"},
    attributes=[Attribute("axis", "axis", 0), _REDUCTION],
    shapes=_elements,
    constraints=[axis_in_range(), indices_fit_inside, reduction_suits_dtype],
    gradient=True,
    gradient_rule=_rule("scatter_elements", "gather_elements"),
    samples=[
        Sample((3, 3), np.array([[1, 0], [-1, 2]]), (2, 2)),
        *(
            Sample((2, 3), np.array([[1, 1, -2], [0, 2, 0]]), (2, 3), axis=-1, reduction=reduction)
            for reduction in ("add", "mul", "max", "min", "mean")
        ),
        Sample((2,), np.array([0]), (1,), axis=1, violates="axis_in_range"),
        Sample((2, 1), np.array([[0, 1]]), (1, 2), violates="indices_fit_inside"),
        Sample(_WORDS, np.array([0]), _WORDS, reduction="add", violates="reduction_suits_dtype"),
    ],
)


def an_update_for_each_tuple(x: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> None:
    """x has an axis for each index of a tuple, and updates has the shape of the indexed slices."""
    require_index_tuples(x.shape, indices)
    if shapes_differ(updates.shape, shape := indexed_slices(x.shape, indices)):
        raise Mismatch("updates", f"shape {shape}", f"shape {updates.shape}")


family.declare(
    "scatter_nd_update",
    "A copy of x with `updates` written to the places that `gather_nd` would read.",
    inputs=[X, INDICES, _UPDATES],
    dtype_of={"updates": "x", "y": "x"},
    attributes=[_REDUCTION],
    shapes={"x": "*shape", "y": "*shape"},
    constraints=[an_update_for_each_tuple, reduction_suits_dtype],
    gradient=True,
    gradient_rule=_rule("scatter_nd_update", "gather_nd"),
    samples=[
        Sample((3, 4), np.array([[0, 1], [-1, 3]]), (2,)),
        Sample((3, 2), np.array([[2], [0], [-1]]), (3, 2), reduction="add"),
        Sample((3, 2), np.array([[2], [0], [-1]]), (3, 2), reduction="mul"),
        Sample((3, 2), np.array([[2], [0], [-1]]), (3, 2), reduction="max"),
        Sample((2,), np.zeros((3, 0), np.int64), (3, 2), reduction="mean"),
        Sample((3, 2), np.array([[0]]), (1, 3), violates="an_update_for_each_tuple"),
        Sample(_WORDS, np.array([[0]]), _WORDS, reduction="max", violates="reduction_suits_dtype"),
    ],
)
