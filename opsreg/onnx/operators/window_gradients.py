"""The gradients of convolutions and pools, for which ONNX has no operators."""

from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import Windows
from opsreg.core.dtypes import compute_dtype
from opsreg.graph.draft import Value
from opsreg.onnx.forms import OpNode, exports
from opsreg.onnx.operators.gradients import added_at
from opsreg.onnx.windows import onto_windows, over_windows, pads_of, window_attributes


def _steps(windows: Windows) -> dict[str, Any]:
    return {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}


def _cut(node: OpNode, image: Value, like: Value, starts: list[int] | None = None) -> Any:
    """The part of `image` from `starts` on that has the spatial shape of `like`."""
    first = node.constant(starts or [0] * (like.rank - 2))
    ends = node.shape(like, 2) + first if starts else node.shape(like, 2)
    return node.onnx("Slice", image, first, ends, list(range(2, like.rank)))


def _spread(node: OpNode, g: Value, weights: Value, x: Value, windows: Windows, group: int) -> Any:
    """The adjoint of a convolution of `x`. The windows may end up to a stride short of it."""
    spare = [w.stride - 1 for w in windows]
    whole = node.onnx(
        "ConvTranspose", g, weights, group=group, output_padding=spare, **_steps(windows)
    )
    return _cut(node, whole, x, [w.before for w in windows])


def _weight_gradient(node: OpNode, image: Value, g: Value, windows: Windows) -> Any:
    """A convolution of the image with `g`, in which the batch and the channels change places."""
    weights, group = node.inputs[1], node["group"]
    spatial, channels = range(2, image.rank), weights.size(1)
    batch, sizes = node.shape(image, 0, 1), node.shape(image, 2)
    grouped = node.reshape(image, batch, [group, channels], sizes)
    grouped = node.onnx("Transpose", grouped, perm=(2, 1, 0, *(axis + 1 for axis in spatial)))
    taps = node.onnx(
        "Conv",
        node.reshape(grouped, [channels], batch * group, sizes),
        node.onnx("Transpose", g, perm=(1, 0, *spatial)),
        group=group,
        pads=pads_of(windows),
        strides=[w.dilation for w in windows],
        dilations=[w.stride for w in windows],
    )
    return _cut(node, node.onnx("Transpose", taps, perm=(1, 0, *spatial)), weights)


def _bias_gradient(node: OpNode) -> list[Value]:
    _, _, bias, g = node.inputs
    return [] if bias is None else [node.emit("reduce_sum", g, axes=(0, *range(2, g.rank)))]


@exports("conv_bp")
def conv_gradient(node: OpNode) -> list[Value]:
    x, weights, _, g = node.inputs
    windows = over_windows(node, weights)
    dx = _spread(node, g, weights, x, windows, node["group"])
    return [dx, _weight_gradient(node, x, g, windows), *_bias_gradient(node)]


@exports("conv_transpose_bp")
def conv_transpose_gradient(node: OpNode) -> list[Value]:
    x, weights, _, g = node.inputs
    windows = onto_windows(node)
    dx = node.onnx(
        "Conv", g, weights, group=node["group"], pads=pads_of(windows), **_steps(windows)
    )
    return [_cut(node, dx, x), _weight_gradient(node, g, x, windows), *_bias_gradient(node)]


@exports("max_pool_bp")
def max_pool_gradient(node: OpNode) -> Any:
    x, g = node.inputs
    _, places = node.onnx("MaxPool", x, outputs=2, **window_attributes(node))
    return added_at(node, places, g, x)


@exports("average_pool_bp")
def average_pool_gradient(node: OpNode) -> Any:
    """Each channel is an image of its own, and the pool a convolution with ones."""
    x, g = node.inputs
    windows, dtype = over_windows(node), compute_dtype(g.dtype)
    kernel = node.constant(np.ones((1, 1, *node["kernel_shape"]), dtype))
    counted = node.shape(x, 2)
    before, after = [w.before for w in windows], [w.after for w in windows]
    if node["count_include_pad"]:
        counted = counted + np.add(before, after)
        before = after = [0] * len(windows)
    ones = node.emit("fill", node.joined([1, 1], counted), np.ones((), dtype))
    overhang = [pad + w.stride - 1 for pad, w in zip(after, windows, strict=True)]
    counts = node.onnx("Conv", ones, kernel, pads=before + overhang, **_steps(windows))
    shares = node.cast(g, dtype) / node.emit("maximum", _cut(node, counts, g), 1)
    images = node.shape(g, 0, 1) * node.shape(g, 1, 2)
    shares = node.reshape(shares, images, [1], node.shape(g, 2))
    return node.reshape_like(_spread(node, shares, kernel, x, windows, 1), x)
