"""Scaled dot-product attention, and the rotation of queries and keys by position."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import (
    INDEX_DTYPES,
    broadcastable,
    expect_multiple,
    expect_shape,
    quotient,
)
from opsreg.catalogue.nn.attention_steps import attend, by_head, rotate, rotate_back
from opsreg.core.dtypes import REALS
from opsreg.core.rules import differ, exceeds
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("attention")


def _patterns(
    q_rank: int,
    v_rank: int,
    past_key_rank: int | None,
    pad_mask: bool,
    present: bool,
    scores: str | None,
) -> dict[str, Any]:
    size = "(width//q_heads)" if q_rank == 3 else "size"
    value = "(v_width//kv_heads)" if v_rank == 3 else "v_size"
    seen = "keys" if past_key_rank is None else "past+keys"
    cache = {
        "present_key": f"batch kv_heads {seen} {size}",
        "present_value": f"batch kv_heads {seen} {value}",
    }
    return {
        "q": ["batch q_heads queries size", "batch queries width"],
        "k": [f"batch kv_heads keys {size}", f"batch keys kv_heads*{size}"],
        "v": ["batch kv_heads keys v_size", "batch keys v_width"],
        "mask": broadcastable(["batch", "q_heads", "queries", "_" if pad_mask else seen]),
        "past_key": f"batch kv_heads past {size}",
        "past_value": f"batch kv_heads past {value}",
        "key_lengths": "batch",
        "y": f"batch queries q_heads*{value}" if q_rank == 3 else f"batch q_heads queries {value}",
        **(cache if present or scores else {}),
        **({"scores": f"batch q_heads queries {seen}"} if scores else {}),
    }


def heads_match(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, q_heads: int | None, kv_heads: int | None
) -> None:
    """An input of rank 3 splits into its heads, and each head of k and v serves as many of q."""
    shared = by_head("k", k, kv_heads, "kv_heads")[1]
    expect_multiple("q", by_head("q", q, q_heads, "q_heads")[1], shared, "the number of heads")
    by_head("v", v, kv_heads, "kv_heads")


def one_cache(
    past_key: TensorSpec | None, past_value: TensorSpec | None, key_lengths: TensorSpec | None
) -> None:
    """The cache is past_key and past_value; or key_lengths; or absent."""
    if (past_key is None) != (past_value is None):
        raise Mismatch("past_value", "past_key and past_value together", "only one")
    if past_key is not None and key_lengths is not None:
        raise Mismatch("key_lengths", "either it or past_key", "both")


def mask_within_keys(
    mask: TensorSpec | None, k: TensorSpec, past_key: TensorSpec | None, pad_mask: bool
) -> None:
    """With pad_mask, the mask covers no more keys than there are."""
    if not pad_mask or mask is None or mask.rank == 0:
        return
    keys, past = k.shape[-2], past_key.shape[2] if past_key else 0
    total = past + keys if isinstance(keys, int) and isinstance(past, int) else None
    if mask.shape[-1] != 1 and exceeds(mask.shape[-1], total):
        raise Mismatch("mask", f"a last axis of {total} or less", f"shape {mask.shape}")


def _sample(*inputs: Any, **attributes: Any) -> Sample:
    return Sample(*inputs, *[None] * (7 - len(inputs)), **attributes)


_QKV = (2, 4, 3, 5), (2, 2, 4, 5), (2, 2, 4, 3)
_PAST = (2, 2, 2, 5), (2, 2, 2, 3)

family.declare(
    "attention",
    """softmax(scale * q k' + mask) v, for each head. Adjacent heads of q share one of k and v.

    Each of q, k and v is (batch, heads, length, head size), or (batch, length, heads * head size)
    with its number of heads given. For `causal` and the windows, query i stands at key i, plus the
    length of the past, or plus key_lengths less the number of queries. A query that may see no key
    gives zeros.
    """,
    inputs=[
        "q",
        "k",
        "v",
        Input("mask", REALS + "bool", "True where a key is seen, or a bias.", optional=True),
        Input("past_key", doc="Keys that come before k, with rank 4.", optional=True),
        Input("past_value", optional=True),
        Input(
            "key_lengths", INDEX_DTYPES, "Later keys of each sequence are padding.", optional=True
        ),
    ],
    outputs=[
        "y",
        Output("present_key", doc="past_key, then k.", optional=True),
        Output("present_value", optional=True),
        Output("scores", doc="Shape (batch, q_heads, queries, keys).", optional=True),
    ],
    attributes=[
        Attribute("causal", "bool", False, "Hide the keys after each query."),
        Attribute("scale", "float", None, "1 / sqrt(head size) if None."),
        Attribute("q_heads", "int", None),
        Attribute("kv_heads", "int", None),
        Attribute(
            "softcap", "float", 0.0, "Unless 0, products become softcap * tanh(p / softcap)."
        ),
        Attribute("left_window", "int", None, "How many keys before its own a query sees."),
        Attribute("right_window", "int", None, "How many keys after its own a query sees."),
        Attribute("pad_mask", "bool", False, "Hide the keys past the end of the mask."),
        Attribute("present", "bool", False, "Also return present_key and present_value."),
        Attribute(
            "scores",
            "str",
            None,
            "Return all four outputs, with the scores as they are after this step.",
            choices=["product", "softcap", "mask", "softmax"],
        ),
    ],
    ranges={
        **dict.fromkeys(["q_heads", "kv_heads"], "[1, inf)"),
        **dict.fromkeys(["left_window", "right_window"], "[0, inf)"),
    },
    shapes=_patterns,
    dtype_of={"y": "q", "present_key": "k", "present_value": "v", "scores": "q"},
    constraints=[heads_match, one_cache, mask_within_keys],
    definition=attend,
    gradient=True,
    differentiable=["y", "present_key", "present_value", "scores"],
    samples=[
        _sample(*_QKV),
        _sample((2, 3, 8), (2, 4, 4), (2, 4, 3), q_heads=2, kv_heads=1, scale=0.3, present=True),
        _sample(*_QKV, (4, 1, 6), *_PAST, causal=True, softcap=1.5, scores="softcap"),
        _sample(*_QKV, np.tri(3, 3, -1, dtype=bool), pad_mask=True, scores="softmax"),
        _sample(*_QKV, None, None, None, np.array([2, 4]), left_window=1, right_window=0),
        _sample((2, 3, 3, 5), *_QKV[1:], violates="heads_match"),
        _sample(*_QKV, None, _PAST[0], violates="one_cache"),
        _sample(*_QKV, (3, 5), pad_mask=True, violates="mask_within_keys"),
    ],
)


@family.define(name="_has_usual_rows")
def has_usual_rows(y: Any, *, may_be_zero: bool = False) -> Any:
    """Whether no row has NaN or an infinity, nor only zeros unless it may."""
    largest = ops.reduce_max(abs(y), axes=(-1,), keepdims=True)
    is_usual = largest < np.inf if may_be_zero else (largest < np.inf) & (largest > 0)
    return ops.reduce_min(is_usual, keepdims=True)


def _rotary_patterns(positions_rank: int | None) -> dict[str, Any]:
    x = ["batch heads length size", "batch length width"]
    angles = "#batch length pairs" if positions_rank is None else "positions pairs"
    return {"x": x, "cos": angles, "sin": angles, "positions": "#batch length", "y": x}


def rotates_pairs(
    x: TensorSpec, cos: TensorSpec, sin: TensorSpec, heads: int | None, rotated: int | None
) -> None:
    """An even number of each head's elements are rotated, and cos and sin have a column a pair."""
    size = by_head("x", x, heads, "heads")[3]
    if exceeds(rotated, size):
        raise Mismatch("rotated", f"0 to {size}, the size of a head", rotated)
    blamed, count = ("x", size) if rotated is None else ("rotated", rotated)
    expect_multiple(blamed, count, 2, "what is rotated of a head")
    if differ(pairs := quotient(count, 2), cos.shape[-1]):
        raise Mismatch("cos", f"a last axis of {pairs}, one for each pair", f"shape {cos.shape}")
    expect_shape("sin", sin, cos.shape, "the axes of cos")


_POSITIONS = np.array([[4, 0, 1], [2, 2, 3]])

family.declare(
    "rotary_embedding",
    """Rotates pairs of elements in each head of x by an angle for each token and pair.

    x is (batch, heads, length, head size), or (batch, length, heads * head size) with `heads`.
    cos and sin are (batch, length, pairs), or tables whose rows `positions` picks.
    """,
    inputs=["x", "cos", "sin", Input("positions", INDEX_DTYPES, optional=True)],
    attributes=[
        Attribute("heads", "int", None),
        Attribute("rotated", "int", None, "How many elements of a head rotate; all if None."),
        Attribute("interleaved", "bool", False, "Pair neighbours, not the two halves."),
    ],
    ranges={"heads": "[1, inf)", "rotated": "[0, inf)"},
    shapes=_rotary_patterns,
    dtype_of={"y": "x"},
    constraints=[rotates_pairs],
    definition=rotate,
    gradient_rule=rotate_back,
    samples=[
        Sample((2, 2, 3, 4), (5, 2), (5, 2), _POSITIONS),
        Sample((2, 3, 12), (2, 3, 2), (2, 3, 2), None, heads=2, rotated=4, interleaved=True),
        Sample((2, 2, 3, 5), (5, 2), (5, 2), _POSITIONS, violates="rotates_pairs"),
    ],
)
