"""Normalisation along chosen axes, beside `layer_norm`."""

from opsreg.catalogue.nn.normalization import EPSILON, epsilon_nonnegative, normalized_axes_valid
from opsreg.catalogue.nn.pooling import NORM_ORDER, p_positive
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import compute_dtype, promote
from opsreg.core.opdef import Sample
from opsreg.core.rules import axis_in_range, normal_axes, require_broadcast_to
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("axis_norms")

_AXES = Attribute("axes", "axes", (-1,))
_REFUSED = [
    Sample((2, 3), axes=(2,), violates="axes_valid"),
    Sample((2, 3), epsilon=-1, violates="epsilon_nonnegative"),
]


def gain_fits(x: TensorSpec, gain: TensorSpec) -> None:
    """gain broadcasts to x from the right."""
    require_broadcast_to("gain", gain.shape, x.shape)


family.declare(
    "rms_norm",
    """x / sqrt(mean(x ** 2) + epsilon) * gain, with the mean taken over `axes`.

    Where it and epsilon are both 0, the result is 0.
    """,
    inputs=["x", "gain"],
    attributes=[_AXES, EPSILON],
    constraints=[normalized_axes_valid, epsilon_nonnegative, gain_fits],
    infer=lambda x, gain: TensorSpec(x.shape, promote(x.dtype, gain.dtype)),
    along="axes",
    gradient=True,
    samples=[
        Sample((3, 17), (17,)),
        Sample((2, 3, 5), (3, 1), axes=(1, 2), epsilon=0.1),
        Sample((2, 3), (3,), axes=(), violates="axes_valid"),
        Sample((2, 3), (3,), epsilon=-1, violates="epsilon_nonnegative"),
        Sample((2, 3), (2,), violates="gain_fits"),
    ],
)


def _statistics(x: TensorSpec, axes: tuple[int, ...]) -> list[TensorSpec]:
    reduced = normal_axes(axes, x.rank)
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return [TensorSpec(shape, compute_dtype(x.dtype))] * 2


family.declare(
    "layer_norm_statistics",
    """The mean and 1 / sqrt(variance + epsilon) that `layer_norm` uses, in float32 or wider.

    The axes stay, with size 1.
    """,
    inputs=["x"],
    outputs=["mean", "scale"],
    attributes=[_AXES, EPSILON],
    constraints=[normalized_axes_valid, epsilon_nonnegative],
    infer=_statistics,
    samples=[Sample((3, 17)), Sample((2, 3, 5), axes=(0, 2), epsilon=0.1), *_REFUSED],
)

family.declare(
    "mean_variance_norm",
    "(x - mean) / (standard deviation + epsilon), with the moments taken over `axes`.",
    inputs=["x"],
    attributes=[_AXES, Attribute("epsilon", "float", 1e-9)],
    constraints=[normalized_axes_valid, epsilon_nonnegative],
    along="axes",
    samples=[Sample((3, 17)), Sample((2, 3, 2, 2), axes=(0, 2, 3), epsilon=0.1), *_REFUSED],
)

family.declare(
    "lp_normalize",
    "x divided by its p-norm along an axis, or 0 where that norm is 0.",
    inputs=["x"],
    attributes=[Attribute("axis", "axis", -1), NORM_ORDER],
    constraints=[axis_in_range(), p_positive],
    along="axis",
    samples=[
        Sample((3, 17)),
        Sample((2, 3, 4), axis=1, p=1),
        Sample((2, 3), axis=2, violates="axis_in_range"),
        Sample((2, 3), p=0, violates="p_positive"),
    ],
)
