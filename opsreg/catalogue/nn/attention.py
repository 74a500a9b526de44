"""Scaled dot-product attention, and the rotation of queries and keys by position."""

from typing import Any

import numpy as np

from opsreg.catalogue.checks import INDEX_DTYPES, expect_multiple, expect_shape, not_below, quotient
from opsreg.catalogue.nn.heads import by_head
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import REALS
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import require_broadcast_to
from opsreg.core.spec import Dim, Shape, TensorSpec, element_count
from opsreg.declaring.family import Family

family = Family("attention")


def _heads(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, q_heads: int | None, kv_heads: int | None, **_: Any
) -> tuple[Shape, Shape, Shape]:
    return (
        by_head("q", q, q_heads, "q_heads"),
        by_head("k", k, kv_heads, "kv_heads"),
        by_head("v", v, kv_heads, "kv_heads"),
    )


def _total_keys(keys: Dim, past_key: TensorSpec | None) -> Dim:
    if past_key is None:
        return keys
    past = past_key.shape[2]
    return past + keys if isinstance(past, int) and isinstance(keys, int) else None


def heads_match(**given: Any) -> None:
    """q, k and v agree in their sizes, and each head of k and v serves as many heads of q."""
    q, k, v = _heads(**given)
    split_k, split_v = (TensorSpec(shape, given["q"].dtype) for shape in (k, v))
    expect_shape("k", split_k, (q[0], None, None, q[3]), "batch, kv_heads, keys, head size")
    expect_shape("v", split_v, (*k[:3], None), "batch, kv_heads, keys, value size")
    expect_multiple("q", q[1], k[1], "the number of heads")


def cache_fits(
    past_key: TensorSpec | None,
    past_value: TensorSpec | None,
    key_lengths: TensorSpec | None,
    **given: Any,
) -> None:
    """The cache is past_key and past_value, shaped like k and v; or key_lengths; or absent."""
    _, k, v = _heads(**given)
    expect_shape("key_lengths", key_lengths, k[:1], "batch")
    if past_key is None and past_value is None:
        return
    if past_key is None or past_value is None:
        raise Mismatch("past_value", "past_key and past_value together", "only one")
    if key_lengths is not None:
        raise Mismatch("key_lengths", "either it or past_key", "both")
    expect_shape("past_key", past_key, (*k[:2], None, k[3]), "batch, kv_heads, past, head size")
    shape = (*past_key.shape[:3], v[3])
    expect_shape("past_value", past_value, shape, "batch, kv_heads, past, value size")


def mask_fits(
    mask: TensorSpec | None, past_key: TensorSpec | None, pad_mask: bool, **given: Any
) -> None:
    """mask broadcasts to (batch, q_heads, queries, keys), or is short of keys with pad_mask."""
    if mask is None:
        return
    q, k, _ = _heads(**given)
    keys, covered = _total_keys(k[2], past_key), mask.shape[-1] if mask.rank else None
    if pad_mask and isinstance(keys, int) and isinstance(covered, int):
        keys = min(keys, covered)
    require_broadcast_to("mask", mask.shape, (*q[:3], keys))


def _attended(
    past_key: TensorSpec | None, present: bool, scores: str | None, **given: Any
) -> list[TensorSpec]:
    q, k, v = _heads(**given)
    dtype, keys = given["q"].dtype, _total_keys(k[2], past_key)
    packed = (q[0], q[2], element_count((q[1], v[3])))
    outputs = [
        TensorSpec(packed if given["q"].rank == 3 else (*q[:3], v[3]), dtype),
        TensorSpec((*k[:2], keys, k[3]), given["k"].dtype),
        TensorSpec((*v[:2], keys, v[3]), given["v"].dtype),
        TensorSpec((*q[:3], keys), dtype),
    ]
    return outputs[: 4 if scores else 3 if present else 1]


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
    constraints=[
        heads_match,
        cache_fits,
        mask_fits,
        not_below("left_window", 0),
        not_below("right_window", 0),
    ],
    infer=_attended,
    gradient=True,
    differentiable=["y", "present_key", "present_value", "scores"],
    samples=[
        _sample(*_QKV),
        _sample((2, 3, 8), (2, 4, 4), (2, 4, 3), q_heads=2, kv_heads=1, scale=0.3, present=True),
        _sample(*_QKV, (4, 1, 6), *_PAST, causal=True, softcap=1.5, scores="softcap"),
        _sample(*_QKV, np.tri(3, 3, -1, dtype=bool), pad_mask=True, scores="softmax"),
        _sample(*_QKV, None, None, None, np.array([2, 4]), left_window=1, right_window=0),
        _sample((2, 3, 3, 5), *_QKV[1:], violates="heads_match"),
        _sample(*_QKV, None, _PAST[0], violates="cache_fits"),
        _sample(*_QKV, (3, 3), violates="mask_fits"),
        _sample(*_QKV, left_window=-1, violates="left_window_valid"),
        _sample(*_QKV, right_window=-1, violates="right_window_valid"),
    ],
)


def rotates_pairs(x: TensorSpec, heads: int | None, rotated: int | None) -> None:
    """An even number of each head's elements are rotated."""
    size = by_head("x", x, heads, "heads")[3]
    expect_multiple("rotated", size if rotated is None else rotated, 2, "what is rotated of a head")
    if rotated is not None and (rotated < 0 or (isinstance(size, int) and rotated > size)):
        raise Mismatch("rotated", f"0 to {size}, the size of a head", rotated)


def angles_fit(
    x: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    positions: TensorSpec | None,
    heads: int | None,
    rotated: int | None,
) -> None:
    """cos and sin have a column for each pair, and a row for each token or position."""
    batch, _, length, size = by_head("x", x, heads, "heads")
    pairs = quotient(size if rotated is None else rotated, 2)
    if positions is None:
        expect_shape("cos", cos, (None, length, pairs), "batch, length, pairs")
        require_broadcast_to("cos", cos.shape, (batch, length, pairs))
    else:
        expect_shape("cos", cos, (None, pairs), "positions, pairs")
        expect_shape("positions", positions, (None, length), "batch, length")
        require_broadcast_to("positions", positions.shape, (batch, length))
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
    constraints=[rotates_pairs, angles_fit],
    gradient=True,
    samples=[
        Sample((2, 2, 3, 4), (5, 2), (5, 2), _POSITIONS),
        Sample((2, 3, 12), (2, 3, 2), (2, 3, 2), None, heads=2, rotated=4, interleaved=True),
        Sample((2, 2, 3, 5), (5, 2), (5, 2), _POSITIONS, violates="rotates_pairs"),
        Sample((2, 2, 3, 4), (5, 4), (5, 4), _POSITIONS, violates="angles_fit"),
    ],
)
