"""Normalisation along chosen axes, beside `layer_norm`."""

from typing import Any

from opsreg import ops
from opsreg.catalogue.nn.normalization import EPSILON, in_common_dtype, normalized_axes_valid
from opsreg.catalogue.nn.pooling import NORM_ORDER
from opsreg.catalogue.reduce import formulas
from opsreg.catalogue.reduce.formulas import is_double, negative_axes
from opsreg.catalogue.signatures import LIKE_X, axis_names
from opsreg.core.dtypes import FLOAT64, compute_dtype
from opsreg.core.rules import axis_in_range, normal_axes
from opsreg.declaring import Attribute, Family, Sample

family = Family("axis_norms")

_AXES = Attribute("axes", "axes", (-1,))
_REFUSED = Sample((2, 3), axes=(), violates="axes_valid")


@family.define(
    attributes=[_AXES, EPSILON],
    shapes={"x": "*shape", "gain": "*#shape", "y": "*shape"},
    dtype_of={"y": "x gain"},
    constraints=[normalized_axes_valid],
    infer=None,
    along="axes",
    samples=[Sample((3, 17), (17,)), Sample((2, 3, 5), (3, 1), axes=(1, 2), epsilon=0.1)],
)
def rms_norm(x: Any, gain: Any, *, axes: tuple[int, ...], epsilon: float) -> Any:
    """x / sqrt(mean(x ** 2) + epsilon) * gain, with the mean taken over `axes`.

    Where it and epsilon are both 0, the result is 0.
    """
    x = in_common_dtype(x, gain)
    axes = negative_axes(axes, x)
    return formulas.over_rms(x, axes=axes, epsilon=epsilon, double=is_double(x)) * gain


def _statistics(x_rank: int, axes: tuple[int, ...]) -> dict[str, str]:
    sizes, reduced = axis_names(x_rank), normal_axes(axes, x_rank)
    kept = " ".join("1" if axis in reduced else size for axis, size in enumerate(sizes))
    return {"x": " ".join(sizes), "mean": kept, "scale": kept}


@family.define(
    outputs=["mean", "scale"],
    attributes=[_AXES, EPSILON],
    constraints=[normalized_axes_valid],
    shapes=_statistics,
    dtype_of={"mean": "x float32", "scale": "x float32"},
    infer=None,
    samples=[Sample((3, 17)), Sample((2, 3, 5), axes=(0, 2), epsilon=0.1), _REFUSED],
)
def layer_norm_statistics(x: Any, *, axes: tuple[int, ...], epsilon: float) -> Any:
    """The mean and 1 / sqrt(variance + epsilon) that `layer_norm` uses, in float32 or wider.

    The axes stay, with size 1.
    """
    x, axes = x.astype(compute_dtype(x.dtype)), negative_axes(axes, x)
    variance = formulas.kept_variance(x, axes=axes, double=is_double(x))
    return formulas.kept_mean(x, axes=axes), 1 / ops.sqrt(variance + epsilon)


@family.define(
    attributes=[_AXES, Attribute("epsilon", "float", 1e-9, range="[0, inf]")],
    constraints=[normalized_axes_valid],
    infer=None,
    **LIKE_X,
    along="axes",
    samples=[Sample((3, 17)), Sample((2, 3, 2, 2), axes=(0, 2, 3), epsilon=0.1), _REFUSED],
)
def mean_variance_norm(x: Any, *, axes: tuple[int, ...], epsilon: float) -> Any:
    """(x - mean) / (standard deviation + epsilon), with the moments taken over `axes`."""
    axes, double = negative_axes(axes, x), is_double(x)
    return formulas.standardized(x, axes=axes, epsilon=epsilon, double=double, after_root=True)


@family.define(
    attributes=[Attribute("axis", "axis", -1), NORM_ORDER],
    constraints=[axis_in_range()],
    infer=None,
    **LIKE_X,
    along="axis",
    samples=[Sample((3, 17)), Sample((2, 3, 4), axis=1, p=1)],
)
def lp_normalize(x: Any, *, axis: int, p: float) -> Any:
    """x divided by its p-norm along an axis, or 0 where that norm is 0."""
    wide, axes = x.astype(FLOAT64), negative_axes([axis], x)
    if is_double(x):
        # A power of two changes no quotient, and keeps the norm itself in range.
        top = formulas.kept_max(abs(wide), axes=axes)
        wide = ops.select(top > 1e280, wide * 2.0**-128, wide)
    if p == 2:
        norm = formulas.kept_norm(wide, axes=axes, double=is_double(x))
    elif p == 1 and not is_double(x):
        norm = formulas.kept_sum(abs(wide), axes=axes)
    else:
        norm = formulas.kept_p_norm(wide, axes=axes, p=p)
    divisor = ops.select(norm == 0, 1, norm)
    # A product is quicker, but a reciprocal in float64 has no wider range to fall back on.
    return wide / divisor if is_double(x) else (wide * (1 / divisor)).astype(x.dtype)
