"""Calls at realistic sizes from every area that PyTorch also has, in both libraries' spelling."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F


class Random(NamedTuple):
    """An input to draw: normal, or uniform if it has bounds."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    bounds: tuple[float, float] | None = None
    scale: float = 1

    def drawn(self, random: np.random.Generator) -> Any:
        if self.bounds is None:
            return (self.scale * random.standard_normal(self.shape)).astype(self.dtype)
        values = np.asarray(random.uniform(*self.bounds, self.shape))
        return (values if "float" in self.dtype else np.floor(values)).astype(self.dtype)


class Workload(NamedTuple):
    area: str
    op: str
    inputs: tuple[Any, ...]
    """A `Random`, a shape for normal float32, or an array for an input that stays on the host."""
    attributes: Mapping[str, Any]
    torch: Callable[..., Any]
    """Takes the inputs that are drawn. For a gradient it is the forward function."""
    is_gradient: bool = False


WORKLOADS: list[Workload] = []


def _add(
    area: str, op: str, peer: Any, *inputs: Any, grad: bool = False, **attributes: Any
) -> None:
    WORKLOADS.append(Workload(area, op, inputs, attributes, peer))
    if grad:
        WORKLOADS.append(WORKLOADS[-1]._replace(is_gradient=True))


def _integers(high: int, *shape: int) -> Random:
    return Random(shape, "int64", (0, high))


def _weights(*shape: int) -> Random:
    return Random(shape, scale=float(np.prod(shape[1:])) ** -0.5)


TOKENS, ODD, MATRIX = (8, 128, 768), (31, 97, 251), (1024, 1000)
IMAGES, SMALL_IMAGES = (8, 64, 56, 56), (16, 256, 14, 14)
HALF, DOUBLE = Random(TOKENS, "float16"), Random(ODD, "float64")
POSITIVE, INTEGER = Random(ODD, bounds=(0.1, 9)), Random(ODD, "int32", (-1000, 1000))
MASK = Random(TOKENS, "bool", (0, 2))

add = partial(_add, "elementwise")
add("add", torch.add, TOKENS, TOKENS)
add("add", torch.add, INTEGER, INTEGER)
add("multiply", torch.mul, IMAGES, (64, 1, 1), grad=True)
add("divide", torch.div, ODD, POSITIVE, grad=True)
add("maximum", torch.maximum, ODD, ODD)
add("relu", torch.relu, IMAGES, grad=True)
add("gelu", F.gelu, TOKENS, grad=True)
add("gelu", F.gelu, HALF)
add("sigmoid", torch.sigmoid, ODD, grad=True)
add("tanh", torch.tanh, DOUBLE)
add("swiglu", lambda x, value: F.silu(x) * value, TOKENS, TOKENS, grad=True)
add("exp", torch.exp, ODD)
add("log", torch.log, POSITIVE)
add("sqrt", torch.sqrt, POSITIVE)
add("sin", torch.sin, ODD, grad=True)
add("atan", torch.atan, ODD)
add("pow", torch.pow, POSITIVE, ODD)
add("floor", torch.floor, ODD)
add("less", torch.lt, TOKENS, TOKENS)
add("select", torch.where, MASK, TOKENS, TOKENS, grad=True)
add("cast", torch.Tensor.half, TOKENS, dtype="float16")
add("cast", torch.Tensor.float, HALF, dtype="float32")
add("cast", torch.Tensor.int, ODD, dtype="int32")

add = partial(_add, "reduce")
add("reduce_sum", torch.sum, TOKENS)
add("reduce_sum", lambda x: x.sum(-1), TOKENS, axes=(-1,), grad=True)
add("reduce_sum", lambda x: x.sum(0), MATRIX, axes=(0,))
add("reduce_sum", lambda x: x.sum((0, 2, 3)), IMAGES, axes=(0, 2, 3))
add("reduce_sum", lambda x: x.sum(1), DOUBLE, axes=(1,))
add("reduce_sum", lambda x: x.sum(-1, dtype=x.dtype), INTEGER, axes=(-1,))
add("reduce_mean", lambda x: x.mean(1), ODD, axes=(1,), grad=True)
add("reduce_mean", lambda x: x.mean(-1), HALF, axes=(-1,))
add("reduce_max", lambda x: x.amax(-1), ODD, axes=(-1,), grad=True)
add("reduce_min", lambda x: x.amin(0), MATRIX, axes=(0,))
add("reduce_norm2", lambda x: x.norm(dim=-1), TOKENS, axes=(-1,), grad=True)
add("reduce_logsumexp", lambda x: x.logsumexp(-1), MATRIX, axes=(-1,), grad=True)
add("argmax", lambda x: x.argmax(-1), MATRIX, axis=-1)
add("cumsum", lambda x: x.cumsum(-1), MATRIX, axis=-1, grad=True)
add("cumsum", lambda x: x.cumsum(1), ODD, axis=1)
add("logcumsumexp", lambda x: x.logcumsumexp(-1), (256, 500), axis=-1)
add("top_k", lambda x: x.topk(10), (64, 32000), np.array(10))

add = partial(_add, "shape")
add("transpose", lambda x: x.T, MATRIX)
add("transpose", lambda x: x.permute(0, 2, 3, 1), IMAGES, perm=(0, 2, 3, 1), grad=True)
add("concat", lambda *xs: torch.cat(xs, 1), SMALL_IMAGES, SMALL_IMAGES, axis=1)
add("pad", lambda x: F.pad(x, (1, 1, 1, 1)), IMAGES, np.array([0, 0, 1, 1] * 2), grad=True)
add(
    "pad",
    lambda x: F.pad(x, (3,) * 4, "reflect"),
    IMAGES,
    np.array([0, 0, 3, 3] * 2),
    mode="reflect",
)
add("tile", lambda x: x.repeat(4, 2), (256, 500), np.array([4, 2]))
add("trilu", torch.triu, MATRIX)
add("depth_to_space", lambda x: F.pixel_shuffle(x, 2), IMAGES, block_size=2, mode="CRD")

add = partial(_add, "index")
add("gather", lambda x, i: F.embedding(i, x), (30000, 384), _integers(30000, 16, 128), grad=True)
add("gather", lambda x, i: x.index_select(1, i), MATRIX, _integers(1000, 500), axis=1)
add(
    "gather_elements",
    lambda x, i: x.gather(1, i),
    MATRIX,
    _integers(1000, 1024, 200),
    axis=1,
    grad=True,
)
add(
    "scatter_elements",
    lambda x, i, updates: x.scatter_add(1, i, updates),
    *(MATRIX, _integers(1000, 1024, 200), (1024, 200)),
    axis=1,
    reduction="add",
)

add = partial(_add, "linalg")
add("matmul", torch.matmul, (512, 768), _weights(768, 768), grad=True)
add("matmul", torch.matmul, (48, 127, 64), (48, 64, 127))
add("matmul", torch.matmul, Random((300, 301), "float64"), Random((301, 303), "float64"))
add(
    "einsum",
    partial(torch.einsum, "bqd,bkd->bqk"),
    (48, 128, 64),
    (48, 128, 64),
    equation="bqd,bkd->bqk",
)
add("matrix_determinant", torch.linalg.det, Random((500, 16, 16), scale=0.5))
add("dft", lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0])), (512, 1024, 1), onesided=True)

add = partial(_add, "norms and losses")
add("softmax", lambda x: x.softmax(-1), (8, 12, 128, 128), grad=True)
add("softmax", lambda x: x.softmax(1), (8, 21, 64, 65), axis=1)
add("softmax", lambda x: x.softmax(-1), HALF)
add("log_softmax", lambda x: x.log_softmax(-1), (32, 32000), grad=True)
add("layer_norm", lambda x, *p: F.layer_norm(x, (768,), *p), TOKENS, (768,), (768,), grad=True)
add(
    "layer_norm",
    lambda x, *p: F.layer_norm(x, (251,), *p),
    DOUBLE,
    *[Random((251,), "float64")] * 2,
)
add("rms_norm", lambda x, gain: F.rms_norm(x, (768,), gain, 1e-5), TOKENS, (768,), grad=True)
add("group_norm", lambda x, *p: F.group_norm(x, 32, *p), IMAGES, (64,), (64,), groups=32, grad=True)
add("instance_norm", lambda x, *p: F.instance_norm(x, None, None, *p), IMAGES, (64,), (64,))
add(
    "batch_norm",
    lambda x, gain, bias, mean, variance: F.batch_norm(x, mean, variance, gain, bias),
    *(IMAGES, (64,), (64,), (64,), Random((64,), bounds=(0.5, 2))),
)
for images in (IMAGES, SMALL_IMAGES):
    add(
        "batch_norm_training",
        lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True),
        *(images, images[1:2], images[1:2]),
        grad=True,
    )
add("lp_normalize", lambda x: F.normalize(x, dim=-1), TOKENS)
add("local_response_norm", lambda x: F.local_response_norm(x, 5), SMALL_IMAGES, size=5)
add("softmax_cross_entropy", F.cross_entropy, MATRIX, _integers(1000, 1024), grad=True)
add("softmax_cross_entropy", F.cross_entropy, (4, 21, 96, 97), _integers(21, 4, 96, 97))
add("nll_loss", F.nll_loss, (4, 21, 96, 97), _integers(21, 4, 96, 97), grad=True)


def _adam(x: Any, g: Any, v: Any, h: Any) -> tuple[Any, ...]:
    v, h = v.lerp(g, 0.1), (h * 0.999).addcmul_(g, g, value=0.001)
    return x.addcdiv(v, h.sqrt().add_(1e-6), value=-0.01), v, h


add("adam", _adam, np.array(0.01), np.array(0), ODD, ODD, ODD, POSITIVE)

add = partial(_add, "layers")
PADDED: dict[str, Any] = {"pads": (1, 1, 1, 1)}
add(
    "conv",
    partial(F.conv2d, padding=1),
    (4, 64, 56, 56),
    _weights(64, 64, 3, 3),
    grad=True,
    **PADDED,
)
add("conv", F.conv2d, SMALL_IMAGES, _weights(512, 256, 1, 1), grad=True)
add(
    "conv",
    partial(F.conv2d, stride=2, padding=3),
    (2, 3, 224, 224),
    _weights(64, 3, 7, 7),
    strides=(2, 2),
    pads=(3,) * 4,
)
add(
    "conv",
    partial(F.conv2d, padding=1, groups=64),
    IMAGES,
    _weights(64, 1, 3, 3),
    group=64,
    grad=True,
    **PADDED,
)
add("conv", partial(F.conv1d, padding=2), (4, 128, 1001), _weights(128, 128, 5), pads=(2, 2))
add(
    "conv_transpose",
    partial(F.conv_transpose2d, stride=2, padding=1),
    (4, 128, 28, 28),
    _weights(128, 64, 4, 4),
    strides=(2, 2),
    **PADDED,
)
add(
    "max_pool",
    lambda x: F.max_pool2d(x, 3, 2, 1),
    IMAGES,
    kernel_shape=(3, 3),
    strides=(2, 2),
    grad=True,
    **PADDED,
)
add(
    "average_pool",
    lambda x: F.avg_pool2d(x, 2),
    IMAGES,
    kernel_shape=(2, 2),
    strides=(2, 2),
    grad=True,
)
add("global_average_pool", lambda x: F.adaptive_avg_pool2d(x, 1), SMALL_IMAGES)
HEADS = [(2, 8, 256, 64)] * 3
add("attention", F.scaled_dot_product_attention, *HEADS, grad=True)
add("attention", partial(F.scaled_dot_product_attention, is_causal=True), *HEADS, causal=True)


def _lstm(x: Any, *weights: Any) -> Any:
    """PyTorch orders the gates i, f, c, o where ONNX has i, o, f, c."""
    reordered = [w[0].view(4, 256, -1)[[0, 2, 3, 1]].flatten(0, 1) for w in weights]
    start = [x.new_zeros(1, x.shape[1], 256)] * 2
    return torch.lstm(x, start, reordered, False, 1, 0.0, x.requires_grad, False, False)[0][:, None]


add(
    "lstm", _lstm, (64, 16, 128), *(Random((1, 1024, n), scale=0.06) for n in (128, 256)), grad=True
)

add = partial(_add, "image")
SIZE = np.array([8, 64, 112, 112])
add("resize", lambda x: F.interpolate(x, scale_factor=2), IMAGES, SIZE)
add(
    "resize",
    lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    IMAGES,
    SIZE,
    mode="linear",
    grad=True,
)
add(
    "grid_sample",
    partial(F.grid_sample, align_corners=False),
    (4, 32, 64, 64),
    Random((4, 64, 64, 2), bounds=(-1, 1)),
)

add = partial(_add, "quantize")
add(
    "dequantize_linear",
    lambda x, scale: x * scale,
    Random(TOKENS, "int8", (-127, 127)),
    Random((), bounds=(0.1, 0.2)),
)
add(
    "quantize_linear",
    lambda x, scale: (x / scale).round_().clamp_(0, 255).byte(),
    TOKENS,
    Random((), bounds=(0.1, 0.2)),
)
