"""The fused norms, activations and products that ONNX Runtime's optimiser writes."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, move_axis
from opsreg.core.dtypes import FLOATS, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.onnx.contrib import contrib, not_implemented
from opsreg.onnx.converters import OnnxNode, Value, dtype_of
from opsreg.onnx.operators.linalg import gemm
from opsreg.onnx.operators.nn import trailing_axes
from opsreg.onnx.operators.windows import convolution


def widened(x: Value | None) -> Any:
    """16-bit floats in float32, so that nothing overflows between the steps of one operator."""
    if x is None or x.dtype not in FLOATS:
        return x
    return as_dtype_of(x, compute_dtype(x.dtype))


def total(*terms: Value | None) -> Any:
    """The sum of the terms that are present, not yet rounded to 16 bits."""
    return reduce(operator.add, (widened(each) for each in terms if each is not None))


def ensured(x: Any, condition: Any, argument: str, expected: str) -> Any:
    return ops.ensure(x, condition, argument=argument, expected=expected)


def positions_along(x: Value, axis: int) -> Any:
    """0, 1, 2... for an axis of any length."""
    return ops.range(0, ops.shape_of(x)[axis], 1)


# Norms.


def _inverse_rms(node: OnnxNode, x: Value, axes: Sequence[int]) -> Any:
    wide = widened(x)
    return 1 / ops.sqrt(ops.reduce_mean(wide * wide, axes=axes, keepdims=True) + node["epsilon"])


# ONNX Runtime puts this one in the standard's domain.
@contrib("SimplifiedLayerNormalization", "X scale", domain="", axis=-1, epsilon=1e-5, stash_type=1)
def simplified_layer_norm(node: OnnxNode) -> Any:
    (x, gain), axes = node.inputs, trailing_axes(node)
    outputs = [as_dtype_of(ops.rms_norm(x, gain, axes=axes, epsilon=node["epsilon"]), gain.dtype)]
    if node.wants(1):
        outputs.append(as_dtype_of(_inverse_rms(node, x, axes), dtype_of(node["stash_type"])))
    return outputs


@contrib("SkipLayerNormalization", "input skip gamma beta? bias?", epsilon=1e-12)
@contrib("SkipSimplifiedLayerNormalization", "input skip gamma bias?", epsilon=1e-12)
def skip_norm(node: OnnxNode) -> Any:
    x, skip, *parameters, bias = node.inputs
    h, statistics, is_rms = total(x, skip, bias), (None, None), "Simplified" in node.op_type
    if any(node.wanted[1:3]) and is_rms:
        inverse = _inverse_rms(node, h, (-1,))
        statistics = ops.zeros_like(inverse), inverse
    elif any(node.wanted[1:3]):
        statistics = ops.layer_norm_statistics(h, epsilon=node["epsilon"])
    y = node.emit("rms_norm" if is_rms else "layer_norm", h, *parameters, epsilon=node["epsilon"])
    return as_dtype_of(y, x.dtype), *statistics, as_dtype_of(h, x.dtype)


@contrib(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "position_ids?",
    epsilon=1e-12,
    mask_index_type=1,
)
def embed_layer_norm(node: OnnxNode) -> Any:
    """mask_index_type only says whether the second output, each sequence's length, is in use."""
    ids, segment_ids, words, places, segments, gain, bias, mask, positions = node.inputs
    if (segment_ids is None) != (segments is None):
        raise Mismatch("segment_ids", "it and segment_embedding together", "only one")
    positions = positions_along(ids, 1) if positions is None else positions
    lookups = {
        "input_ids": (words, ids),
        "position_ids": (places, positions),
        "segment_ids": (segments, segment_ids),
    }
    rows = [
        ops.gather(table, ensured(indices, indices >= 0, name, "values of 0 or more"))
        for name, (table, indices) in lookups.items()
        if table is not None
    ]
    h = total(*rows)
    seen = ops.zeros_like(ids) if mask is None else mask == 1
    lengths = ops.reduce_sum(seen.astype("int32"), axes=(1,))
    y = ops.layer_norm(h, gain, bias, epsilon=node["epsilon"])
    return as_dtype_of(y, words.dtype), lengths, as_dtype_of(h, words.dtype)


# Activations.


@contrib("Gelu", "X")
@contrib("BiasGelu", "A B")
@contrib("FastGelu", "X bias?")
def gelu(node: OnnxNode) -> Any:
    approximate = "tanh" if node.op_type == "FastGelu" else "none"
    y = ops.gelu(total(*node.inputs), approximate=approximate)
    return as_dtype_of(y, node.inputs[0].dtype)


@contrib("QuickGelu", "X", alpha=1.702)
def quick_gelu(node: OnnxNode) -> Any:
    return ops.scaled_swish(node.inputs[0], alpha=node["alpha"])


_ACTIVATIONS = {
    "Relu": ("relu",),
    "Tanh": ("tanh",),
    "Sigmoid": ("sigmoid",),
    "Softplus": ("softplus",),
    "Softsign": ("softsign",),
    "HardSwish": ("hardswish",),
    "Elu": ("elu", "alpha"),
    "LeakyRelu": ("lrelu", "alpha"),
    "ThresholdedRelu": ("thresholdedrelu", "theta"),
    "HardSigmoid": ("clipped_linear", "alpha", "beta"),
    "Selu": ("scaled_elu", "alpha", "gamma"),
    "Clip": ("clip", "low", "high"),
}
"""The op, and the names of its parameters."""


def _activated(node: OnnxNode, x: Value, parameters: Sequence[float]) -> Any:
    if not (activation := node["activation"]):
        return x
    if activation not in _ACTIVATIONS:
        raise not_implemented(node, f"activation={activation!r}")
    op, *names = _ACTIVATIONS[activation]
    if len(parameters) < len(names):
        raise Mismatch("activation_params", f"{len(names)} for {activation}", len(parameters))
    return node.emit(op, x, **dict(zip(names, parameters, strict=False)))


# Products.


def _batch_first(x: Value, wanted: int) -> Any:
    """transBatch says that the rows come before the batch axes."""
    if not wanted:
        return x
    if x.rank < 3:
        raise Mismatch("transBatchA and transBatchB", "operands of rank 3 or more", x.shape)
    return move_axis(x, 0, -2)


@contrib("FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(node: OnnxNode) -> Any:
    a, b = node.inputs
    a, b = _batch_first(a, node["transBatchA"]), _batch_first(b, node["transBatchB"])
    flips = {"transpose_x": node["transA"], "transpose_y": node["transB"]}
    return node.emit("matmul", a, b, alpha=node["alpha"], **flips)


@contrib(
    "FusedGemm",
    "A B C?",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation="",
    activation_alpha=np.nan,
    activation_beta=np.nan,
    activation_gamma=np.nan,
)
def fused_gemm(node: OnnxNode) -> Any:
    second = "activation_gamma" if node["activation"] == "Selu" else "activation_beta"
    given = [node[name] for name in ("activation_alpha", second) if not np.isnan(node[name])]
    y = gemm(attrs.evolve(node, inputs=tuple(widened(x) for x in node.inputs)))
    return as_dtype_of(_activated(node, y, given), node.inputs[0].dtype)


@contrib(
    "FusedConv",
    "X W B? Z?",
    kernel_shape=(),
    strides=(),
    dilations=(),
    pads=(),
    auto_pad="NOTSET",
    group=1,
    activation="",
    activation_params=(),
)
def fused_conv(node: OnnxNode) -> Any:
    inputs = tuple(widened(x) for x in node.inputs[:3])
    y = convolution(attrs.evolve(node, op_type="Conv", inputs=inputs))
    y = _activated(node, total(y, node.inputs[3]), node["activation_params"])
    return as_dtype_of(y, node.inputs[0].dtype)
