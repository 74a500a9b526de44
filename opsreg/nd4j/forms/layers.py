"""Normalisation, dense layers and attention."""

import functools
import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import along, as_dtype_of, filled, flat, kept_shape, rounded_once
from opsreg.catalogue.signatures import axis_names
from opsreg.core.opdef import OpDef, Sample
from opsreg.core.rules import normal_axes, shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import axes_within, expect, in_slots, vector
from opsreg.nd4j.checks import ALIKE
from opsreg.nd4j.declaring import form, vjp
from opsreg.nd4j.kinds import Amount, Count, Float, Ints, Number


@form(synonyms="local_response_normalization", shapes={"x y": "batch height width channels"})
@rounded_once
def lrn(x: Float, *, radius: Count, bias: float, alpha: float, beta: float) -> Any:
    """x / (bias + alpha * Σx²) ** beta, over the channels of NHWC within the radius."""
    channels = x.shape[-1]
    radius = min(radius, channels)
    squares = ops.pad(x * x, [radius, radius], axes=[3])
    near = (squares[..., start : start + channels] for start in range(2 * radius + 1))
    return x * (bias + alpha * functools.reduce(ops.add, near)) ** -beta


def _standardized(x: Any, axes: Ints) -> Any:
    centred = x - ops.reduce_mean(x, axes=axes, keepdims=True)
    deviation = ops.standard_deviation(x, axes=axes, keepdims=True)
    is_flat = ~(deviation > 0)
    return ops.select(is_flat, 0, centred / ops.select(is_flat, 1, deviation))


@form(Sample((2, 5), axes=(1,)), shapes=ALIKE)
@rounded_once
def standardize(x: Float, axes: Ints = ()) -> Any:
    """(x - mean) / the population's deviation, and 0 where that would be NaN."""
    return _standardized(x, axes_within(x.ndim, axes))


def _layer_norm_shapes(channels_first: bool, x_rank: int) -> dict[str, str]:
    x = "batch channels *rest" if channels_first and x_rank > 1 else "*batch channels"
    return {"x y": x, "gain bias": "channels"}


@form(Sample((2, 5), (5,), (5,), axes=(1,)), b="channels_first", shapes=_layer_norm_shapes)
@rounded_once
def layer_norm(
    x: Float, gain: Float, bias: Float = None, *, axes: Ints = (), channels_first: bool = True
) -> Any:
    """`standardize`, with no epsilon, and then a gain and a bias for each channel."""
    axis = 1 if channels_first and x.ndim > 1 else -1
    y = _standardized(x, axes_within(x.ndim, axes)) * along(gain, axis, x.ndim)
    return y if bias is None else y + along(bias, axis, x.ndim)


_BATCH_NORM: Any = {
    "i": "has_gain has_bias axes",
    "defaults": {"has_gain has_bias": True, "epsilon": 1e-5},
    "ranges": {"epsilon": "[0, inf)"},
    "gives": "floats",
}
_STATISTICS = (2, 3, 4), (3,), np.array([0.5, 2.0, 1.25]), (3,), (3,)


def _batch_norm_shapes(parameters: str, like_x: str) -> Any:
    def shapes(has_gain: bool, has_bias: bool, axes: Ints, x_rank: int) -> dict[str, str]:
        spanned, sizes = normal_axes(axes or [-1], x_rank), axis_names(x_rank)
        in_place = " ".join(size if axis in spanned else "1" for axis, size in enumerate(sizes))
        each = sizes[spanned[0]] if len(spanned) == 1 else in_place
        own = {f"{parameters}[{at}]": each for at in range(2 + has_gain + has_bias)}
        return {"x": " ".join(sizes), **own, like_x: " ".join(sizes)}

    return shapes


def _spread_parameters(x: Any, given: Any, axes: Ints, **flags: Any) -> tuple[Any, ...]:
    """The mean, variance, gain and bias in a shape that broadcasts, and then the other axes."""
    spanned = normal_axes(axes or [-1], x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in spanned]
    shape, is_given = kept_shape(x, others), [True, True, flags["has_gain"], flags["has_bias"]]
    return *(p if p is None else ops.reshape(p, shape) for p in in_slots(given, is_given)), others


@form(
    Sample(*_STATISTICS, axes=(1,)),
    shapes=_batch_norm_shapes("parameters", "y"),
    own_bp=True,
    **_BATCH_NORM,
)
@rounded_once
def batchnorm(x: Float, *parameters: Float, axes: Ints = (), **given: Any) -> Any:
    """x normalised by a mean and a variance, then any gain and bias. They span these axes."""
    mean, variance, gain, bias, _ = _spread_parameters(x, parameters, axes, **given)
    scale = 1 / ops.sqrt(variance + given["epsilon"])
    y = (x - mean) * (scale if gain is None else scale * gain)
    return y if bias is None else y + bias


def g_like_x(x: TensorSpec, parameters_and_g: Any, has_gain: bool, has_bias: bool) -> None:
    """After the parameters, the last input is g, in the shape of x."""
    count, given, g = 2 + has_gain + has_bias, len(parameters_and_g), parameters_and_g[-1]
    expect(given > count, "inputs", f"x, {count} parameters and g", given + 1)
    name = f"parameters_and_g[{given - 1}]"
    expect(not shapes_differ(g.shape, x.shape), name, f"shape {x.shape}, like x", g.shape)


@form(
    Sample(*_STATISTICS, (2, 3, 4), axes=(1,)),
    outputs="dx *dparameters",
    shapes=_batch_norm_shapes("parameters_and_g", "dx"),
    constraints=[g_like_x],
    **_BATCH_NORM,
)
@rounded_once
def batchnorm_bp(x: Float, *parameters_and_g: Float, axes: Ints = (), **given: Any) -> Any:
    """The gradient in training, where the given statistics count as x's own and so get 0."""
    *parameters, g = parameters_and_g
    mean, variance, gain, bias, others = _spread_parameters(x, parameters, axes, **given)
    average = functools.partial(ops.reduce_mean, axes=others, keepdims=True)
    d, scale = x - mean, 1 / ops.sqrt(variance + given["epsilon"])
    dx = scale * (g - average(g)) - scale**3 * average(g * d) * (d - average(d))
    terms = [term for term, each in ((g * d * scale, gain), (g, bias)) if each is not None]
    sums = [ops.zeros_like(mean)] * 2 + [ops.reduce_sum(term, axes=others) for term in terms]
    shaped = (ops.reshape(y, like.shape) for y, like in zip(sums, parameters, strict=False))
    return dx if gain is None else dx * gain, *shaped


def _fused_shapes(channels_first: bool) -> dict[str, str]:
    x = "batch channels height width" if channels_first else "batch height width channels"
    return {"x y": x, "gain bias mean variance batch_mean batch_variance": "channels"}


def statistics_given(mean: TensorSpec | None, variance: TensorSpec | None, training: bool) -> None:
    """There is a mean and a variance, unless it is training."""
    for name, given in (("mean", mean), ("variance", variance)):
        expect(training or given is not None, name, "an array, unless it is training", "none")


@form(shapes=_fused_shapes, constraints=[statistics_given], outputs="y batch_mean! batch_variance!")
@rounded_once
def fused_batch_norm(
    x: Float,
    gain: Float,
    bias: Float,
    mean: Float = None,
    variance: Float = None,
    *,
    channels_first: bool = False,
    training: bool = True,
    epsilon: Amount = 0.001,
) -> Any:
    """Batch normalisation, and in training the batch's mean and unbiased variance, or else 0."""
    axis = 1 if channels_first else 3
    others = [each for each in range(4) if each != axis]
    found = [filled(x, [x.shape[axis]], 0)] * 2
    if training:
        mean, variance = ops.mean_and_variance(x, axes=others)
        count = math.prod(x.shape[each] for each in others)
        found = [mean, variance * (count / max(count - 1, 1))]
    options = {"axes": [axis], "epsilon": max(epsilon, 1.001e-5)}
    return batchnorm(x, mean, variance, gain, bias, **options), *found


def _dense_shapes(transposed: bool) -> dict[str, Any]:
    weights = "units inputs" if transposed else "inputs units"
    return {"x": "batch inputs", "weights": weights, "bias": "units", "y": "batch units"}


@form(shapes=_dense_shapes)
@rounded_once
def xw_plus_b(x: Float, weights: Float, bias: Float, *, transposed: bool = False) -> Any:
    """x @ weights + bias. If `transposed`, the weights are (out, in)."""
    return ops.biasadd(ops.matmul(x, weights, transpose_y=transposed), bias)


@form(shapes=_dense_shapes(False) | {"bias": vector("units")})
def relu_layer(x: Float, weights: Float, bias: Float, *, cutoff: float = 0) -> Any:
    """The larger of `xw_plus_b` and a cutoff."""
    return ops.relu(xw_plus_b(x, weights, flat(bias)), cutoff=cutoff)


_ATTENTION: Any = {
    "defaults": {"scaled": True, "with_weights": False},
    "outputs": "y weights?!",
    "own_bp": True,
}


def _attention_shapes(q_rank: int) -> dict[str, str]:
    expect(q_rank in (3, 4), "q", "rank 3, or 4 with heads", f"rank {q_rank}")
    batch = "batch heads" if q_rank == 4 else "batch"
    return {
        "q": f"{batch} features queries",
        "k": f"{batch} features keys",
        "v": f"{batch} values keys",
        "mask": "batch keys",
        "y": f"{batch} values queries",
        "weights": f"{batch} keys queries",
    }


def _declare_gradient(forward: OpDef) -> None:
    """It takes g before the mask, which has no gradient."""
    names = [part.name for part in forward.inputs[:-1]]

    @form(
        name=f"{forward.name}_bp",
        doc=f"The gradient of `{forward.name}`.",
        inputs={" ".join([*names, "g"]): Float, "mask?": Number},
        outputs=" ".join(f"d{name}" for name in names),
        shapes=forward,
    )
    def backward(*inputs: Any, scaled: bool = True) -> Any:
        *arrays, g, mask = inputs
        return vjp(forward)(*arrays, mask, g, scaled=scaled)[: len(arrays)]


@form(shapes=_attention_shapes, **_ATTENTION)
@rounded_once
def dot_product_attention(q: Float, k: Float, v: Float, mask: Number = None, **flags: bool) -> Any:
    """Attention on (batch, heads?, features, time). The mask is (batch, keys), and 0 hides one."""
    scores = ops.matmul(k, q, transpose_x=True)
    scores = scores / q.shape[-2] ** 0.5 if flags["scaled"] else scores
    if mask is not None:
        shape = (len(k), *[1] * (k.ndim - 3), k.shape[-1], 1)
        scores = scores + (ops.reshape(as_dtype_of(mask, scores.dtype), shape) - 1) * 1e9
    weights = ops.softmax(scores, axis=-2)
    return v @ weights, weights if flags["with_weights"] else None


_HEADS = {
    "q": "batch q_features queries",
    "k": "batch k_features keys",
    "v": "batch v_features keys",
    "wq": "heads size q_features",
    "wk": "heads size k_features",
    "wv": "heads values v_features",
    "wo": "heads*values outputs",
    "mask": "batch keys",
    "y": "batch outputs queries",
    "weights": "batch heads keys queries",
}


@form(shapes=_HEADS, **_ATTENTION)
@rounded_once
def multi_head_dot_product_attention(
    q: Float,
    k: Float,
    v: Float,
    wq: Float,
    wk: Float,
    wv: Float,
    wo: Float,
    mask: Number = None,
    **flags: bool,
) -> Any:
    """`dot_product_attention` after projections (heads, size, features), and before wo."""
    heads = (w @ x[:, None] for w, x in ((wq, q), (wk, k), (wv, v)))
    y, weights = dot_product_attention(*heads, mask, scaled=flags["scaled"], with_weights=True)
    joined = ops.reshape(y, (y.shape[0], y.shape[1] * y.shape[2], y.shape[3]))
    return ops.matmul(wo, joined, transpose_x=True), weights if flags["with_weights"] else None


_declare_gradient(dot_product_attention)
_declare_gradient(multi_head_dot_product_attention)
