"""Pooling in any rank, in ONNX's layout: x is (batch, channels, *spatial)."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import INDEX_DTYPES
from opsreg.catalogue.composing import (
    Tensor,
    added_at,
    along,
    filled,
    flat,
    is_open,
    positions,
    rounded_once,
)
from opsreg.catalogue.nn.window_steps import spread, windows_of
from opsreg.catalogue.nn.windows import (
    IMAGES,
    PADS,
    STRIDES,
    WINDOW_ATTRIBUTES,
    Sliding,
    Windows,
    checked_window,
    window_fits,
)
from opsreg.catalogue.reduce import formulas
from opsreg.core.dtypes import INT64, INTEGERS, REALS
from opsreg.core.rules import shapes_differ
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("pooling")

_KERNEL_SHAPE = Attribute("kernel_shape", "ints", doc="A window's taps.", range="[1, inf)")
_CEIL_MODE = Attribute(
    "ceil_mode", "bool", False, "Keep a last window that overhangs, unless it starts in padding."
)
NORM_ORDER = Attribute("p", "float", 2.0, "The order of the norm.", range="(0, inf)")
_ATTRIBUTES = [_KERNEL_SHAPE, *WINDOW_ATTRIBUTES, _CEIL_MODE]


def _pooled(x: TensorSpec, kernel_shape: tuple[int, ...], **attributes: Any) -> TensorSpec:
    counts = Sliding.of(attributes).counts(x.shape[2:], kernel_shape)
    return TensorSpec(x.shape[:2] + counts, x.dtype)


def _max_pool_gradient(x: Tensor, g: Tensor, **window: Any) -> Tensor:
    if any(not is_open(size) and size == 0 for size in x.shape):
        return None
    places = ops.max_pool_indices(x, **window)
    return added_at(ops.select(places < 0, 0, g), places, x)


def _over_windows(g: Tensor, x: Tensor, windows: Windows) -> Tensor:
    """For each element of x, the sum of g over the windows that hold it."""
    planes = ops.reshape(g, [g.shape[0] * g.shape[1], 1, *g.shape[2:]])
    ones = filled(g, [1, 1, *(w.kernel for w in windows)], 1)
    return ops.reshape(spread(planes, ones, x, windows), x.shape)


@rounded_once
def _average_pool_gradient(
    x: Tensor, g: Tensor, *, count_include_pad: bool, **window: Any
) -> Tensor:
    windows = windows_of(x, window["kernel_shape"], window)
    for axis, w in enumerate(windows, 2):
        starts = positions(g, g.shape[axis]) * w.stride - w.before
        taps = starts[:, None] + np.arange(w.kernel) * w.dilation
        before, after = (w.before, w.after) if count_include_pad else (0, 0)
        is_counted = (taps >= -before) & (taps < x.shape[axis] + after)
        counts = ops.reduce_sum(is_counted.astype(g.dtype), axes=(1,))
        g = g / along(ops.maximum(counts, 1), axis, g.ndim)
    return _over_windows(g, x, windows)


@rounded_once
def _lp_pool_gradient(x: Tensor, g: Tensor, *, p: float, **window: Any) -> Tensor:
    def power(base: Tensor, exponent: float) -> Tensor:
        return ops.sign(base) * ops.pow(ops.select(base == 0, 1, abs(base)), exponent)

    shares = g * power(ops.lp_pool(x, p=p, **window), 1 - p)
    sums = _over_windows(shares, x, windows_of(x, window["kernel_shape"], window))
    return sums * (x if p == 2 else power(x, p - 1))


_POOLING: Any = {
    "shapes": {"x": IMAGES, "y": IMAGES},
    "dtype_of": {"y": "x"},
    "constraints": [window_fits],
    "infer": _pooled,
    "gradient": True,
}
_SAMPLES = [
    Sample((2, 3, 5, 6), kernel_shape=(3, 2), strides=(2, 2), pads=(1, 0, 1, 1)),
    Sample((2, 2, 8), kernel_shape=(3,), strides=(2,), dilations=(2,), ceil_mode=True),
    Sample((1, 2, 3, 4, 3), kernel_shape=(2, 3, 1), auto_pad="SAME_UPPER"),
    Sample((1, 2, 36), kernel_shape=(35,)),
    Sample((1, 2, 2), kernel_shape=(3,), violates="window_fits"),
]

family.declare(
    "max_pool",
    """The largest element of each window, padding apart. The stride is 1 unless given.

    The gradient goes to the first of equal elements.
    """,
    inputs=[Input("x", REALS)],
    outputs=[Output("y", REALS)],
    attributes=_ATTRIBUTES,
    **_POOLING,
    gradient_rule=_max_pool_gradient,
    samples=_SAMPLES,
)

family.declare(
    "max_pool_indices",
    """Where `max_pool` finds each result, as an index into the flattened x.

    It is the first of equal elements, and -1 for a window that holds only padding.
    """,
    inputs=[Input("x", REALS)],
    outputs=[Output("indices", ["int64"])],
    attributes=[
        *_ATTRIBUTES,
        Attribute("column_major", "bool", False, "Flatten the spatial axes in Fortran order."),
    ],
    shapes={"x": IMAGES, "indices": IMAGES},
    constraints=[window_fits],
    infer=lambda **arguments: TensorSpec(_pooled(**arguments).shape, INT64),
    samples=[Sample((2, 2, 3, 4), kernel_shape=(2, 2), column_major=True), *_SAMPLES],
)

family.declare(
    "average_pool",
    "The mean of each window. The stride is 1 unless given.",
    inputs=["x"],
    attributes=[
        *_ATTRIBUTES,
        Attribute(
            "count_include_pad", "bool", False, "Count padding, but not ceil_mode's overhang."
        ),
    ],
    **_POOLING,
    gradient_rule=_average_pool_gradient,
    samples=[Sample((2, 2, 6), kernel_shape=(3,), pads=(1, 2), count_include_pad=True), *_SAMPLES],
)

family.declare(
    "lp_pool",
    "The p-norm of each window. The stride is 1 unless given. The gradient at 0 is 0.",
    inputs=["x"],
    attributes=[*_ATTRIBUTES, NORM_ORDER],
    **_POOLING,
    gradient_rule=_lp_pool_gradient,
    samples=[Sample((2, 2, 6), kernel_shape=(3,), p=3), *_SAMPLES],
)


def _one_per_channel(x_rank: int) -> dict[str, str]:
    return {"x": "batch channels ...", "y": "batch channels" + " 1" * (x_rank - 2)}


_GLOBAL: Any = {"shapes": _one_per_channel, "dtype_of": {"y": "x"}, "infer": None}
_GLOBAL_SAMPLES = [Sample((2, 3, 4, 5)), Sample((2, 3, 7))]


def _spatial_axes(x: Any) -> tuple[int, ...]:
    return tuple(range(2 - x.rank, 0))


def _global_max_gradient(x: Any, g: Any) -> Any:
    """`reduce_max` would share the gradient among equal elements."""
    planes = ops.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    return ops.select(ops.reshape(ops.hardmax(planes), x.shape) > 0, g, 0)


@family.define(**_GLOBAL, gradient=_global_max_gradient, samples=_GLOBAL_SAMPLES)
def global_max_pool(x: Any) -> Any:
    """The largest element of each channel of each image. The spatial axes stay, with size 1."""
    return ops.reduce_max(x, axes=_spatial_axes(x), keepdims=True)


@family.define(**_GLOBAL, samples=_GLOBAL_SAMPLES)
def global_average_pool(x: Any) -> Any:
    """The mean of each channel of each image. The spatial axes stay, with size 1."""
    return ops.reduce_mean(x, axes=_spatial_axes(x), keepdims=True)


@family.define(
    attributes=[NORM_ORDER],
    **_GLOBAL,
    samples=[Sample((2, 3, 4), p=1), Sample((2, 3, 4), p=2.5), *_GLOBAL_SAMPLES],
)
def global_lp_pool(x: Any, *, p: float) -> Any:
    """The p-norm of each channel of each image. The spatial axes stay, with size 1."""
    if p in (1, 2):
        norm = ops.reduce_norm1 if p == 1 else ops.reduce_norm2
        return norm(x, axes=_spatial_axes(x), keepdims=True)
    return formulas.kept_p_norm(x, axes=_spatial_axes(x), p=p)


def window_valid(**given: Any) -> None:
    """The window's attributes have values for each spatial axis."""
    checked_window(**given)


def shape_valid(x: TensorSpec, shape: TensorSpec | None) -> None:
    """shape keeps the batch and channels of x."""
    if shape is None:
        return
    sizes = tuple(shape.contents.tolist())
    if min(sizes) < 0 or shapes_differ(sizes[:2], x.shape[:2]):
        raise Mismatch("shape", f"sizes of 0 or more that start with {x.shape[:2]}", sizes)


def _unpooled(
    x: TensorSpec, shape: TensorSpec | None, kernel_shape: tuple[int, ...], **attributes: Any
) -> TensorSpec:
    if shape is None:
        image = Sliding.of(attributes).image(x.shape[2:], kernel_shape)
    else:
        image = (None,) * (x.rank - 2) if shape.value is None else tuple(shape.value[2:].tolist())
    return TensorSpec(x.shape[:2] + image, x.dtype)


def _max_unpool_gradient(x: Tensor, indices: Tensor, shape: Tensor, g: Tensor, **_: Any) -> Tensor:
    places, size = flat(indices), math.prod(x.shape)
    places = ops.ensure(places, places >= 0, argument="indices", expected="indices of 0 or more")
    numbers = positions(x, size).astype(INT64 if is_open(size) or size >= 2**31 else "int32")
    last = filled(numbers, [math.prod(g.shape)], 0)
    last = ops.scatter_elements(last, places, numbers, reduction="max")
    stays = ops.gather(last, places) == numbers
    return ops.reshape(ops.select(stays, ops.gather(flat(g), places), 0), x.shape)


_PLACES = np.array([[[1, 2], [4, 4]]])

family.declare(
    "max_unpool",
    """Zeros, with each element of x put back at its index from `max_pool_indices`.

    Where an index is repeated, the last element stays, and it alone has a gradient.
    """,
    inputs=[
        "x",
        Input("indices", INDEX_DTYPES, "Indices into the flattened output."),
        Input("shape", INTEGERS, "The shape that was pooled.", optional=True, host=True),
    ],
    attributes=[_KERNEL_SHAPE, STRIDES, PADS],
    shapes=lambda x_rank: {
        **dict.fromkeys(["x", "indices"], "batch channels length *rest"),
        "shape": f"rank={x_rank}",
        "y": IMAGES,
    },
    dtype_of={"y": "x"},
    constraints=[window_valid, shape_valid],
    infer=_unpooled,
    gradient_rule=_max_unpool_gradient,
    samples=[
        Sample((1, 2, 2), _PLACES, None, kernel_shape=(2,), strides=(2,)),
        Sample((1, 2, 2), _PLACES, np.array([1, 2, 4]), kernel_shape=(3,)),
        Sample((1, 2, 2), _PLACES, None, kernel_shape=(2, 2), violates="window_valid"),
        Sample((1, 2, 2), _PLACES, np.array([1, 3, 4]), kernel_shape=(2,), violates="shape_valid"),
    ],
)
