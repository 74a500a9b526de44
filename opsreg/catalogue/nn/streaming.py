"""Ops that take the state left by one chunk of a sequence, and return that for the next."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import INDEX_DTYPES, expect_multiple, expect_shape, not_below
from opsreg.catalogue.nn.heads import by_head
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import EVERY_DTYPE
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import differ, normal_axis, rank_is
from opsreg.core.spec import Shape, TensorSpec, element_count
from opsreg.declaring.family import Family

family = Family("streaming")


def axis_follows_batch(cache: TensorSpec, axis: int) -> None:
    """axis is an axis of the cache, other than the first."""
    if normal_axis(axis, cache.rank) == 0:
        raise Mismatch("axis", "any but the first, which is the batch", axis)


def update_fits(
    cache: TensorSpec, update: TensorSpec, starts: TensorSpec | None, axis: int
) -> None:
    """update is like the cache, but no longer along the axis, and starts has the batch's size."""
    if update.dtype != cache.dtype:
        raise Mismatch("update", f"dtype {cache.dtype}, like the cache", update.dtype)
    shape = list(cache.shape)
    room, shape[axis] = shape[axis], None
    expect_shape("update", update, tuple(shape), "the cache's axes")
    if isinstance(room, int) and isinstance(length := update.shape[axis], int) and length > room:
        raise Mismatch("update", f"at most {room} along axis {axis}", f"shape {update.shape}")
    expect_shape("starts", starts, cache.shape[:1], "batch")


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
    constraints=[axis_follows_batch, update_fits],
    gradient=True,
    samples=[
        Sample((2, 2, 4, 3), (2, 2, 2, 3), None),
        Sample((2, 5, 3), (2, 2, 3), np.array([3, 1])),
        Sample((2, 3, 4), (2, 3, 3), np.array([7, 1]), axis=-1, circular=True),
        Sample((4, 3), (2, 3), None, violates="axis_follows_batch"),
        Sample((2, 4, 3), (2, 5, 3), None, violates="update_fits"),
    ],
)


def _history(x: TensorSpec, weights: TensorSpec, dilation: int) -> Shape:
    taps = weights.shape[2]
    return (*x.shape[:2], (taps - 1) * dilation if isinstance(taps, int) else None)


def filters_fit(
    x: TensorSpec,
    weights: TensorSpec,
    bias: TensorSpec | None,
    past_state: TensorSpec | None,
    dilation: int,
) -> None:
    """Each channel has a filter of one or more taps, a bias, and the history that it needs."""
    expect_shape("weights", weights, (x.shape[1], 1, None), "channels, 1, taps")
    if weights.shape[2] == 0:
        raise Mismatch("weights", "one or more taps", f"shape {weights.shape}")
    expect_shape("bias", bias, x.shape[1:2], "channels")
    meaning = "batch, channels, (taps - 1) * dilation"
    expect_shape("past_state", past_state, _history(x, weights, dilation), meaning)


def _convolved(x: TensorSpec, weights: TensorSpec, dilation: int) -> list[TensorSpec]:
    return [TensorSpec(shape, x.dtype) for shape in (x.shape, _history(x, weights, dilation))]


family.declare(
    "causal_conv",
    """A depthwise convolution of x, of shape (batch, channels, length), that looks only back.

    A state is the last (taps - 1) * dilation samples, and is zeros at first.
    """,
    inputs=["x", "weights", Input("bias", optional=True), Input("past_state", optional=True)],
    outputs=["y", "present_state"],
    attributes=[
        Attribute("dilation", "int", 1),
        Attribute("activation", "str", "none", choices=["none", "silu"]),
    ],
    constraints=[rank_is("x", 3), not_below("dilation", 1), filters_fit],
    infer=_convolved,
    gradient=True,
    differentiable=["y", "present_state"],
    samples=[
        Sample((2, 3, 5), (3, 1, 3), None, None),
        Sample((2, 3, 2), (3, 1, 3), (3,), (2, 3, 4), dilation=2, activation="silu"),
        Sample((3, 5), (3, 1, 3), None, None, violates="x_rank"),
        Sample((2, 3, 5), (3, 1, 3), None, None, dilation=0, violates="dilation_valid"),
        Sample((2, 3, 5), (3, 1, 3), None, (2, 3, 3), violates="filters_fit"),
    ],
)


def _state_shape(
    k: TensorSpec, v: TensorSpec, k_heads: int, v_heads: int | None, **_: Any
) -> Shape:
    batch, heads, _length, size = by_head(
        "v", v, k_heads if v_heads is None else v_heads, "v_heads"
    )
    return batch, heads, by_head("k", k, k_heads, "k_heads")[3], size


def heads_group(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, q_heads: int, k_heads: int, v_heads: int | None
) -> None:
    """q, k and v agree in their sizes. q or v, not both, may have several heads to one of k."""
    expect_shape("k", k, (*q.shape[:2], None), "batch, length, k_heads * key size")
    expect_shape("v", v, (*q.shape[:2], None), "batch, length, v_heads * value size")
    size, key_size = by_head("q", q, q_heads, "q_heads")[3], by_head("k", k, k_heads, "k_heads")[3]
    if differ(size, key_size) or size == 0:
        raise Mismatch("k", f"heads of the size of q's, {size}, which is not 0", key_size)
    _state_shape(k, v, k_heads, v_heads)
    expect_multiple("q_heads", q_heads, k_heads, "it")
    if v_heads is not None:
        expect_multiple("v_heads", v_heads, k_heads, "it")
        if q_heads != k_heads:
            raise Mismatch("q_heads", f"k_heads, {k_heads}, since v_heads is given", q_heads)


def state_and_gates_fit(**given: Any) -> None:
    """past_state, decay and beta have one of the shapes that their descriptions give."""
    state = _, heads, size, _ = _state_shape(**given)
    expect_shape("past_state", given["past_state"], state, "batch, v_heads, key size, value size")
    for name, widths in (("decay", (heads, element_count((heads, size)))), ("beta", (heads, 1))):
        spec = given[name]
        expect_shape(name, spec, (*given["q"].shape[:2], None), "batch, length, width")
        if spec is not None and all(differ(spec.shape[2], width) for width in widths):
            raise Mismatch(
                name, f"a last axis of {widths[0]} or {widths[1]}", f"shape {spec.shape}"
            )


def _recurred(
    q: TensorSpec, past_state: TensorSpec | None, q_heads: int, trajectory: bool, **given: Any
) -> list[TensorSpec]:
    state, dtype = _state_shape(**given), (past_state or q).dtype
    width = element_count((given["v_heads"] or q_heads, state[3]))
    outputs = [TensorSpec((*q.shape[:2], width), q.dtype), TensorSpec(state, dtype)]
    return outputs + [TensorSpec((*q.shape[:2], *state[1:]), dtype)] * trajectory


def _sample(*inputs: Any, **attributes: Any) -> Sample:
    padding = [None] * (6 - len(inputs))
    return Sample(*inputs, *padding, **{"q_heads": 2, "k_heads": 2, **attributes})


_QKV = (2, 3, 4), (2, 3, 4), (2, 3, 12)
_DECAY = -np.arange(48).reshape(2, 3, 8) / 16  # logarithms of factors up to 1

family.declare(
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
    constraints=[rank_is("q", 3), heads_group, state_and_gates_fit],
    infer=_recurred,
    gradient=True,
    differentiable=["y", "present_state", "states"],
    samples=[
        _sample(*_QKV),
        _sample(*_QKV, (2, 4, 2, 3), _DECAY, (2, 3, 1), v_heads=4, trajectory=True),
        _sample((2, 3, 8), *_QKV[1:], None, _DECAY[..., :2], (2, 3, 2), q_heads=4, scale=0.25),
        _sample((2, 3), *_QKV[1:], violates="q_rank"),
        _sample((2, 3, 6), *_QKV[1:], q_heads=3, violates="heads_group"),
        _sample(*_QKV, None, (2, 3, 3), violates="state_and_gates_fit"),
    ],
)
