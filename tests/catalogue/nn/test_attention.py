import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from opsreg.kernels.portable import pieces
from opsreg.kernels.portable.nn import attention_blocks

from opsreg import OpError, execute
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime, one_node, run


def packed(x):
    return np.ascontiguousarray(x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1))


def by_definition(q, k, v, sees):
    """One query at a time, over the keys for which `sees(sequence, query, key)` holds."""
    y = np.zeros((*q.shape[:3], v.shape[3]))
    for b, h, i in np.ndindex(q.shape[:3]):
        seen, shared = [j for j in range(k.shape[2]) if sees(b, i, j)], h * k.shape[1] // q.shape[1]
        weights = np.exp(k[b, shared, seen] @ q[b, h, i] / np.sqrt(q.shape[3]))
        y[b, h, i] = weights @ v[b, shared, seen] / weights.sum() if seen else 0
    return y


@pytest.mark.parametrize("seed", range(30))
def test_attention_matches_onnxruntime(seed):
    draw = Draw(seed)
    kv_heads, group, queries, keys, size, value_size = draw.integers(1, 4, 6)
    heads, past = kv_heads * group, draw.one_of(0, 3)
    if past and queries == 1:
        keys = 1  # ONNX Runtime lets a lone causal query see every new key
    q, k = draw.normal(2, heads, queries, size), draw.normal(2, kv_heads, keys, size)
    v = draw.normal(2, kv_heads, keys, value_size)
    options = {"is_causal": draw.flag(), "scale": draw.maybe(0.3), "softcap": draw.maybe(1.5)}
    if draw.flag():
        q, k, v = map(packed, (q, k, v))
        options |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    bias = draw.normal(*draw.one_of((), (2, 1), (1, heads), (2, heads)), queries, past + keys)
    cache = [draw.normal(2, kv_heads, past, n) for n in (size, value_size) if past]
    assert_matches_onnxruntime(
        "Attention",
        *(q, k, v, draw.one_of(None, bias, bias > -1), *cache),
        opset=draw.one_of(23, 24),
        outputs=draw.integers(3, 4) if past else 1,
        qk_matmul_output_mode=draw.one_of(0, 1, 3),
        atol=1e-5,
        **options,
    )


@pytest.mark.parametrize("seed", range(20))
def test_windows_and_padding_follow_the_definition(seed, monkeypatch):
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", 1)
    monkeypatch.setattr(attention_blocks, "FEWEST_QUERIES", 2)
    draw = Draw(seed)
    q, k, v = draw.normal(2, 4, 5, 3), draw.normal(2, 2, 6, 3), draw.normal(2, 2, 6, 2)
    lengths, mask = draw.integers(0, 6, 2), draw.normal(5, 6) > -1
    left, right, causal = draw.maybe(draw.integers(0, 3)), draw.maybe(1), bool(draw.flag())
    k[0, :, lengths[0] :] = v[0, :, lengths[0] :] = np.nan

    def sees(b, i, j):
        ahead = j - (i + lengths[b] - 5)
        too_far = (left is not None and ahead < -left) or (right is not None and ahead > right)
        return mask[i, j] and j < lengths[b] and not too_far and not (causal and ahead > 0)

    options = {"causal": causal, "left_window": left, "right_window": right}
    y = execute("attention", q, k, v, mask, key_lengths=lengths, **options)
    assert_allclose(y, by_definition(q, k, v, sees), atol=1e-5)


@pytest.mark.parametrize(("opset", "expected"), [(23, 2), (24, 1)])
def test_a_mask_of_one_key_broadcasts_until_short_masks_are_padded(opset, expected):
    q, k, v = np.ones((1, 1, 1, 1), "f4"), np.ones((1, 1, 2, 1), "f4"), np.float32([[[[1], [3]]]])
    inputs = q, k, v, np.ones((1, 1), bool)
    assert run(one_node("Attention", *inputs, opset=opset), *inputs)[0].item() == expected


def test_long_causal_attention_with_a_past_matches_onnxruntime():
    q, k, v, *past = Draw(0).normal(5, 2, 4, 300, 4)
    options = {"opset": 23, "outputs": 3, "is_causal": 1, "atol": 1e-5}
    assert_matches_onnxruntime("Attention", q, k, v, None, *past, **options)


def test_a_lone_causal_query_sees_only_the_first_new_key():
    one, v = np.ones((1, 1, 1, 1)), np.float64([[[[3], [100]]]])
    assert execute("attention", one, np.ones_like(v), v, None, one, one, causal=True).item() == 2


def test_half_precision_scores_do_not_overflow():
    q, v = np.full((1, 1, 2, 64), 200, np.float16), np.float16([[[[1], [3]]]])
    assert_array_equal(execute("attention", q, q, v), 2)


def test_nan_in_a_query_stays_in_its_row():
    q, k = np.float32([[[[np.nan], [1]]]]), np.ones((1, 1, 2, 1), np.float32)
    assert_array_equal(execute("attention", q, k, k).ravel(), [np.nan, 1])


def test_no_keys_give_zeros():
    empty = np.ones((1, 1, 0, 2))
    assert execute("attention", np.ones((1, 1, 1, 2)), empty, empty).tolist() == [[[[0, 0]]]]


@pytest.mark.parametrize("seed", range(12))
def test_rotary_embedding_matches_onnxruntime(seed):
    draw = Draw(seed)
    x, rotated = draw.normal(2, 3, 4, 8), draw.one_of(0, 4, 8)
    positions = draw.maybe(np.array(draw.integers(0, 5, (2, 4))))
    angles = draw.normal(*((2, 4) if positions is None else (6,)), (rotated or 8) // 2)
    assert_matches_onnxruntime(
        "RotaryEmbedding",
        *(draw.one_of(x, packed(x)), np.cos(angles), np.sin(angles), positions),
        opset=23,
        num_heads=3,
        rotary_embedding_dim=rotated,
        interleaved=draw.flag(),
    )


@pytest.mark.parametrize("rows", [3, 1])
def test_a_position_past_the_table_is_refused(rows):
    table = np.ones((rows, 1))
    with pytest.raises(OpError, match=f"positions: expected values from 0 to {rows - 1}, got 3"):
        execute("rotary_embedding", np.ones((1, 1, 1, 2)), table, table, [[3]])
