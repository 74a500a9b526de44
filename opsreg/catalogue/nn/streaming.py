"""Ops that take the state left by one chunk of a sequence, and return that for the next."""

import math
from typing import Any

import attrs
import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import INDEX_DTYPES, expect_multiple
from opsreg.catalogue.composing import (
    Tensor,
    along,
    as_dtype_of,
    at_least,
    filled,
    is_open,
    move_axis,
    places_in,
    positions,
    scan,
    subscript,
    widened,
)
from opsreg.catalogue.nn.attention_steps import by_head
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import EVERY_DTYPE, INT64, compute_dtype
from opsreg.core.rules import differ, exceeds, normal_axis, unknown
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("streaming")


def _cache_patterns(cache_rank: int, axis: int) -> dict[str, str]:
    if normal_axis(axis, cache_rank) == 0:
        raise Mismatch("axis", "any but the first, which is the batch", axis)
    cache, update = axis_names(cache_rank), axis_names(cache_rank)
    update[axis] = "length"
    whole = " ".join(cache)
    return {"cache": whole, "update": " ".join(update), "starts": cache[0], "updated": whole}


def update_fits(cache: TensorSpec, update: TensorSpec, axis: int) -> None:
    """update is no longer than the cache along the axis."""
    if exceeds(update.shape[axis], room := cache.shape[axis]):
        raise Mismatch("update", f"at most {room} along axis {axis}", f"shape {update.shape}")


def _update_gradient(
    cache: Tensor, update: Tensor, starts: Tensor, g: Tensor, *, axis: int, circular: bool
) -> tuple[Tensor, Tensor]:
    dcache = ops.update_cache(g, filled(g, update.shape, 0), starts, axis=axis, circular=circular)
    axis, length, room = axis % g.ndim, update.shape[axis], at_least(g.shape[axis], 1)
    if starts is None:
        return dcache, subscript(g, axis, slice(length))
    first = along(starts.astype(INT64) % room, 0, axis + 1)
    places = places_in(g, [*g.shape[:axis], 1]) * room + (first + positions(g, length)) % room
    rows = ops.reshape(g, [math.prod(g.shape[: axis + 1]), *g.shape[axis + 1 :]])
    return dcache, ops.gather(rows, places)


family.declare(
    "update_cache",
    "The cache, with `update` written along an axis from each sequence's own start.",
    synonyms=["tensor_scatter"],
    inputs=[
        Input("cache", EVERY_DTYPE),
        Input("update", EVERY_DTYPE),
        Input("starts", INDEX_DTYPES, "0 if absent.", optional=True),
    ],
    outputs=[Output("updated", EVERY_DTYPE)],
    attributes=[
        Attribute("axis", "axis", -2),
        Attribute("circular", "bool", False, "Wrap around at the end of the cache."),
    ],
    shapes=_cache_patterns,
    dtype_of={"update": "cache", "updated": "cache"},
    constraints=[update_fits],
    gradient_rule=_update_gradient,
    samples=[
        Sample((2, 2, 4, 3), (2, 2, 2, 3), None),
        Sample((2, 5, 3), (2, 2, 3), np.array([3, 1])),
        Sample((2, 3, 4), (2, 3, 3), np.array([7, 1]), axis=-1, circular=True),
        Sample((2, 4, 3), (2, 5, 3), None, violates="update_fits"),
    ],
)


def has_taps(weights: TensorSpec) -> None:
    """A filter has one tap or more."""
    if weights.shape[2] == 0:
        raise Mismatch("weights", "one or more taps", f"shape {weights.shape}")


@family.define(
    inputs=["x", "weights", Input("bias", optional=True), Input("past_state", optional=True)],
    outputs=["y", "present_state"],
    attributes=[
        Attribute("dilation", "int", 1, range="[1, inf)"),
        Attribute("activation", "str", "none", choices=["none", "silu"]),
    ],
    shapes={
        **dict.fromkeys(["x", "y"], "batch channels length"),
        "weights": "channels 1 taps",
        "bias": "channels",
        **dict.fromkeys(["past_state", "present_state"], "batch channels (taps-1)*dilation"),
    },
    dtype_of={"y": "x", "present_state": "x"},
    constraints=[has_taps],
    differentiable=["y", "present_state"],
    samples=[
        Sample((2, 3, 5), (3, 1, 3), None, None),
        Sample((2, 3, 2), (3, 1, 3), (3,), (2, 3, 4), dilation=2, activation="silu"),
        Sample((2, 3, 5), (3, 1, 0), None, None, violates="has_taps"),
    ],
)
def causal_conv(
    x: Tensor, weights: Tensor, bias: Tensor, past_state: Tensor, *, dilation: int, activation: str
) -> tuple[Tensor, Tensor]:
    """A depthwise convolution of x, of shape (batch, channels, length), that looks only back.

    A state is the last (taps - 1) * dilation samples, and is zeros at first.
    """
    reach, (new, weights) = (int(weights.shape[2]) - 1) * dilation, widened(x, weights)
    if past_state is None:
        whole = ops.pad(new, [0, 0, reach, 0, 0, 0])
    else:
        whole = ops.concat(as_dtype_of(past_state, new.dtype), new, axis=2)
    options: Any = {"dilations": (dilation,), "group": int(weights.shape[0])}
    if not options["group"]:
        y = new
    elif is_open(x.shape[2]) or x.shape[2] == 0:  # a convolution needs room for one window
        y = ops.conv(ops.pad(whole, [0, 0, 0, 0, 0, 1]), weights, bias, **options)[:, :, :-1]
    else:
        y = ops.conv(whole, weights, bias, **options)
    y = ops.swish(y) if activation == "silu" else y
    state = whole[:, :, -reach:] if reach else whole[:, :, :0]
    return as_dtype_of(y, x.dtype), as_dtype_of(state, x.dtype)


def _linear_patterns(v_heads: int | None) -> dict[str, Any]:
    heads, readers = ("k_heads", "q_heads") if v_heads is None else ("v_heads", "v_heads")
    key, value = "(k_width//k_heads)", f"(v_width//{heads})"
    return {
        "q": "batch length q_width",
        "k": "batch length k_width",
        "v": "batch length v_width",
        **dict.fromkeys(["past_state", "present_state"], f"batch {heads} {key} {value}"),
        "decay": [f"batch length {heads}", f"batch length {heads}*{key}"],
        "beta": f"batch length #{heads}",
        "y": f"batch length {readers}*{value}",
        "states": f"batch length {heads} {key} {value}",
    }


def heads_group(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, q_heads: int, k_heads: int, v_heads: int | None
) -> None:
    """q and k have one head size. q or v, not both, may have several heads to one of k."""
    size, key_size = by_head("q", q, q_heads, "q_heads")[3], by_head("k", k, k_heads, "k_heads")[3]
    if differ(size, key_size) or size == 0:
        raise Mismatch("k", f"heads of the size of q's, {size}, which is not 0", key_size)
    by_head("v", v, v_heads or k_heads, "v_heads")
    expect_multiple("q_heads", q_heads, k_heads, "it")
    if v_heads is not None:
        expect_multiple("v_heads", v_heads, k_heads, "it")
        if q_heads != k_heads:
            raise Mismatch("q_heads", f"k_heads, {k_heads}, since v_heads is given", q_heads)


def _output_specs(
    q: TensorSpec, past_state: TensorSpec | None, trajectory: bool
) -> list[TensorSpec]:
    """A state keeps the dtype of past_state. The patterns give the sizes."""
    dtype = (past_state or q).dtype
    states = [TensorSpec(unknown(4), dtype), *[TensorSpec(unknown(5), dtype)] * trajectory]
    return [TensorSpec(unknown(3), q.dtype), *states]


def _by_head(x: Tensor, heads: int, groups: int, dtype: Any) -> Tensor:
    """(batch, length, groups, heads to a group, 1, head size)."""
    shape = [*x.shape[:2], groups, heads // groups, 1, x.shape[2] // heads]
    return ops.reshape(as_dtype_of(x, dtype), shape)


def _linear_attention(
    q: Tensor, k: Tensor, v: Tensor, past: Tensor, decay: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    dtype = compute_dtype(*(x.dtype for x in (q, k, v, past) if x is not None))
    groups, heads = options["k_heads"], options["v_heads"] or options["k_heads"]
    (batch, length), rows, columns = q.shape[:2], k.shape[2] // groups, v.shape[2] // heads
    if decay is not None:
        decay = ops.exp(_by_head(decay, heads, groups, dtype))
    if beta is not None:
        beta = _by_head(ops.broadcast_to(beta, [batch, length, heads]), heads, groups, dtype)

    def step(state: Tensor, token: tuple[Tensor, ...]) -> tuple[Tensor, Any]:
        query, key, value, factor, rate = token
        state = state if factor is None else state * move_axis(factor, -1, -2)
        value = value if rate is None else rate * (value - key @ state)
        state = state + move_axis(key, -1, -2) * value
        return state, (query @ state, state if options["trajectory"] else None)

    pairs = (q, options["q_heads"]), (k, groups), (v, heads)
    tokens = (*(_by_head(x, count, groups, dtype) for x, count in pairs), decay, beta)
    shape = [batch, groups, heads // groups, rows, columns]
    first = filled(q, shape, 0, dtype) if past is None else ops.reshape(past.astype(dtype), shape)
    last, (y, states) = scan(step, first, tokens, axis=1)
    y = y * (rows**-0.5 if options["scale"] is None else options["scale"])
    y = ops.reshape(y, [batch, length, max(heads, options["q_heads"]) * columns])
    kept = [ops.reshape(last, [batch, heads, rows, columns])]
    kept += [] if states is None else [ops.reshape(states, [batch, length, heads, rows, columns])]
    return y.astype(q.dtype), *(x.astype((q if past is None else past).dtype) for x in kept)


def _sample(*inputs: Any, **attributes: Any) -> Sample:
    padding = [None] * (6 - len(inputs))
    return Sample(*inputs, *padding, **{"q_heads": 2, "k_heads": 2, **attributes})


_QKV = (2, 3, 4), (2, 3, 4), (2, 3, 12)
_DECAY = -np.arange(48).reshape(2, 3, 8) / 16  # logarithms of factors up to 1

linear_attention = family.declare(
    "linear_attention",
    """Attention through a matrix S for each head of v, which each token updates and then reads.

    q, k and v are (batch, length, heads * head size). For each token: S *= exp(decay), if decay is
    given; u = beta * (v - S' k) if beta is given, else v; S += k u'; y = scale * S' q.
    Adjacent heads share a head of an input that has fewer.
    """,
    inputs=[
        "q",
        "k",
        "v",
        Input("past_state", doc="S at first; zeros if absent.", optional=True),
        Input("decay", doc="For each token and head, or each row of its S.", optional=True),
        Input("beta", doc="For each token, or each token and head.", optional=True),
    ],
    outputs=["y", "present_state", Output("states", doc="S after each token.", optional=True)],
    attributes=[
        Attribute("q_heads", "int"),
        Attribute("k_heads", "int"),
        Attribute("v_heads", "int", None, "k_heads if None."),
        Attribute("scale", "float", None, "1 / sqrt(key size) if None."),
        Attribute("trajectory", "bool", False, "Also return states."),
    ],
    ranges=dict.fromkeys(["q_heads", "k_heads", "v_heads"], "[1, inf)"),
    shapes=_linear_patterns,
    dtype_of={"y": "q"},
    constraints=[heads_group],
    infer=_output_specs,
    definition=_linear_attention,
    gradient=True,
    differentiable=["y", "present_state", "states"],
    samples=[
        _sample(*_QKV),
        _sample(*_QKV, (2, 4, 2, 3), _DECAY, (2, 3, 1), v_heads=4, trajectory=True),
        _sample((2, 3, 8), *_QKV[1:], None, _DECAY[..., :2], (2, 3, 2), q_heads=4, scale=0.25),
        _sample((2, 3, 6), *_QKV[1:], q_heads=3, violates="heads_group"),
    ],
)
derived_gradient = attrs.evolve(
    linear_attention.declared_with["linear_attention_bp"], name="_linear_attention_bp"
)
"""It keeps every state, so the kernel of `linear_attention_bp` gives it a few tokens at a time."""
