"""PyTorch's layers and losses, by opsreg's names and arguments."""

from functools import partial
from typing import Any

import torch

from opsreg.conformance.peers.torch_arrays import F, Function, need


def _window(name: str, x: Any, strides: Any, pads: Any, dilations: Any = ()) -> Function:
    """The function of that name for the rank of x, such as `conv2d`, given x and the window."""
    rank = x.ndim - 2
    need(rank <= 3, "more than three spatial axes")
    need(pads[:rank] == pads[rank:], "uneven padding")
    window = {"padding": pads[:rank]} if pads else {}
    window |= {"dilation": dilations} if set(dilations) - {1} else {}
    return partial(getattr(F, f"{name}{rank}d"), x, stride=strides or 1, **window)


def _conv(x: Any, w: Any, b: Any, strides: Any, dilations: Any, pads: Any, group: int) -> Any:
    need(x.shape[1], "convolution of no channels")
    return _window("conv", x, strides, pads, dilations)(w, b, groups=group)


def _conv_transpose(
    x: Any, w: Any, b: Any, strides: Any, dilations: Any, pads: Any, group: int, output_padding: Any
) -> Any:
    convolve = _window("conv_transpose", x, strides, pads, dilations)
    return convolve(w, b, groups=group, output_padding=output_padding or 0)


def _max_pool(
    x: Any, kernel_shape: Any, strides: Any, dilations: Any, pads: Any, ceil_mode: bool
) -> Any:
    return _window("max_pool", x, strides, pads, dilations)(kernel_shape, ceil_mode=ceil_mode)


def _max_pool_indices(
    x: Any, kernel_shape: Any, strides: Any, dilations: Any, pads: Any, ceil_mode: bool
) -> Any:
    """PyTorch counts within each channel."""
    pool = _window("max_pool", x, strides, pads, dilations)
    _, indices = pool(kernel_shape, ceil_mode=ceil_mode, return_indices=True)
    channels = torch.arange(x.shape[:2].numel()).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return indices + channels * x.shape[2:].numel()


def _average_pool(
    x: Any, kernel_shape: Any, strides: Any, pads: Any, ceil_mode: bool, count_include_pad: bool
) -> Any:
    pool = _window("avg_pool", x, strides, pads)
    return pool(kernel_shape, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


def _lp_pool(x: Any, kernel_shape: Any, strides: Any, p: float) -> Any:
    """PyTorch documents a sum of powers, and not of the magnitudes' powers."""
    kernel = kernel_shape[0] if x.ndim == 3 else kernel_shape
    return _window("lp_pool", x.abs(), strides, ())(p, kernel)


def _global_pool(kind: str, x: Any) -> Any:
    need(3 <= x.ndim <= 5 and x.numel(), "such image")
    return getattr(F, f"adaptive_{kind}_pool{x.ndim - 2}d")(x, 1)


def _fold(x: Any, image: Any, block: Any, strides: Any, dilations: Any, pads: Any) -> Any:
    need(len(image) == 2 and pads[:2] == pads[2:], "such blocks")
    return F.fold(x, image, block, dilations or 1, pads[:2] or 0, strides or 1)


def _trailing(x: Any, axes: Any) -> Any:
    need(sorted(each % x.ndim for each in axes) == [*range(x.ndim)][-len(axes) :], "such axes")
    return x.shape[-len(axes) :]


def _batch_norm(x: Any, gain: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    need(x.ndim > 1 and gain.ndim == 1, "such parameters")
    need(not mean.requires_grad, "gradient for the running statistics")
    return F.batch_norm(x, mean, variance, gain, bias, eps=epsilon)


def _batch_norm_training(x: Any, gain: Any, bias: Any, epsilon: float) -> Any:
    need(x.ndim > 1 and gain.ndim == 1 and x.numel(), "such parameters")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    return F.batch_norm(x, None, None, gain, bias, training=True, eps=epsilon), mean, variance


def _loss(loss: Function, x: Any, y: Any, weights: Any, reduction: str, ignore_index: Any) -> Any:
    ignored = -(2**62) if ignore_index is None else ignore_index
    return loss(x, y.long(), weights, reduction=reduction, ignore_index=ignored)


def _unweighted(
    loss: Function, x: Any, labels: Any, weights: Any, reduction: str, **rest: Any
) -> Any:
    need(weights is None and x.numel() and x.shape == labels.shape, "such weights")
    return loss(x, labels, reduction=reduction.removesuffix("_nonzero"), **rest)


def _attention(q: Any, k: Any, v: Any, mask: Any, *cache: Any, causal: bool, scale: Any) -> Any:
    need(q.ndim == 4 and all(each is None for each in cache), "cache")
    need(mask is None or not causal, "mask beside is_causal")
    need(q.shape[1] and k.shape[1], "attention without heads")
    options = {"is_causal": causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


# Where each of PyTorch's gates is among ONNX's.
_GATES = {"rnn_tanh": [0], "gru": [1, 0, 2], "lstm": [0, 2, 3, 1]}


def _recurrent(name: str, *inputs: Any, direction: str, linear_before_reset: bool = False) -> Any:
    x, w, r, bias, lengths, h, *others = inputs
    c, peepholes = others or (None, None)
    need(lengths is None and peepholes is None and direction != "reverse", "such layer")
    need(linear_before_reset == (name == "gru") and x.numel() and r.numel(), "such cell")
    parts = (w, r) if bias is None else (w, r, *bias.chunk(2, dim=1))
    order = _GATES[name]
    weights = [
        part[way].unflatten(0, (len(order), -1))[order].flatten(0, 1)
        for way in range(len(w))
        for part in parts
    ]
    h, c = (x.new_zeros(len(w), x.shape[1], r.shape[2]) if s is None else s for s in (h, c))
    flags = bias is not None, 1, 0.0, x.requires_grad, len(w) == 2, False
    y, *states = getattr(torch, name)(x, (h, c) if name == "lstm" else h, weights, *flags)
    return y.unflatten(2, (len(w), -1)).transpose(1, 2), *states


def _resize(
    x: Any, sizes: Any, *_: Any, mode: str, coordinates: str, nearest_mode: str, like: Any
) -> Any:
    need(sizes and 3 <= x.ndim <= 5 and x.shape[:2] == like.shape[:2], "such resizing")
    need(x.is_floating_point(), "such rounding of integers")
    if mode == "nearest":
        need((coordinates, nearest_mode) == ("asymmetric", "floor"), "such rounding")
        return F.interpolate(x, like.shape[2:])
    need(coordinates in ("half_pixel", "align_corners"), "such coordinates")
    theirs = ["", "bi", "tri"][x.ndim - 3] + mode
    return F.interpolate(x, like.shape[2:], mode=theirs, align_corners=coordinates[0] == "a")


def _grid_sample(x: Any, grid: Any, mode: str, padding: str, align_corners: bool) -> Any:
    need(grid.isfinite().all(), "rule for a point that is not finite")
    theirs = mode if mode == "nearest" else f"bi{mode}"
    return F.grid_sample(x, grid, theirs, padding, align_corners)


def _affine_grid(theta: Any, size: Any, align_corners: bool) -> Any:
    need(not align_corners or 1 not in size[2:], "corners of a lone pixel")
    return F.affine_grid(theta, size, align_corners)


FUNCTIONS: dict[str, Function] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "fold": _fold,
    "max_pool": _max_pool,
    "max_pool_indices": _max_pool_indices,
    "average_pool": _average_pool,
    "lp_pool": _lp_pool,
    "global_average_pool": partial(_global_pool, "avg"),
    "global_max_pool": partial(_global_pool, "max"),
    "softmax": lambda x, axis: F.softmax(x, axis),
    "log_softmax": lambda x, axis: F.log_softmax(x, axis),
    "layer_norm": lambda x, w, b, axes, epsilon: F.layer_norm(x, _trailing(x, axes), w, b, epsilon),
    "rms_norm": lambda x, gain, axes, epsilon: F.rms_norm(x, _trailing(x, axes), gain, epsilon),
    "lp_normalize": lambda x, axis, p: F.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "batch_norm": _batch_norm,
    "batch_norm_training": _batch_norm_training,
    "instance_norm": lambda x, w, b, epsilon: F.instance_norm(x, weight=w, bias=b, eps=epsilon),
    "group_norm": lambda x, gain, bias, groups, epsilon: F.group_norm(
        x, groups, gain, bias, epsilon
    ),
    "local_response_norm": lambda x, size, alpha, beta, bias: (
        # It puts the extra channel of an even size before, and not after.
        F.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)
    ),
    "nll_loss": partial(_loss, F.nll_loss),
    "softmax_cross_entropy": partial(_loss, F.cross_entropy),
    "l1_loss": partial(_unweighted, F.l1_loss),
    "mse_loss": partial(_unweighted, F.mse_loss),
    "huber": partial(_unweighted, F.huber_loss),
    "sigmoid_cross_entropy": lambda x, labels, weights, reduction: _unweighted(
        F.binary_cross_entropy_with_logits, x, labels, weights, reduction
    ),
    "attention": _attention,
    "rnn": partial(_recurrent, "rnn_tanh"),
    "gru": partial(_recurrent, "gru"),
    "lstm": partial(_recurrent, "lstm"),
    "resize": _resize,
    "grid_sample": _grid_sample,
    "affine_grid": _affine_grid,
}
