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


def head_count(node: OnnxNode, attribute: str) -> int:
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
    heads = head_count(node, "num_heads")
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
