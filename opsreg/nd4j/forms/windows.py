"""Convolutions, pools and patches.

Their integer lists start alike: kernel sizes, strides, pads and dilations for each spatial axis,
and then a mode. Mode 0 pads both sides as given, 1 is "same", and 2 is causal, for `conv1d`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import along, as_dtype_of, flat, move_axis
from opsreg.core.dtypes import INT64, DType
from opsreg.core.opdef import OpDef, Sample
from opsreg.nd4j.arguments import expect, ints
from opsreg.nd4j.declaring import Data, Float, Host, Ints, Real, form, vjp

_SAME, _CAUSAL = 1, 2


def _lists(count: int, rest: str, **own: Any) -> Any:
    """The options of a form whose integers are a geometry and then `rest`."""
    usual = {"k": 0, "s": 1, "p": 0, "d": 1}
    geometry = {kind + axis: value for kind, value in usual.items() for axis in "dhw"[-count:]}
    return {
        "i": f"{' '.join(geometry)} mode {rest}",
        "defaults": {**geometry, "mode": 0, **own},
        "choices": {"weights_format": range(3)},
    }


class _Geometry(NamedTuple):
    sizes: Ints
    strides: Ints
    pads: Ints
    dilations: Ints
    mode: int

    @classmethod
    def of(cls, given: dict[str, Any], sizes: Ints | None = None) -> "_Geometry":
        """`sizes` are those of the weights. A kernel size of 0 or less is read from them."""
        own, strides, pads, dilations = (
            tuple(given[kind + axis] for axis in "dhw" if kind + axis in given) for kind in "kspd"
        )
        sizes = sizes or own
        agree = all(k <= 0 or k == n for k, n in zip(own, sizes, strict=True))
        expect(agree, "weights", f"a kernel of {own}", sizes)
        steps = sizes, strides, dilations
        expect(min(map(min, steps)) > 0, "sizes, strides, dilations", "1 or more", steps)
        is_causal = given["mode"] == _CAUSAL and len(sizes) == 1
        return cls(
            sizes, strides, pads, dilations, _CAUSAL if is_causal else int(given["mode"] != 0)
        )

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.sizes, self.dilations, strict=True)]

    @property
    def steps(self) -> Any:
        return {"strides": self.strides, "dilations": self.dilations}

    def margins(self, lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        """The pads before and after. In mode 1 they are negative if strides skip elements."""
        if self.mode == _CAUSAL:
            return [span - 1 for span in self.spans], [0] * len(lengths)
        if self.mode != _SAME:
            return list(self.pads), list(self.pads)
        axes = zip(lengths, self.strides, self.spans, strict=True)
        totals = [(-(-n // stride) - 1) * stride + span - n for n, stride, span in axes]
        return [int(n / 2) for n in totals], [n - int(n / 2) for n in totals]

    def applied(self, op: Callable[..., Any], x: Any, *others: Any, **attributes: Any) -> Any:
        """A built-in op of windows, on an x whose channels come first."""
        before, after = self.margins(x.shape[2:])
        if self.mode == _SAME:
            x = x[(..., *(slice(-n if n < 0 else None, None) for n in before))]
            before, after = ([max(n, 0) for n in side] for side in (before, after))
        return op(x, *others, pads=before + after, **self.steps, **attributes)

    def transposed(self, x: Any, weights: Any, bias: Any, lengths: Sequence[int]) -> Any:
        """The transpose of the convolution from these lengths to those of x."""
        before, _ = self.margins(lengths)
        axes = zip(x.shape[2:], self.strides, self.spans, before, lengths, strict=True)
        crops = before + [(n - 1) * stride + span - a - m for n, stride, span, a, m in axes]
        if min(crops) >= 0:
            return ops.conv_transpose(x, weights, bias, pads=crops, **self.steps)
        y = ops.conv_transpose(x, weights, **self.steps)
        y = ops.pad(y, [-n for n in crops], axes=list(range(2, x.ndim)))
        return y if bias is None else y + along(bias, 1, x.ndim)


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


def _convolved(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    return geometry.applied(ops.conv, x, weights, bias)


def _convolved_by_channel(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    multiplier, channels, *sizes = weights.shape
    weights = ops.reshape(move_axis(weights, 0, 1), (channels * multiplier, 1, *sizes))
    return geometry.applied(ops.conv, x, weights, bias, group=channels)


def _deconvolved(x: Any, weights: Any, bias: Any, geometry: _Geometry) -> Any:
    axes = zip(x.shape[2:], geometry.strides, geometry.spans, geometry.pads, strict=True)
    is_same = geometry.mode == _SAME
    lengths = [n * s if is_same else (n - 1) * s + span - 2 * p for n, s, span, p in axes]
    return geometry.transposed(x, weights, bias, lengths)


def _layouts(count: int) -> Any:
    return _lists(count, "channels_last weights_format", channels_last=False, weights_format=0)


def _declare_convolution(name: str, doc: str, count: int, apply: Callable[..., Any]) -> OpDef:
    sample = Sample((2, 2, *[4] * count), (*[2] * count, 2, 2), sw=2, mode=_SAME)
    ranks = {"x": count + 2, "weights": count + 2}

    @form(sample, name=name, doc=doc, ranks=ranks, **_layouts(count))
    def convolution(x: Float, weights: Float, bias: Float = None, **given: Any) -> Any:
        weights = _as_out_in_kernel(weights, given["weights_format"])
        geometry, is_last = _Geometry.of(given, weights.shape[2:]), given["channels_last"]
        bias = None if bias is None else flat(bias)
        return _back(apply(_first(x, is_last), weights, bias, geometry), is_last)

    return convolution


_FORMATS = (
    "The weights' formats are 0 (*kernel, in, out), 1 (out, in, *kernel), 2 (out, *kernel, in)."
)
_CONVOLUTION = f"A correlation in one group. {_FORMATS}"
_TRANSPOSED = 'A transposed convolution. In the formats of `conv2d`, "in" and "out" are swapped.'
_declare_convolution("conv1d", _CONVOLUTION, 1, _convolved)
conv2d = _declare_convolution("conv2d", _CONVOLUTION, 2, _convolved)
_declare_convolution("conv3dnew", _CONVOLUTION, 3, _convolved)
_declare_convolution("deconv2d", _TRANSPOSED, 2, _deconvolved)
_declare_convolution("deconv3d", _TRANSPOSED, 3, _deconvolved)
depthwise_conv2d = _declare_convolution(
    "depthwise_conv2d",
    'As `conv2d`, with a multiplier m for "out": output channel c * m + j comes from channel c.',
    2,
    _convolved_by_channel,
)


@form(Sample((2, 3, 4, 4), (1, 1, 3, 2), (2,)), i="channels_last weights_format", ranks={"x": 4})
def pointwise_conv2d(
    x: Float,
    weights: Float,
    bias: Float = None,
    *,
    channels_last: bool = False,
    weights_format: int = 0,
) -> Any:
    """`conv2d` with a kernel of 1 by 1."""
    layouts = {"channels_last": channels_last, "weights_format": weights_format}
    return conv2d(x, weights, bias, kh=1, kw=1, **layouts)


_SEPARABLE = (2, 2, 4, 4), (2, 2, 2, 3), (1, 1, 6, 2), (2,)


@form(Sample(*_SEPARABLE), ranks={"x": 4}, own_bp=True, **_layouts(2))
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
    **_layouts(2),
)
def sconv2d_bp(
    x: Float, g: Float, depthwise: Float, pointwise: Float = None, bias: Float = None, **given: Any
) -> Any:
    """The gradient of `sconv2d`."""
    return vjp(sconv2d)(x, depthwise, pointwise, bias, g, **given)


def _input_gradient(shape: Host, weights: Float, g: Float, **given: Any) -> Any:
    """The gradient of `conv2d` for an x of this shape."""
    is_last, sizes = given["channels_last"], ints(shape)
    expect(len(sizes) == 4, "shape", "4 sizes", sizes)
    weights, g = _as_out_in_kernel(weights, given["weights_format"]), _first(g, is_last)
    geometry, lengths = _Geometry.of(given, weights.shape[2:]), sizes[2 - is_last :][:2]
    axes = zip(lengths, *geometry.margins(lengths), geometry.spans, geometry.strides, strict=True)
    windows = tuple((n + a + b - span) // stride + 1 for n, a, b, span, stride in axes)
    expect(g.shape[2:] == windows, "g", f"spatial sizes {windows}", g.shape[2:])
    dx = _back(geometry.transposed(g, weights, None, lengths), is_last)
    expect(dx.shape == sizes, "shape", f"{dx.shape}, to suit the weights and g", sizes)
    return dx


for _name in ("deconv2d_tf", "conv2d_input_bp"):
    form(
        Sample(np.array([1, 2, 4, 4]), (2, 2, 2, 3), (1, 3, 3, 3)),
        name=_name,
        outputs="dx",
        ranks={"weights": 4, "g": 4},
        **_layouts(2),
    )(_input_gradient)


def _declare_pool(
    names: str, doc: str, count: int, pool: Callable[..., Any], extra: str, **own: Any
) -> None:
    name, *synonyms = names.split()
    options = _lists(count, f"{extra} channels_last", **own, channels_last=False)
    if name == "maxpool2d":
        options["gradient_synonyms"] = "MaxPool2D_bp MaxPool_bp"
    kernel = {f"k{axis}": 2 for axis in "dhw"[-count:]}
    sample = Sample((2, 2, *[3] * count), mode=_SAME, **kernel)  # type: ignore[arg-type]

    @form(
        sample, name=name, doc=doc, synonyms=" ".join(synonyms), ranks={"x": count + 2}, **options
    )
    def pooling(x: Float, **given: Any) -> Any:
        geometry, is_last = _Geometry.of(given), given["channels_last"]
        attributes = {"kernel_shape": geometry.sizes, **{each: given[each] for each in own}}
        return _back(geometry.applied(pool, _first(x, is_last), **attributes), is_last)


_MAX = "The maximum of each window. Padding never wins."
_MEAN = "The mean of each window: of its real elements, or with the padding counted."
_declare_pool("maxpool2d MaxPool2D MaxPool maxpool", _MAX, 2, ops.max_pool, "_")
_declare_pool("maxpool3dnew", _MAX, 3, ops.max_pool, "_")
for _names, _count in (("avgpool2d AvgPool2D AvgPool avgpool", 2), ("avgpool3dnew", 3)):
    _declare_pool(
        _names, _MEAN, _count, ops.average_pool, "count_include_pad", count_include_pad=False
    )
_declare_pool(
    "pnormpool2d PnormPool2D PnormPool pnormpool",
    "The p-norm of each window.",
    2,
    ops.lp_pool,
    "p",
    p=2,
)

_IMAGES = Sample((2, 2, 3, 4), kh=2, kw=2, sw=2)


@form(_IMAGES, d="dtype", outputs="y indices!", ranks={"x": 4}, **_lists(2, ""))
def max_pool_with_argmax(x: Real, *, dtype: DType = INT64, **given: Any) -> Any:
    """`maxpool2d` on NCHW, and the flat index of each maximum within its item of the batch."""
    geometry = _Geometry.of(given)
    before, after = geometry.margins(x.shape[2:])
    window: Any = {"kernel_shape": geometry.sizes, "pads": [max(n, 0) for n in before + after]}
    indices = ops.max_pool_indices(x, **window, **geometry.steps) % max(math.prod(x.shape[1:]), 1)
    return ops.max_pool(x, **window, **geometry.steps), as_dtype_of(indices, dtype)


@form(_IMAGES, t="value", ranks={"x": 4}, **_lists(2, ""))
def im2col(x: Real, *, value: float = 0, **given: Any) -> Any:
    """The windows of NCHW images, in shape (N, C, kH, kW, oH, oW). The pads hold a value."""
    geometry = _Geometry.of(given)
    return geometry.applied(ops.extract_patches, x, kernel_shape=geometry.sizes, value=value)


@form(
    Sample((1, 2, 2, 2, 3, 2), height=4, width=4, sw=2),
    i="sh sw ph pw height width dh dw",
    defaults={"sh": 1, "sw": 1, "ph": 0, "pw": 0, "dh": 1, "dw": 1},
    ranks={"columns": 6},
)
def col2im(columns: Real, *, height: int, width: int, **given: int) -> Any:
    """The sum of windows as `im2col` gives them. What falls outside the image is dropped."""
    batch, channels, kh, kw, *windows = columns.shape
    geometry = _Geometry.of({**given, "kh": kh, "kw": kw, "mode": 0})
    axes = zip(windows, geometry.strides, geometry.spans, strict=True)
    covered = [(n - 1) * stride + span for n, stride, span in axes]
    stacked = ops.reshape(columns, (batch, channels * kh * kw, math.prod(windows)))
    y = ops.fold(stacked, covered, (kh, kw), **geometry.steps)
    top, left = geometry.pads
    expect(min(top, left, height, width) >= 0, "pads, height, width", "0 or more", geometry.pads)
    missing = [max(top + height - covered[0], 0), max(left + width - covered[1], 0)]
    return ops.pad(y, [0, 0, *missing], axes=[2, 3])[..., top : top + height, left : left + width]


def _as_in_tensorflow(op: Any, geometry: _Geometry, x: Any, *others: Any, **attributes: Any) -> Any:
    """On NHWC images, whose "same" padding never crops."""
    pads = [max(n, 0) for side in geometry.margins(x.shape[1:3]) for n in side]
    return op(move_axis(x, -1, 1), *others, pads=pads, **geometry.steps, **attributes)


@form(
    Sample((2, 4, 5, 3), kh=2, kw=2, sw=2, same=True),
    i="kh kw sh sw dh dw same",
    defaults={"kh": int, "kw": int, "sh": 1, "sw": 1, "dh": 1, "dw": 1},
    ranks={"x": 4},
)
def extract_image_patches(x: Real, *, same: bool = False, **given: int) -> Any:
    """The windows of NHWC images, padded with zeros, in shape (N, oH, oW, kH * kW * C)."""
    geometry = _Geometry.of({**given, "ph": 0, "pw": 0, "mode": int(same)})
    patches = _as_in_tensorflow(ops.extract_patches, geometry, x, kernel_shape=geometry.sizes)
    patches = ops.transpose(patches, perm=(0, 4, 5, 2, 3, 1))
    return ops.reshape(patches, (*patches.shape[:3], math.prod(patches.shape[3:])))


@form(
    Sample((2, 4, 5, 3), (2, 2, 3), same=True, steps=(1, 1, 2, 1, 1, 2, 1, 1)),
    i="same *steps",
    ranks={"x": 4, "weights": 3},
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
    steps = ints(rates, steps[:4]) + ints(strides, steps[4:8])
    expect(len(steps) == 8 and min(steps) > 0, "steps", "4 rates and 4 strides above 0", steps)
    geometry = _Geometry(weights.shape[:2], steps[5:7], (0, 0), steps[1:3], int(same))
    return move_axis(_as_in_tensorflow(ops.dilate, geometry, x, move_axis(weights, 2, 0)), 1, -1)


def _declare_upsampling(count: int, synonyms: str, bp_synonyms: str) -> None:
    factors = [f"f{axis}" for axis in "dhw"[-count:]]
    name, shape = f"upsampling{count}d", (2,) * (count + 2)

    @form(
        Sample(shape, fw=3),
        name=name,
        synonyms=synonyms,
        i=f"{' '.join(factors)} channels_first",
        defaults=dict.fromkeys(factors, 1),
        ranks={"x": count + 2},
        own_bp=True,
    )
    def forward(x: Data, *, channels_first: bool = False, **given: int) -> Any:
        """x with each element repeated by a factor along each spatial axis."""
        for axis, factor in enumerate(factors, 1 + channels_first):
            x = ops.repeat_elements(x, counts=[given[factor]], axis=axis)
        return x

    sample = Sample(shape, (*shape[:-2], 6, 2))

    @form(sample, name=f"{name}_bp", synonyms=bp_synonyms, i="channels_first", outputs="dx")
    def backward(x: Float, g: Float, *, channels_first: bool = False) -> Any:
        """The gradient of upsampling. The factors follow from the shapes."""
        axes = enumerate(factors, 1 + channels_first)
        given = {factor: g.shape[axis] // max(x.shape[axis], 1) for axis, factor in axes}
        return vjp(forward)(x, g, channels_first=channels_first, **given)


_declare_upsampling(2, "upsampling", "upsampling_bp")
_declare_upsampling(3, "", "")
