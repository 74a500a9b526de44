"""The attention operators of com.microsoft, as `attention` and `rotary_embedding`."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.dtypes import DType, finfo
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import as_tuple
from opsreg.onnx.contrib import Only, contrib, not_implemented
from opsreg.onnx.converters import OnnxNode, Value
from opsreg.onnx.operators.microsoft import ensured, positions_along, total, widened

SHARED: Any = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
"""The attributes of every operator that ends in `_attend`."""


def _head_count(node: OnnxNode, attribute: str) -> int:
    heads: int = node[attribute]
    if heads < 1:
        raise Mismatch(attribute, "1 or more", heads)
    return heads


def _within_limits(node: OnnxNode, mask: Value, q: Value, keys: Value) -> Any:
    """A vector has where each sequence ends, and may go on with where each starts.

    One of 3 * batch + 2 values goes on with offsets into packed batches, which say nothing more.
    """
    batch, count = ops.shape_of(q)[0], ops.size(mask)
    fits = (count == batch) | (count == 2 * batch) | (count == 3 * batch + 2)
    mask = ensured(mask.astype("int64"), fits, "mask", "batch, 2 * batch or 3 * batch + 2 values")
    sequences, has_starts = positions_along(q, 0), (count == 2 * batch).astype("int64")
    ends = ops.gather(mask, sequences)
    starts = ops.gather(mask, sequences + batch * has_starts) * has_starts
    if node.op_type != "MultiHeadAttention":  # which takes such a sequence for empty
        ends = ensured(ends, ends >= 0, "mask", "values of 0 or more")
    places = ops.range(0, keys, 1)
    return (places >= starts[:, None]) & (places < ends[:, None])


def _mask_bias(node: OnnxNode, mask: Value, q: Value, keys: Value) -> Any:
    """Hidden keys get mask_filter_value added to their scores, and so are not quite removed."""
    if not 1 <= mask.rank <= 3:
        raise not_implemented(node, f"a mask of rank {mask.rank}")
    seen = _within_limits(node, mask, q, keys) if mask.rank == 1 else mask > 0
    choices = (node.constant(each, q.dtype) for each in (0, node["mask_filter_value"]))
    bias = ops.select(seen, *choices)
    return ops.expand_dims(bias, (1,) if mask.rank == 3 else (1, 2))


def _causal_bias(node: OnnxNode, q: Value, past: Any, keys: Value) -> Any:
    """Each query sees the past and the new keys up to its own, but the last sees all there are."""
    steps = positions_along(q, 1)[:, None]
    places = ops.range(0, keys, 1)
    seen = (places <= past + steps) | (steps == ops.shape_of(q)[1] - 1)
    return ops.select(seen, *(node.constant(each, q.dtype) for each in (0, -np.inf)))


def _attend(node: OnnxNode, qkv: Any, mask: Any, bias: Any, past: Any, **options: Any) -> Any:
    """The results are in float32 or wider."""
    q, k, v, *past = (widened(x) for x in (*qkv, *past))
    earlier = 0 if past[0] is None else ops.shape_of(past[0])[-2]
    keys = ops.shape_of(k)[-2] + earlier
    biases = [] if bias is None else [bias]
    if mask is not None:
        biases.append(_mask_bias(node, mask, q, keys))
    causal = node["unidirectional"]
    is_square = isinstance(q.shape[1], int) and q.shape[1] == k.shape[-2]
    if causal and node.op_type == "MultiHeadAttention" and not is_square:
        causal = False
        biases.append(_causal_bias(node, q, earlier, keys))
    heads = _head_count(node, "num_heads")
    options |= {"q_heads": heads, "kv_heads": heads, "scale": node["scale"] or None}
    added = total(*biases) if biases else None
    return as_tuple(node.emit("attention", q, k, v, added, *past, causal=causal, **options))


def attend_to_projection(
    node: OnnxNode, packed: Value, dtype: DType, mask: Any, past: Any, bias: Value | None = None
) -> Any:
    """Queries, keys and values lie side by side. The cache stacks keys on values."""
    sizes = node["qkv_hidden_sizes"]
    if sizes and len(sizes) != 3:
        raise Mismatch("qkv_hidden_sizes", "3 sizes", sizes)
    qkv = ops.split(packed, sizes or None, parts=None if sizes else 3, axis=-1)
    cache = (None, None) if past is None else (past[0], past[1])
    y, *present = _attend(node, qkv, mask, bias, cache, present=node.wants(1))
    outputs = (y, ops.stack(*present)) if present else (y,)
    return [as_dtype_of(each, dtype) for each in outputs]


@contrib(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length!",
    **SHARED,
    qkv_hidden_sizes=(),
    do_rotary=Only(0),
    rotary_embedding_dim=Only(0),
    past_present_share_buffer=Only(0),
)
def attention(node: OnnxNode) -> Any:
    x, weights, bias, mask, past, scores_bias, _ = node.inputs
    packed = total(widened(x) @ widened(weights), bias)
    return attend_to_projection(node, packed, x.dtype, mask, past, scores_bias)


def _unpacked(packed: Value) -> list[Any]:
    """From (batch, length, heads, parts, head size)."""
    return [ops.reshape(part, (0, 0, -1), copy_zeros=True) for part in ops.unstack(packed, axis=3)]


@contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length! cache_indirection!",
    **SHARED,
)
def multi_head_attention(node: OnnxNode) -> Any:
    q, k, v, bias, mask, scores_bias, *past = node.inputs[:8]
    qkv = [q, k, v]
    if v is None:
        packed = q if k is None else k
        if packed.rank != 5 or packed.size(3) != (3 if k is None else 2):
            raise Mismatch("value", "a value, or a packed query or key of rank 5", "none")
        qkv = _unpacked(q) if k is None else [q, *_unpacked(k)]
    elif k is None:
        raise Mismatch("key", "a value", "none")
    if bias is not None:
        width = qkv[0].size(-1)
        parts = bias[:width], bias[width : 2 * width], bias[2 * width :]
        # Keys and values that are split by head come from a cache, and have their bias already.
        qkv = [total(x, b) if x.rank == 3 else x for x, b in zip(qkv, parts, strict=True)]
    present, scores = node.wants(1) or node.wants(2), "mask" if node.wants(3) else None
    outputs = _attend(node, qkv, mask, scores_bias, past, present=present, scores=scores)
    if scores:  # a key from the future has the lowest finite score
        lowest = float(finfo(q.dtype).min)
        outputs = *outputs[:3], ops.maximum(outputs[3], lowest)
    return [as_dtype_of(each, q.dtype) for each in outputs]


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
        positions = positions.reshape(1, 1) + positions_along(x, -2)
    rotated, heads = node["rotary_embedding_dim"] or 2 * cos.size(-1), node["num_heads"] or None
    if heads is None and x.rank == 3:
        heads = x.size(-1) // max(1, 2 * cos.size(-1))
    options = {"heads": heads, "rotated": rotated, "interleaved": node["interleaved"]}
    cos, sin = cos[:, : rotated // 2], sin[:, : rotated // 2]
    return node.emit("rotary_embedding", x, cos, sin, positions, **options)


# GroupQueryAttention, which keeps a cache of keys and values for decoding.


def _by_head(x: Value, heads: int) -> Any:
    """The size of a head is spelt out, since -1 would not do for an empty sequence."""
    if isinstance(width := x.shape[-1], int):
        shape = (0, 0, heads, width // heads)
    else:
        size = ops.divide(ops.shape_of(x, start=-1), heads)
        shape = ops.concat(np.array([0, 0, heads], np.int64), size)
    return ops.reshape(x, shape, copy_zeros=True).swapaxes(1, 2)


def _split(node: OnnxNode, q: Value, k: Value | None, v: Value | None) -> Any:
    heads, kv_heads = _head_count(node, "num_heads"), _head_count(node, "kv_num_heads")
    if k is None or v is None:
        packed = _by_head(q, heads + 2 * kv_heads)
        return ops.split(packed, (heads, kv_heads, kv_heads), axis=1)
    return _by_head(q, heads), _by_head(k, kv_heads), _by_head(v, kv_heads)


def _checked_lengths(node: OnnxNode, q: Value, k: Value, past: Value) -> tuple[Any, Any, Any, Any]:
    """Where each sequence's queries start and its keys end, the room that the cache needs, and
    whether this is a first prompt, which starts at 0 even if it is padded on the right."""
    lengths = (*node.inputs[5:7], node.inputs[16])
    last, length, valid = (x and x.ravel().astype("int64") for x in lengths)
    count, new, held = (ops.shape_of(x, start=2, end=3) for x in (q, k, past))
    new = ensured(new, (new == count) | (new == 0), "key", "one for each query, or none")
    fits = (length > 0) & (length >= new)
    if valid is None:  # with query_seqlens it is only a bound
        fits = fits & (length <= held + new)
    length = ensured(length, fits, "total_sequence_length", "a count of the past and new keys")
    room, ends = ops.maximum(held, length), last + 1
    if valid is None:
        is_first = length == count
        starts = ops.select(is_first, 0, ends - count)
    else:
        is_first = node.constant([False])
        starts = ends - ensured(valid, (valid >= 0) & (valid <= count), "query_seqlens", "counts")
    fits = (ends > 0) & (ends <= room) & (starts >= 0) & (starts <= held)
    starts = ensured(starts, fits, "seqlens_k", "positions of last keys that the cache holds")
    return starts, ends, room, is_first


def _rotated(node: OnnxNode, q: Value, k: Value, starts: Value, is_first: Value) -> Any:
    cos, sin, given = node.inputs[7:10]
    if cos is None or sin is None:
        raise Mismatch("cos_cache and sin_cache", "values, for do_rotary", "none")
    steps = positions_along(q, 2)
    positions = starts[:, None] + steps
    if given is not None:  # a first prompt counts on from the first element
        given = ops.gather(given, steps, axis=1)
        positions = ops.select(is_first, given[:1, :1] + steps, given)
    of_keys = ops.gather(positions, positions_along(k, 2), axis=1)
    options = {"rotated": 2 * cos.size(-1), "interleaved": node["rotary_interleaved"]}
    pairs = (q, positions), (k, of_keys)
    return [node.emit("rotary_embedding", x, cos, sin, at, **options) for x, at in pairs]


def _cached(past: Value, new: Value, starts: Value, room: Value) -> Any:
    """The cache, grown to `room`, with `new` at each start."""
    missing = room - ops.shape_of(past, start=2, end=3)
    pads = ops.concat(np.zeros(1, np.int64), missing)
    return ops.update_cache(ops.pad(past, pads, None, [2]), new, starts)


def _mask(keys: Value, ends: Any, bias: Value | None) -> Any:
    """No query sees padding, not even one that is padding itself."""
    places = positions_along(keys, 2) if bias is None else positions_along(bias, -1)
    seen = places < ends[:, None, None, None]
    return seen if bias is None else ops.select(seen, bias, -np.inf)


@contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink? k_scale! v_scale! q_norm_weight! k_norm_weight! "
    "query_seqlens?",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_norm_epsilon=1e-6,
    causal=1,
    qk_output=Only(0),
    sliding_window_cache=Only(0),
    kv_cache_bit_width=Only(0),
    k_quant_type=Only("NONE"),
    v_quant_type=Only("NONE"),
)
def group_query_attention(node: OnnxNode) -> Any:
    q, k, v, past_key, past_value = node.inputs[:5]
    (bias, sinks), window = node.inputs[10:12], node["local_window_size"]
    if (k is None) != (v is None) or (past_key is None) != (past_value is None):
        raise Mismatch("key and value", "both or neither, and so for the past", "only one")
    if window != -1 and not node["causal"]:
        raise Mismatch("local_window_size", "-1, with causal=0", window)
    q, k, v = _split(node, q, k, v)
    if past_key is None:
        past_key, past_value = k[:, :, :0], v[:, :, :0]
    starts, ends, room, is_first = _checked_lengths(node, q, k, past_key)
    if node["do_rotary"]:
        q, k = _rotated(node, q, k, starts, is_first)
    keys = _cached(past_key, k, starts, room)
    values = _cached(past_value, v, starts, room)

    def attention(*qkv: Value, **options: Any) -> Any:
        return node.emit(
            "attention",
            *(*qkv, _mask(keys, ends, bias), None, None),
            starts + ops.shape_of(q)[2],
            causal=node["causal"],
            scale=node["scale"] or None,
            softcap=node["softcap"],
            left_window=None if window == -1 else window - 1,
            pad_mask=bias is not None,
            **options,
        )

    if sinks is None and node["smooth_softmax"] != 1:
        y = attention(q, keys, values)
    else:  # a sink is one more score in the softmax, and takes its share from the others
        y, _, _, scores = attention(*(widened(x) for x in (q, keys, values)), scores="mask")
        others = ops.reduce_logsumexp(scores, axes=(-1,), keepdims=True)
        share = ops.sigmoid(others if sinks is None else others - sinks[:, None, None])
        y = as_dtype_of(y * share, q.dtype)
    return ops.reshape(y.swapaxes(1, 2), (0, 0, -1), copy_zeros=True), keys, values
