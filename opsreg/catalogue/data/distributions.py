"""Random numbers from arrays of parameters, and random orders and crops."""

import numpy as np

from opsreg.catalogue.host_inputs import host_integers, of_shape, shape_valid, sizes_in
from opsreg.catalogue.signatures import LIKE_X, X
from opsreg.core.dtypes import INTEGERS, DType
from opsreg.core.rules import axis_in_range, exceeds
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec

family = Family("distributions")

_SEED = Attribute("seed", "int", None, "Makes the result repeatable. Its low 32 bits count.")
_POSITIVE = np.array([0.5, 2.0, 7.0], np.float32)

family.declare(
    "draw_gamma",
    "For each positive shape alpha and rate, a number from that gamma distribution.",
    inputs=["alpha", "rate"],
    attributes=[_SEED],
    shapes={"alpha": "*#shape", "rate": "*#shape", "y": "*shape"},
    dtype_of={"y": "alpha"},
    random=True,
    samples=[Sample(_POSITIVE, _POSITIVE[:, None], seed=1)],
)

family.declare(
    "draw_poisson",
    "For each mean of 0 or more, a count from that Poisson distribution, in the dtype of the mean.",
    inputs=["mean"],
    shapes={"mean": "*shape", "y": "*shape"},
    attributes=[_SEED],
    random=True,
    samples=[Sample(_POSITIVE, seed=1)],
)


def bounds_fit_dtype(low: int, high: int, dtype: DType) -> None:
    """dtype is an integer that holds all numbers from low to below high, and there are some."""
    if dtype not in INTEGERS or not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise Mismatch(
            "low, high", "low < high, within an integer dtype", f"{low}, {high}, {dtype}"
        )


family.declare(
    "draw_integers",
    "Integers drawn evenly from low up to, but not including, high.",
    inputs=[host_integers("shape")],
    outputs=[Output("y", INTEGERS)],
    attributes=[
        Attribute("low", "int", 0),
        Attribute("high", "int"),
        Attribute("dtype", "dtype", "int64"),
        _SEED,
    ],
    shapes={"shape": ["rank", ""]},
    dtype_of={"y": "dtype"},
    constraints=[shape_valid, bounds_fit_dtype],
    infer=of_shape,
    random=True,
    samples=[
        Sample(np.array([2, 3]), low=-2, high=5, seed=1),
        Sample(np.array([2]), high=0, violates="bounds_fit_dtype"),
    ],
)

family.declare(
    "shuffle",
    "x with its slices along an axis in a random order.",
    inputs=[X],
    attributes=[Attribute("axis", "axis", 0), _SEED],
    constraints=[axis_in_range()],
    random=True,
    samples=[Sample((5, 2), seed=1), Sample((2,), axis=1, violates="axis_in_range")],
    **LIKE_X,
)


def shape_fits_inside(x: TensorSpec, shape: TensorSpec) -> None:
    """shape has a size for each axis of x, and none is larger."""
    sizes = sizes_in(shape, "shape")
    if len(sizes) != x.rank or any(map(exceeds, sizes, x.shape)):
        raise Mismatch("shape", f"a shape within {x.shape}", sizes)


family.declare(
    "crop_at_random",
    "A box of x with this shape. Every place is as likely.",
    inputs=[X, host_integers("shape")],
    dtype_of={"y": "x"},
    attributes=[_SEED],
    constraints=[shape_fits_inside],
    infer=lambda x, shape: of_shape(shape, x.dtype),
    random=True,
    samples=[
        Sample((5, 4), np.array([2, 4]), seed=1),
        Sample((2,), np.array([3]), violates="shape_fits_inside"),
    ],
)
