"""com.microsoft's GroupQueryAttention, which keeps a cache of keys and values for decoding."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.errors import Mismatch
from opsreg.onnx.contrib import Only, contrib
from opsreg.onnx.converters import OnnxNode, Value
from opsreg.onnx.operators.microsoft import ensured, positions_along, widened
from opsreg.onnx.operators.microsoft_attention import head_count


def _by_head(x: Value, heads: int) -> Any:
    """The size of a head is spelt out, since -1 would not do for an empty sequence."""
    if isinstance(width := x.shape[-1], int):
        shape = (0, 0, heads, width // heads)
    else:
        size = ops.divide(ops.shape_of(x, start=-1), heads)
        shape = ops.concat(np.array([0, 0, heads], np.int64), size)
    return ops.reshape(x, shape, copy_zeros=True).swapaxes(1, 2)


def _split(node: OnnxNode, q: Value, k: Value | None, v: Value | None) -> Any:
    heads, kv_heads = head_count(node, "num_heads"), head_count(node, "kv_num_heads")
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
