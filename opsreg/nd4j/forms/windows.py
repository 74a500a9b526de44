"""Convolutions, pools and patches.

Their integer lists start alike: kernel sizes, strides, pads and dilations for each spatial axis,
and then a mode. Mode 0 pads both sides as given, 1 is "same", and 2 is causal, for `conv1d`.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import along, as_dtype_of, filled, flat, is_open, move_axis
from opsreg.core.dtypes import FLOATS, INT64, promote
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import OpDef, Rule, Sample
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import expect, ints, vector
from opsreg.nd4j.declaring import Function, form, own_refusals, vjp
from opsreg.nd4j.kinds import Count, Data, Float, Host, IndexType, Ints, Real

_SAME, _CAUSAL = 1, 2
_LENGTHS = {"d": "depth", "h": "height", "w": "width"}
_RANGES = {"sd sh sw dd dh dw": "[1, inf)", "pd ph pw": "[0, inf)"}


def _lists(count: int, kernel: Any = int, **own: Any) -> Any:
    """The options of a form whose integers are a geometry and then its own."""
    axes, usual = "dhw"[-count:], {"k": kernel, "s": 1, "p": 0, "d": 1}
    geometry = {kind + axis: value for kind, value in usual.items() for axis in axes}
    return {
        "defaults": {**geometry, "mode": 0, **own},
        "choices": {"weights_format": range(3), "mode": range(3) if count == 1 else ()},
        "ranges": _RANGES | ({"kd kh kw p": "[1, inf)"} if kernel is int else {}),
    }


def _image(channels: str, lengths: Iterable[str], channels_last: bool = False) -> str:
    spatial = " ".join(lengths)
    return f"batch {spatial} {channels}" if channels_last else f"batch {channels} {spatial}"


class _Geometry(NamedTuple):
    sizes: Ints
    strides: Ints
    pads: Ints
    dilations: Ints
    mode: int

    @classmethod
    def of(cls, given: dict[str, Any], sizes: Ints | None = None) -> "_Geometry":
        """`sizes` are those of the weights, if there are any."""
        own, strides, pads, dilations = (
            tuple(given[kind + axis] for axis in "dhw" if kind + axis in given) for kind in "kspd"
        )
        mode = given["mode"] if len(own) == 1 else int(given["mode"] != 0)
        return cls(sizes or own, strides, pads, dilations, mode)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.sizes, self.dilations, strict=True)]

    @property
    def steps(self) -> Any:
        return {"strides": self.strides, "dilations": self.dilations}

    def margins(self, lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        """The pads before and after. In mode 1 they are negative if strides skip elements."""
        expect(0 not in self.sizes, "weights", "a kernel that is not empty", "an empty one")
        if self.mode == _CAUSAL:
            return [span - 1 for span in self.spans], [0] * len(lengths)
        if self.mode != _SAME:
            return list(self.pads), list(self.pads)
        axes = zip(lengths, self.strides, self.spans, strict=True)
        totals = [(-(-n // stride) - 1) * stride + span - n for n, stride, span in axes]
        return [int(n / 2) for n in totals], [n - int(n / 2) for n in totals]

    def require(self, x: Any, least: Sequence[int]) -> None:
        """Only in mode 0 can x be too short. Built-in ops would number its axes their own way."""
        for axis, (length, needed) in enumerate(zip(x.shape[2:], least, strict=True)):
            if not (self.mode or is_open(length - needed)) and length < needed:
                expected = f"size {needed} or more on spatial axis {axis}, for this kernel and pad"
                raise Mismatch("x", expected, length)

    def applied(self, op: Function, x: Any, *others: Any, crops: bool = True, **own: Any) -> Any:
        """A built-in op of windows, on an x whose channels come first.

        libnd4j's "same" crops x where the pads are negative, and TensorFlow's does not.
        """
        before, after = self.margins(x.shape[2:])
        self.require(x, [span - 2 * pad for span, pad in zip(self.spans, self.pads, strict=True)])
        if self.mode == _SAME and crops:
            x = x[(..., *(slice(-n if n < 0 else None, None) for n in before))]
        return op(x, *others, pads=[max(n, 0) for n in before + after], **self.steps, **own)


def _first(x: Any, channels_last: bool) -> Any:
    return move_axis(x, -1, 1) if channels_last else x


def _back(y: Any, channels_last: bool) -> Any:
    return move_axis(y, 1, -1) if channels_last else y


def _as_out_in_kernel(weights: Any, weights_format: int) -> Any:
    """The formats are 0 (*kernel, in, out), 1 (out, in, *kernel) and 2 (out, *kernel, in)."""
    rank = weights.ndim
    if weights_format == 0:
        return ops.transpose(weights, perm=(rank - 1, rank - 2, *range(rank - 2)))
    return _first(weights, channels_last=weights_format == 2)


def _kernel_names(given: dict[str, Any]) -> dict[str, str]:
    """By axis. A size of 0 or less is left to the weights."""
    axes = [axis for axis in "dhw" if f"k{axis}" in given]
    return {a: f"k{a}" if given[f"k{a}"] > 0 else f"kernel_{_LENGTHS[a]}" for a in axes}


def _weights(kernel: Iterable[str], inputs: str, outputs: str, weights_format: int) -> str:
    formats = "{0} {1} {2}", "{2} {1} {0}", "{2} {0} {1}"
    return formats[weights_format].format(" ".join(kernel), inputs, outputs)


def _convolution_shapes(channels: tuple[str, str, str], /, **given: Any) -> dict[str, Any]:
    """The channels are those of the weights' "in" and "out", and those of y."""
    kernel, is_last = _kernel_names(given), given["channels_last"]
    return {
        "x": _image("channels", map(_LENGTHS.__getitem__, kernel), is_last),
        "weights": _weights(kernel.values(), *channels[:2], given["weights_format"]),
        "bias": vector(channels[2]),
        "y": _image(channels[2], "_" * len(kernel), is_last),
    }


def _by_layout(shapes: Function, count: int, *ranks: str) -> Rule:
    kernel = (f"k{axis}" for axis in "dhw"[-count:])
    return Rule(shapes, (*kernel, "channels_last", "weights_format", *ranks))


def _convolved(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    return geometry.applied(ops.conv, x, weights, bias)


def _convolved_by_channel(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    multiplier, channels, *sizes = weights.shape
    weights = ops.reshape(move_axis(weights, 0, 1), (channels * multiplier, 1, *sizes))
    return geometry.applied(ops.conv, x, weights, bias, group=channels)


def _deconvolved(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    lengths = [n * stride for n, stride in zip(x.shape[2:], geometry.strides, strict=True)]
    before, after = geometry.margins(lengths)
    axes = zip(geometry.spans, geometry.strides, geometry.pads, strict=True)
    geometry.require(x, [max((2 * pad - span) // stride + 2, 1) for span, stride, pad in axes])
    if min(before + after) >= 0:
        return ops.conv_transpose(x, weights, bias, pads=before + after, **geometry.steps)
    y = ops.conv_transpose(x, weights, **geometry.steps)
    y = ops.pad(y, [-n for n in before + after], axes=list(range(2, x.ndim)))
    return y if bias is None else y + along(bias, 1, x.ndim)


def _layouts(count: int) -> Any:
    return _lists(count, 0, channels_last=False, weights_format=0)


_CHANNELS = {
    _convolved: ("channels", "outputs", "outputs"),
    _convolved_by_channel: ("channels", "multiplier", "channels*multiplier"),
    _deconvolved: ("outputs", "channels", "outputs"),
}


def _declare_convolution(name: str, doc: str, count: int, apply: Function) -> OpDef:
    @form(
        Sample((2, 2, *[4] * count), (*[2] * count, 2, 2), sw=2, mode=_SAME),
        name=name,
        doc=doc,
        shapes=_by_layout(partial(_convolution_shapes, _CHANNELS[apply]), count),
        **_layouts(count),
    )
    def convolution(x: Float, weights: Float, bias: Float = None, **given: Any) -> Any:
        weights = _as_out_in_kernel(weights, given["weights_format"])
        geometry, is_last = _Geometry.of(given, weights.shape[2:]), given["channels_last"]
        bias = None if bias is None else flat(bias)
        return _back(apply(_first(x, is_last), weights, bias, geometry), is_last)

    return convolution


_FORMATS = "0 (*kernel, in, out), 1 (out, in, *kernel), 2 (out, *kernel, in)"
_CONVOLUTION = f"A correlation in one group. The weights' formats are {_FORMATS}."
_TRANSPOSED = 'A transposed convolution. In the formats of `conv2d`, "in" and "out" are swapped.'
_declare_convolution("conv1d", _CONVOLUTION, 1, _convolved)
conv2d = _declare_convolution("conv2d", _CONVOLUTION, 2, _convolved)
_declare_convolution("conv3dnew", _CONVOLUTION, 3, _convolved)
_declare_convolution("deconv2d", _TRANSPOSED, 2, _deconvolved)
_declare_convolution("deconv3d", _TRANSPOSED, 3, _deconvolved)
_DOC = 'As `conv2d`, with a multiplier m for "out": output channel c * m + j comes from channel c.'
depthwise_conv2d = _declare_convolution("depthwise_conv2d", _DOC, 2, _convolved_by_channel)


def _pointwise_shapes(channels_last: bool, weights_format: int) -> dict[str, Any]:
    return {
        "x": _image("channels", ["height width"], channels_last),
        "weights": _weights(["1 1"], "channels", "outputs", weights_format),
        "bias": vector("outputs"),
        "y": _image("outputs", ["height width"], channels_last),
    }


@form(
    Sample((2, 3, 4, 4), (1, 1, 3, 2), (2,)),
    defaults={"channels_last": False, "weights_format": 0},
    choices={"weights_format": range(3)},
    shapes=_pointwise_shapes,
)
def pointwise_conv2d(x: Float, weights: Float, bias: Float = None, **layouts: Any) -> Any:
    """`conv2d` with a kernel of 1 by 1."""
    return conv2d(x, weights, bias, mode=_SAME, **layouts)


_SEPARABLE = (2, 2, 4, 4), (2, 2, 2, 3), (1, 1, 6, 2), (2,)


def _separable_shapes(pointwise_rank: int | None, bias_rank: int | None, **given: Any) -> Any:
    is_bias = pointwise_rank in (1, 2) and bias_rank is None
    middle = "channels*multiplier"
    outputs = middle if is_bias or pointwise_rank is None else "outputs"
    shapes = _convolution_shapes(("channels", "multiplier", outputs), **given)
    pointwise = _weights(["1 1"], middle, outputs, given["weights_format"])
    shapes["depthwise"] = shapes.pop("weights")
    return shapes | {"pointwise": shapes["bias"] if is_bias else pointwise}


_SEPARABLE_SHAPES = _by_layout(_separable_shapes, 2, "pointwise_rank", "bias_rank")


@form(Sample(*_SEPARABLE), own_bp=True, shapes=_SEPARABLE_SHAPES, **_layouts(2))
@own_refusals(weights="depthwise")
def sconv2d(
    x: Float, depthwise: Float, pointwise: Float = None, bias: Float = None, **given: Any
) -> Any:
    """`depthwise_conv2d` and then `pointwise_conv2d`. A third input below rank 4 is the bias."""
    if pointwise is None or (pointwise.ndim < 4 and bias is None):
        return depthwise_conv2d(x, depthwise, bias if pointwise is None else pointwise, **given)
    layouts = {name: given[name] for name in ("channels_last", "weights_format")}
    return pointwise_conv2d(depthwise_conv2d(x, depthwise, **given), pointwise, bias, **layouts)


@form(
    Sample(_SEPARABLE[0], (2, 2, 3, 3), *_SEPARABLE[1:]),
    outputs="dx ddepthwise dpointwise? dbias?",
    dtype_of={"dpointwise dbias": FLOATS},
    shapes=sconv2d,
    **_layouts(2),
)
def sconv2d_bp(
    x: Float, g: Float, depthwise: Float, pointwise: Float = None, bias: Float = None, **given: Any
) -> Any:
    """The gradient of `sconv2d`."""
    return vjp(sconv2d)(x, depthwise, pointwise, bias, g, **given)


def _input_gradient_shapes(**given: Any) -> dict[str, Any]:
    shapes = _convolution_shapes(_CHANNELS[_convolved], **given)
    g, dx = (_image(each, "__", given["channels_last"]) for each in ("outputs", "channels"))
    return {"shape": vector("4"), "weights": shapes["weights"], "g": g, "dx": dx}


def shape_suits_g(shape: TensorSpec, weights: TensorSpec, g: TensorSpec, **given: Any) -> None:
    """An x of this shape has the batch of g, and the channels of the weights."""
    sizes, is_last = ints(shape.contents), given["channels_last"]
    channels = weights.shape[(2, 1, 3)[given["weights_format"]]]
    differs = shapes_differ((sizes[0], sizes[1 + 2 * is_last]), (g.shape[0], channels))
    expected = f"sizes of 0 or more, with a batch of {g.shape[0]} and {channels} channels"
    expect(min(sizes) >= 0 and not differs, "shape", expected, sizes)


@form(
    Sample(np.array([1, 2, 4, 4]), (2, 2, 2, 3), (1, 3, 3, 3)),
    twin="conv2d_input_bp",
    outputs="dx",
    shapes=_by_layout(_input_gradient_shapes, 2),
    constraints=[shape_suits_g],
    **_layouts(2),
)
@own_refusals(x="shape")
def deconv2d_tf(shape: Host, weights: Float, g: Float, **given: Any) -> Any:
    """The gradient of `conv2d` for an x of this shape."""
    x = filled(g, ints(shape), 0, promote(weights.dtype, g.dtype))
    return vjp(conv2d)(x, weights, None, g, **given)[0]


def _resizing_shapes(count: int, /, channels_last: bool) -> dict[str, str]:
    """For an op that changes only the spatial sizes."""
    x = _image("channels", [*_LENGTHS.values()][-count:], channels_last)
    return {"x": x, "y": _image("channels", "_" * count, channels_last)}


def _declare_pool(name: str, doc: str, count: int, pool: Function, **own: Any) -> None:
    """A pool without an attribute of its own skips that place in the list."""
    options = _lists(count, **own, channels_last=False)
    if not own:
        options["i"] = " ".join(options["defaults"]).replace("mode", "mode _")

    @form(
        name=name,
        doc=doc,
        gradient_synonyms="MaxPool2D_bp MaxPool_bp" if "MaxPool" in name else "",
        shapes=partial(_resizing_shapes, count),
        **options,
    )
    def pooling(x: Float, **given: Any) -> Any:
        geometry, is_last = _Geometry.of(given), given["channels_last"]
        attributes = {"kernel_shape": geometry.sizes, **{each: given[each] for each in own}}
        return _back(geometry.applied(pool, _first(x, is_last), **attributes), is_last)


_MAX = "The maximum of each window. Padding never wins."
_MEAN = "The mean of each window: of its real elements, or with the padding counted."
_NORM = "The p-norm of each window."
_declare_pool("maxpool2d MaxPool2D MaxPool maxpool", _MAX, 2, ops.max_pool)
_declare_pool("maxpool3dnew", _MAX, 3, ops.max_pool)
for _name, _count in (("avgpool2d AvgPool2D AvgPool avgpool", 2), ("avgpool3dnew", 3)):
    _declare_pool(_name, _MEAN, _count, ops.average_pool, count_include_pad=False)
_declare_pool("pnormpool2d PnormPool2D PnormPool pnormpool", _NORM, 2, ops.lp_pool, p=2)

_NCHW, _NHWC = "batch channels height width", "batch height width channels"


@form(
    outputs="y indices",
    shapes={"x": _NCHW, "y indices": "batch channels _ _"},
    dtype_of={"y": "x"},
    **_lists(2),
)
def max_pool_with_argmax(x: Real, *, dtype: IndexType = INT64, **given: Any) -> Any:
    """`maxpool2d` on NCHW, and the flat index of each maximum within its item of the batch."""
    geometry = _Geometry.of(given)
    y = geometry.applied(ops.max_pool, x, kernel_shape=geometry.sizes, crops=False)
    indices = geometry.applied(ops.max_pool_indices, x, kernel_shape=geometry.sizes, crops=False)
    return y, as_dtype_of(indices % max(math.prod(x.shape[1:]), 1), dtype)


@form(shapes={"x": _NCHW, "y": "batch channels kh kw _ _"}, **_lists(2))
def im2col(x: Real, *, value: float = 0, **given: Any) -> Any:
    """The windows of NCHW images, in shape (N, C, kH, kW, oH, oW). The pads hold a value."""
    geometry = _Geometry.of(given)
    return geometry.applied(ops.extract_patches, x, kernel_shape=geometry.sizes, value=value)


def has_windows(columns: TensorSpec) -> None:
    """There is a window or more, and they are not empty."""
    expected = "sizes of 1 or more after the channels"
    expect(0 not in columns.shape[2:], "columns", expected, f"shape {columns.shape}")


@form(
    Sample((1, 2, 2, 2, 3, 2), height=4, width=4, sw=2),
    Sample((1, 2, 2, 2, 0, 2), height=4, width=4, violates="has_windows"),
    i="sh sw ph pw height width dh dw",
    defaults={"sh sw": 1, "ph pw": 0, "dh dw": 1},
    shapes={"columns": "batch channels kh kw _rows _columns", "y": _NCHW},
    ranges=_RANGES,
    constraints=[has_windows],
)
def col2im(columns: Real, *, height: Count, width: Count, **given: int) -> Any:
    """The sum of windows as `im2col` gives them. What falls outside the image is dropped."""
    batch, channels, kh, kw, *windows = columns.shape
    geometry = _Geometry.of({**given, "kh": kh, "kw": kw, "mode": 0})
    axes = zip(windows, geometry.strides, geometry.spans, strict=True)
    covered = [(n - 1) * stride + span for n, stride, span in axes]
    stacked = ops.reshape(columns, (batch, channels * kh * kw, math.prod(windows)))
    y = ops.fold(stacked, covered, (kh, kw), **geometry.steps)
    top, left = geometry.pads
    missing = [max(top + height - covered[0], 0), max(left + width - covered[1], 0)]
    return ops.pad(y, [0, 0, *missing], axes=[2, 3])[..., top : top + height, left : left + width]


@form(
    defaults={"kh kw": int, "sh sw dh dw": 1, "same": False},
    shapes={"x": _NHWC, "y": "batch _ _ kh*kw*channels"},
    ranges={"kh kw sh sw dh dw": "[1, inf)"},
)
def extract_image_patches(x: Real, **given: int) -> Any:
    """The windows of NHWC images, padded with zeros, in shape (N, oH, oW, kH * kW * C)."""
    geometry = _Geometry.of({**given, "ph": 0, "pw": 0, "mode": given["same"]})
    x = move_axis(x, -1, 1)
    patches = geometry.applied(ops.extract_patches, x, kernel_shape=geometry.sizes, crops=False)
    patches = ops.transpose(patches, perm=(0, 4, 5, 2, 3, 1))
    return ops.reshape(patches, (*patches.shape[:3], math.prod(patches.shape[3:])))


def _spatial_steps(name: str, host: Any, listed: Ints) -> Ints:
    values = ints(host, listed)
    fits = len(values) == 4 and min(values) > 0
    expect(fits, "steps" if host is None else name, f"4 {name} of 1 or more", values)
    return values[1:3]


@form(
    Sample((2, 4, 5, 3), (2, 2, 3), same=True, steps=(1, 1, 2, 1, 1, 2, 1, 1)),
    shapes={
        "x": _NHWC,
        "weights": "kh kw channels",
        "rates strides": vector("4"),
        "y": "batch _ _ channels",
    },
)
def dilation2d(
    x: Float,
    weights: Float,
    rates: Host = None,
    strides: Host = None,
    *,
    same: bool = False,
    steps: Ints = (1,) * 8,
) -> Any:
    """`dilate` on NHWC, with weights (kH, kW, C). `steps` is 4 rates and 4 strides, as NHWC."""
    rates = _spatial_steps("rates", rates, steps[:4])
    strides = _spatial_steps("strides", strides, steps[4:8])
    geometry = _Geometry(weights.shape[:2], strides, (0, 0), rates, int(same))
    y = geometry.applied(ops.dilate, move_axis(x, -1, 1), move_axis(weights, 2, 0), crops=False)
    return move_axis(y, 1, -1)


def _declare_upsampling(count: int, synonym: str = "") -> None:
    factors, name = [f"f{axis}" for axis in "dhw"[-count:]], f"upsampling{count}d"

    def shapes(channels_first: bool) -> dict[str, str]:
        return _resizing_shapes(count, not channels_first)

    @form(
        name=f"{name} {synonym}",
        i=f"{' '.join(factors)} channels_first",
        defaults=dict.fromkeys(factors, 1),
        shapes=shapes,
        ranges=dict.fromkeys(factors, "[1, inf)"),
        own_bp=True,
    )
    def forward(x: Data, *, channels_first: bool = False, **given: int) -> Any:
        """x with each element repeated by a factor along each spatial axis."""
        for axis, factor in enumerate(factors, 1 + channels_first):
            x = ops.repeat_elements(x, counts=[given[factor]], axis=axis)
        return x

    @form(name=f"{name}_bp", synonyms=synonym and f"{synonym}_bp", shapes=forward)
    def backward(x: Float, g: Float, *, channels_first: bool = False) -> Any:
        """The gradient of upsampling. The factors follow from the shapes."""
        axes = enumerate(factors, 1 + channels_first)
        given = {factor: max(g.shape[axis] // max(x.shape[axis], 1), 1) for axis, factor in axes}
        return vjp(forward)(x, g, channels_first=channels_first, **given)


_declare_upsampling(2, "upsampling")
_declare_upsampling(3)
