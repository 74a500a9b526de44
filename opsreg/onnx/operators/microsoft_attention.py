"""The attention operators of com.microsoft, as `attention` and `rotary_embedding`."""

from typing import Any

import ml_dtypes
import numpy as np

from opsreg.core.errors import Mismatch
from opsreg.onnx.contrib import Only, contrib, not_implemented
from opsreg.onnx.converters import OnnxNode, Value
from opsreg.onnx.operators.microsoft import positions_along, total


def _count(node: OnnxNode, attribute: str) -> int:
    heads: int = node[attribute]
    if heads < 1:
        raise Mismatch(attribute, "1 or more", heads)
    return heads


def _within_limits(node: OnnxNode, mask: Value, q: Value, keys: Value) -> Any:
    """A vector has where each sequence ends, and may go on with where each starts."""
    batch, count = node.emit("shape_of", q)[0], node.emit("size", mask)
    expected = "one or two values for each sequence"
    fits = (count == batch) | (count == 2 * batch)
    mask = node.emit("ensure", mask.astype("int64"), fits, argument="mask", expected=expected)
    limits = node.emit("concat", mask, node.emit("zeros_like", mask))
    sequences = positions_along(node, q, 0)
    ends, starts = (node.emit("gather", limits, i)[:, None] for i in (sequences, sequences + batch))
    places = node.emit("range", np.int64(0), keys, np.int64(1))
    return (places >= starts) & (places < ends)


def _mask_bias(node: OnnxNode, mask: Value, q: Value, k: Value, past: Value | None) -> Any:
    """Hidden keys get mask_filter_value added to their scores, and so are not quite removed."""
    if not 1 <= mask.rank <= 3:
        raise not_implemented(node, f"a mask of rank {mask.rank}")
    if mask.rank == 1:
        keys = node.emit("shape_of", k)[-2]
        keys = keys if past is None else keys + node.emit("shape_of", past)[-2]
        seen = _within_limits(node, mask, q, keys)
    else:
        seen = mask > 0
    choices = (node.constant(each, q.dtype) for each in (0, node["mask_filter_value"]))
    bias = node.emit("select", seen, *choices)
    return node.emit("expand_dims", bias, (1,) if mask.rank == 3 else (1, 2))


def _attend(node: OnnxNode, qkv: Any, mask: Any, bias: Any, past: Any, **options: Any) -> Any:
    if mask is not None:
        bias = total(node, _mask_bias(node, mask, qkv[0], qkv[1], past[0]), bias)
    heads = _count(node, "num_heads")
    outputs = node.emit(
        "attention",
        *(*qkv, bias, *past),
        q_heads=heads,
        kv_heads=heads,
        causal=node["unidirectional"],
        scale=node["scale"] or None,
        **options,
    )
    return outputs if isinstance(outputs, tuple) else (outputs,)


def attend_to_projection(
    node: OnnxNode, packed: Value, mask: Any, past: Any, bias: Value | None = None
) -> Any:
    """Queries, keys and values lie side by side. The cache stacks keys on values."""
    sizes = node["qkv_hidden_sizes"]
    if sizes and len(sizes) != 3:
        raise Mismatch("qkv_hidden_sizes", "3 sizes", sizes)
    qkv = node.emit("split", packed, sizes or None, parts=None if sizes else 3, axis=-1)
    cache = (None, None) if past is None else (past[0], past[1])
    y, *present = _attend(node, qkv, mask, bias, cache, present=node.wants(1))
    return y, node.emit("stack", *present) if present else None


@contrib(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length!",
    num_heads=int,
    qkv_hidden_sizes=(),
    scale=0.0,
    mask_filter_value=-10000.0,
    unidirectional=0,
    do_rotary=Only(0),
    rotary_embedding_dim=Only(0),
    past_present_share_buffer=Only(0),
)
def attention(node: OnnxNode) -> Any:
    x, weights, bias, mask, past, scores_bias, _ = node.inputs
    return attend_to_projection(node, total(node, x @ weights, bias), mask, past, scores_bias)


def _unpacked(node: OnnxNode, packed: Value) -> list[Any]:
    """From (batch, length, heads, parts, head size)."""
    parts = node.emit("unstack", packed, axis=3)
    return [node.emit("reshape", part, (0, 0, -1), copy_zeros=True) for part in parts]


@contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length! cache_indirection!",
    num_heads=int,
    scale=0.0,
    mask_filter_value=-10000.0,
    unidirectional=0,
)
def multi_head_attention(node: OnnxNode) -> Any:
    q, k, v, bias, mask, scores_bias, *past = node.inputs[:8]
    qkv = [q, k, v]
    if v is None:
        packed = q if k is None else k
        if packed.rank != 5 or packed.size(3) != (3 if k is None else 2):
            raise Mismatch("value", "a value, or a packed query or key of rank 5", "none")
        qkv = _unpacked(node, q) if k is None else [q, *_unpacked(node, k)]
    elif k is None:
        raise Mismatch("key", "a value", "none")
    if bias is not None:
        width = qkv[0].size(-1)
        parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
        # Keys and values that are split by head come from a cache, and have their bias already.
        qkv = [x + part if x.rank == 3 else x for x, part in zip(qkv, parts, strict=True)]
    present, scores = node.wants(1) or node.wants(2), "mask" if node.wants(3) else None
    outputs = _attend(node, qkv, mask, scores_bias, past, present=present, scores=scores)
    if scores:  # a key from the future has the lowest finite score
        lowest = float(ml_dtypes.finfo(q.dtype).min)  # type: ignore[no-untyped-call]
        return *outputs[:3], node.emit("maximum", outputs[3], lowest)
    return outputs


def _by_head(node: OnnxNode, x: Value, heads: int) -> Any:
    split = node.emit("reshape", x, (0, 0, heads, -1), copy_zeros=True)
    return node.emit("transpose", split, perm=(0, 2, 1, 3))


def _cached(node: OnnxNode, past: Value | None, new: Value, starts: Value, length: Value) -> Any:
    """The cache, grown to `length` unless it has room already, with `new` at each start."""
    past = new[:, :, :0] if past is None else past
    missing = length.astype("int64") - node.emit("shape_of", past, start=2, end=3)
    pads = node.emit("concat", np.zeros(1, np.int64), node.emit("maximum", missing, 0))
    return node.emit("update_cache", node.emit("pad", past, pads, None, [2]), new, starts)


@contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink! k_scale! v_scale! q_norm_weight! k_norm_weight! "
    "query_seqlens!",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_norm_epsilon=1e-6,
    causal=Only(1),
    qk_output=Only(0),
    sliding_window_cache=Only(0),
    kv_cache_bit_width=Only(0),
    k_quant_type=Only("NONE"),
    v_quant_type=Only("NONE"),
)
def group_query_attention(node: OnnxNode) -> Any:
    q, k, v, past_key, past_value, last, length, cos, sin, positions, bias = node.inputs[:11]
    heads, kv_heads = _count(node, "num_heads"), _count(node, "kv_num_heads")
    if node["smooth_softmax"] == 1:
        raise not_implemented(node, "smooth_softmax=1")
    if (k is None) != (v is None) or (past_key is None) != (past_value is None):
        raise Mismatch("key and value", "both or neither, and so for the past", "only one")
    steps, count = positions_along(node, q, 1), node.emit("shape_of", q)[1]
    if k is None:
        packed = _by_head(node, q, heads + 2 * kv_heads)
        q, k, v = node.emit("split", packed, (heads, kv_heads, kv_heads), axis=1)
    else:
        q, k, v = _by_head(node, q, heads), _by_head(node, k, kv_heads), _by_head(node, v, kv_heads)
    # A first prompt may be padded on the right, which makes its sequence shorter than q.
    starts = node.emit("maximum", node.emit("reshape", last, [-1]).astype("int64") + 1 - count, 0)
    if node["do_rotary"]:
        if cos is None or sin is None:
            raise Mismatch("cos_cache and sin_cache", "values, for do_rotary", "none")
        positions = starts[:, None] + steps if positions is None else positions
        options = {"rotated": 2 * cos.size(-1), "interleaved": node["rotary_interleaved"]}
        q, k = (node.emit("rotary_embedding", x, cos, sin, positions, **options) for x in (q, k))
    keys = _cached(node, past_key, k, starts, length)
    values = _cached(node, past_value, v, starts, length)
    window = node["local_window_size"]
    y = node.emit(
        "attention",
        *(q, keys, values, bias, None, None, starts + count),
        causal=True,
        scale=node["scale"] or None,
        softcap=node["softcap"],
        left_window=None if window == -1 else window - 1,
        pad_mask=True,
    )
    joined = node.emit("transpose", y, perm=(0, 2, 1, 3))
    return node.emit("reshape", joined, (0, 0, -1), copy_zeros=True), keys, values


@contrib(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    num_heads=0,
    rotary_embedding_dim=0,
    interleaved=0,
    is_packed_batching=Only(0),
    scale=Only(1.0),
)
def rotary_embedding(node: OnnxNode) -> Any:
    x, positions, cos, sin = node.inputs
    if positions.rank < 2:  # that of the first token
        positions = node.emit("reshape", positions, (1, 1)) + positions_along(node, x, -2)
    rotated, heads = node["rotary_embedding_dim"] or 2 * cos.size(-1), node["num_heads"] or None
    if heads is None and x.rank == 3:
        heads = x.size(-1) // max(1, 2 * cos.size(-1))
    options = {"heads": heads, "rotated": rotated, "interleaved": node["interleaved"]}
    cos, sin = cos[:, : rotated // 2], sin[:, : rotated // 2]
    return node.emit("rotary_embedding", x, cos, sin, positions, **options)
