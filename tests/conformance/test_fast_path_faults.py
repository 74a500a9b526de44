"""Faults that show only on a kernel's fast path. The kit's own cases must reach and catch each.

A fault is a condition on the call, and what the kernel gives when it holds. Elsewhere the kernel
is right. To be quick, the test runs only the first few cases that meet the condition.
"""

import itertools
import math

import numpy as np
import pytest

import opsreg
from opsreg.conformance import check

FAULTS = {}
QUICK = ("gather_clips", "max_starts_from_zero", "pool_2x2_skips_a_tap")


def planted(op, when, dtype="float32"):
    def plant(function):
        FAULTS[function.__name__] = op, when, function, dtype
        return function

    return plant


def zeroed(array, index):
    array = array.copy()
    array[index] = 0
    return array


def rounded(x, dtype="float16"):
    return x.astype(dtype).astype(x.dtype)


def is_3x3(x, w, *_, **attributes):
    return w.shape[2:] == (3, 3) and x.size and w.size


def is_depthwise(x, w, *_, group, **attributes):
    return group == x.shape[1] > 4 and w.size


@planted("conv", is_3x3)
def conv_3x3_gives_zeros(right, x, w, b, **a):
    return 0 * right(x, w, b, **a)


@planted("conv", lambda x, w, b, **a: is_3x3(x, w) and w.shape[1] >= 64 and a["strides"] == (1, 1))
def winograd_misses_the_odd_row(right, x, w, b, **a):
    y = right(x, w, b, **a)
    return zeroed(y, np.s_[:, :, y.shape[2] // 2 * 2 :])


@planted("conv", lambda x, w, b, **a: w.shape[2:] == (1, 1) and any(a["pads"]))
def pointwise_pads_with_the_edge(right, x, w, b, **a):
    padded = np.pad(x, [(0, 0), (0, 0), a["pads"][::2], a["pads"][1::2]], "edge")
    return right(padded, w, b, **{**a, "pads": ()})


@planted(
    "conv", lambda x, w, b, **a: is_depthwise(x, w, **a) and 2 in a["strides"] and b is not None
)
def strided_depthwise_drops_the_bias(right, x, w, b, **a):
    return right(x, w, None, **a)


@planted("conv", lambda x, w, b, **a: is_depthwise(x, w, **a) and len(w) == 2 * x.shape[1])
def depthwise_multiplier_in_the_wrong_order(right, x, w, b, **a):
    return right(x, np.concatenate([w[::2], w[1::2]]), b, **a)


@planted("conv", lambda x, w, b, **a: w.shape[1] > 256 and w.shape[1] % 256)
def conv_drops_the_last_block_of_channels(right, x, w, b, **a):
    return right(x, zeroed(w, np.s_[:, w.shape[1] // 256 * 256 :]), b, **a)


@planted("conv", lambda x, w, b, **a: w.shape[1:] == (3, 7, 7) and a["strides"] == (2, 2))
def stem_skips_a_corner_tap(right, x, w, b, **a):
    return right(x, zeroed(w, np.s_[..., 6, 6]), b, **a)


@planted("conv", lambda x, w, b, **a: x.size > 2**20)
def conv_loses_one_element_of_a_million(right, x, w, b, **a):
    return zeroed(right(x, w, b, **a), (-1, -1, -1, -1))


@planted("conv", lambda x, w, b, **a: w.shape[1] >= 64 and is_3x3(x, w))
def deep_conv_multiplies_in_float16(right, x, w, b, **a):
    return right(rounded(x), rounded(w), b, **a)


@planted("conv_bp", lambda x, w, b, g, **a: is_3x3(x, w) and len(x) > 1 and x.shape[1] >= 16)
def weight_gradient_of_the_first_image(right, x, w, b, g, **a):
    dx, _, *db = right(x, w, b, g, **a)
    return dx, right(x[:1], w, b, g[:1], **a)[1], *db


@planted("conv_bp", lambda x, w, b, g, **a: is_3x3(x, w) and a["strides"] == (2, 2))
def input_gradient_misses_the_last_column(right, x, w, b, g, **a):
    dx, *others = right(x, w, b, g, **a)
    return zeroed(dx, np.s_[..., -1]), *others


@planted("conv_transpose", lambda x, w, b, **a: w.shape[2:] == (4, 4) and a["strides"] == (2, 2))
def upsampling_flips_its_kernel(right, x, w, b, **a):
    return right(x, w[..., ::-1, ::-1], b, **a)


def halves(x, *_, kernel_shape, strides, **attributes):
    return kernel_shape == strides == (2, 2) and x.size


@planted("max_pool", halves)
def pool_2x2_skips_a_tap(right, x, **a):
    x = x.copy()
    x[..., 1::2, 1::2] = -99
    return right(x, **a)


@planted("max_pool", lambda x, **a: a["kernel_shape"] == (3, 3) and a["pads"] == (1,) * 4)
def pool_3x3_pads_with_zeros(right, x, **a):
    return right(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), **{**a, "pads": ()})


@planted("max_pool", lambda x, **a: x.shape[-1] >= 16 and x.ndim == 4 and np.isnan(x).any())
def vector_pool_drops_nan(right, x, **a):
    return right(np.nan_to_num(x, nan=-99), **a)


@planted("average_pool", lambda x, **a: a["ceil_mode"] and a["count_include_pad"] and x.size > 999)
def average_counts_the_overhang(right, x, **a):
    y = right(x, **a)
    whole = right(x, **{**a, "ceil_mode": False}).shape[-1]
    return np.where(np.arange(y.shape[-1]) < whole, y, y / 2)


@planted("max_pool_bp", lambda x, g, **a: a["kernel_shape"] == (3, 3) and a["strides"] == (2, 2))
def overlapping_windows_overwrite_their_gradient(right, x, g, **a):
    even, odd = (right(x, zeroed(g, np.s_[..., first::2]), **a) for first in (1, 0))
    return np.where(odd != 0, odd, even)


@planted("average_pool_bp", halves)
def average_gradient_divides_by_the_side(right, x, g, **a):
    return 2 * right(x, g, **a)


@planted("max_pool_indices", lambda x, **a: math.prod(x.shape[2:]) > 2**16)
def pool_indices_in_16_bits(right, x, **a):
    plane = math.prod(x.shape[2:])
    channel, place = np.divmod(right(x, **a), plane)
    return channel * plane + place % 2**16


def attends(condition):
    return lambda q, k, v, *rest, **a: q.ndim == 4 and q.size and condition(q, k, *rest, **a)


@planted("attention", attends(lambda q, k, mask, *_, **a: k.shape[2] > 128 and mask is None))
def attention_drops_the_partial_block_of_keys(right, q, k, v, mask, *cache, **a):
    if any(each is not None for each in cache):
        return right(q, k, v, mask, *cache, **a)
    return right(q, k, v, np.arange(k.shape[2]) < k.shape[2] // 128 * 128, *cache, **a)


@planted(
    "attention", attends(lambda q, k, *_, **a: 1 < k.shape[1] < q.shape[1] and q.shape[3] >= 32)
)
def heads_are_shared_in_turn(right, q, k, v, *rest, **a):
    order = np.arange(q.shape[1]).reshape(-1, k.shape[1]).T.ravel()
    results = right(q[:, order], k, v, *rest, **a)
    y, *others = results if isinstance(results, tuple) else [results]
    return y[:, np.argsort(order)], *others


@planted("attention", attends(lambda q, k, *_, **a: q.shape[3] == 80 and a["scale"] is None))
def scale_of_the_padded_head(right, q, *rest, **a):
    return right(q, *rest, **{**a, "scale": 128**-0.5})


@planted("attention", attends(lambda q, k, _, past, *__, **a: q.shape[2] == 1 and past is not None))
def decoding_forgets_the_oldest_keys(right, q, k, v, mask, past_key, past_value, lengths, **a):
    return right(q, k, v, mask, past_key, past_value, lengths, **{**a, "left_window": 255})


@planted("attention", attends(lambda q, k, mask, *_, **a: mask is not None and k.shape[2] > 64))
def online_softmax_meets_a_hidden_first_block(right, q, k, v, mask, *cache, **a):
    y = right(q, k, v, mask, *cache, **a)
    is_hidden = ~mask if mask.dtype == bool else mask == -np.inf
    return np.where(is_hidden[..., :64].all(-1, keepdims=True), np.nan, y) if is_hidden.any() else y


@planted("attention", attends(lambda q, k, *_, **a: a["causal"] and q.shape[2] > 64))
def causal_mask_restarts_in_each_block(right, q, *rest, **a):
    blocks = [right(q[:, :, i : i + 64], *rest, **a) for i in range(0, q.shape[2], 64)]
    return np.concatenate(blocks, axis=2)


@planted("attention_bp", attends(lambda q, k, *_, **a: q.shape[2] > 64 and k.shape[2] > 64))
def key_gradient_of_the_first_block_of_queries(right, q, k, v, *rest, **a):
    dq, *_ = right(q, k, v, *rest, **a)
    return dq, *right(q, k, v, *rest[:4], zeroed(rest[4], np.s_[:, :, 64:]), *rest[5:], **a)[1:]


def multiplies(condition):
    def holds(x, y, *_, transpose_x, transpose_y, beta, **a):
        is_plain = x.ndim == y.ndim == 2 and not (transpose_x or transpose_y or beta)
        return is_plain and condition(*x.shape, y.shape[1])

    return holds


@planted("matmul", multiplies(lambda m, k, n: k > 512 and m > 1))
def product_restarts_its_sum(right, x, y, **a):
    return right(x[:, 512:], y[512:], **a)


@planted("matmul", multiplies(lambda m, k, n: m > 64 and n > 64 and m % 8 and n % 8))
def product_skips_the_corner_tile(right, x, y, **a):
    return zeroed(right(x, y, **a), (-1, -1))


@planted("matmul", multiplies(lambda m, k, n: m == 1 and min(k, n) >= 128))
def one_row_skips_a_term(right, x, y, **a):
    return right(zeroed(x, (0, 127)), y, **a)


@planted("matmul", multiplies(lambda m, k, n: min(m, k, n) >= 64))
def large_products_in_tensorfloat(right, x, y, **a):
    return right(rounded(x), rounded(y), **a)


@planted("matmul", multiplies(lambda m, k, n: k >= 512), "float16")
def product_sums_in_float16(right, x, y, **a):
    return a["alpha"] * (x[:, :, None] * y).cumsum(axis=1, dtype="float16")[:, -1]


@planted("matmul_bp", lambda x, y, g, **a: x.ndim == 3 and y.ndim == 2 and x.shape[1] > 32)
def shared_weights_get_one_batch_of_gradient(right, x, y, g, **a):
    return right(x, y, g, **a)[0], right(x[:1], y, g[:1], **a)[1]


@planted("reduce_sum", lambda x, *_, **a: x.size > 2**20)
def sum_skips_the_last_chunk(right, x, axes_input, **a):
    return right(zeroed(x.ravel(), np.s_[-16384:]).reshape(x.shape), axes_input, **a)


@planted("reduce_max", lambda x, *_, **a: x.size > 64 and x.max() < 0)
def max_starts_from_zero(right, x, axes_input, **a):
    return np.maximum(right(x, axes_input, **a), 0)


@planted("reduce_mean", lambda x, _, **a: x.ndim == 2 and a["axes"] == (0,) and x.shape[1] > 128)
def mean_of_columns_drops_the_last(right, x, axes_input, **a):
    return zeroed(right(x, axes_input, **a), np.s_[..., 128:])


@planted("reduce_norm2", lambda x, *_, **a: x.size and abs(x).max() > 1e19)
def norm_squares_in_its_own_dtype(right, x, axes_input, **a):
    return np.sqrt(opsreg.execute("reduce_sum", x * x, axes_input, **a))


@planted("reduce_mean_bp", lambda x, _, g, **a: g.size and x.size // g.size > 2**15)
def mean_gradient_counts_in_16_bits(right, x, axes_input, g, **a):
    return right(x, axes_input, g, **a) * np.float32(x.size // g.size / 32767)


@planted("argmax", lambda x, **a: x.ndim == 2 and a["axis"] in (1, -1) and x.shape[1] > 2**16)
def argmax_in_16_bits(right, x, **a):
    return right(x, **a) % 2**16


@planted("cumsum", lambda x, given, **a: given is None and x.shape[a["axis"]] > 1024)
def scan_loses_its_carry(right, x, given, **a):
    parts = np.split(x, [1024], a["axis"])
    return np.concatenate([right(each, given, **a) for each in parts], a["axis"])


@planted("top_k", lambda x, k, **a: k.item() > 128)
def ranking_swaps_two_values(right, x, k, **a):
    order = np.r_[:127, 128, 127, 129 : k.item()]
    return [each.take(order, a["axis"]) for each in right(x, k, **a)]


@planted("softmax", lambda x, axis: x.shape[axis] > 4096, "float16")
def long_softmax_leaves_its_tail_unwritten(right, x, axis):
    return np.moveaxis(zeroed(np.moveaxis(right(x, axis=axis), axis, 0), np.s_[4096:]), 0, axis)


@planted("softmax", lambda x, axis: x.shape[axis] > 32 and x.size and abs(x).max() > 99)
def softmax_shifts_by_the_first_tile(right, x, axis):
    terms = np.exp(x - x.take(range(32), axis).max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@planted("layer_norm", lambda x, *_, **a: a["axes"] == (-1,) and x.shape[-1] == 768)
def width_768_divides_by_767(right, x, gain, bias, **a):
    return right(x, gain * np.float32(math.sqrt(767 / 768)), bias, **a)


@planted("rms_norm", lambda x, *_, **a: x.size and abs(x).max() > 256, "float16")
def rms_squares_in_float16(right, x, gain, axes, epsilon):
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * gain


@planted("group_norm", lambda x, *_, **a: a["groups"] == 32 and x.shape[1] > 32)
def thirty_two_groups_become_channels(right, x, gain, bias, **a):
    return right(x, gain, bias, **{**a, "groups": x.shape[1]})


@planted("layer_norm_bp", lambda x, *_, **a: x.ndim == 2 and len(x) > 128 and a["axes"] == (-1,))
def gain_gradient_of_128_rows(right, x, gain, bias, g, **a):
    return right(x, gain, bias, g, **a)[0], *right(x[:128], gain, bias, g[:128], **a)[1:]


@planted("softmax_bp", lambda x, g, axis: g.size and g.min() > 4)
def gradient_is_clipped(right, x, g, axis):
    return right(x, g.clip(-16, 16), axis=axis)


@planted("gather", lambda x, i, axis: i.size and i.max() >= 2**16 and i.max() < x.shape[axis])
def gather_in_16_bits(right, x, i, axis):
    return right(x, np.where(i < 0, i, i % 2**16), axis=axis)


@planted("gather", lambda x, i, axis: i.size and x.size and i.max() >= x.shape[axis])
def gather_clips(right, x, i, axis):
    return x.take(i, axis, mode="clip")


@planted("gather", lambda x, i, axis: i.size and i.max() >= 2**32)
def gather_checks_the_low_bits(right, x, i, axis):
    return right(x, i.astype(np.int32), axis=axis)


@planted("gather_bp", lambda x, i, g, axis: axis == 0 and i.size > 256 and i.min() >= 0)
def embedding_gradient_overwrites(right, x, i, g, axis):
    dx = np.zeros_like(x)
    dx[i] = g
    return dx


@planted("scatter_elements", lambda x, i, u, **a: a["reduction"] == "add" and i.size > 4096)
def scatter_loses_a_racing_update(right, x, i, u, **a):
    return right(x, i, zeroed(u.ravel(), 4096).reshape(u.shape), **a)


@planted("softmax_cross_entropy", lambda x, y, *_, **a: y.size and 255 < y.max() < x.shape[1])
def labels_in_8_bits(right, x, labels, weights, **a):
    return right(x, np.where(labels < 0, labels, labels % 256), weights, **a)


@planted("softmax_cross_entropy_bp", lambda x, y, *_, **a: a["ignore_index"] == -100)
def ignored_labels_count_in_the_mean(right, x, labels, weights, g, **a):
    share = np.mean(labels != -100) if a["reduction"] == "mean" else 1
    return right(x, labels, weights, np.asarray(g * share, g.dtype), **a)


@planted("tanh", lambda x: x.size > 2**20)
def last_thread_stops_short(right, x):
    return zeroed(right(x), -1)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in FAULTS]
)
def test_the_fault_is_reached_and_caught(name):
    op, when, wrong, dtype = FAULTS[name]
    reached = itertools.count()

    def right(*inputs, **attributes):
        return opsreg.execute(op, *inputs, kernel="portable", **attributes)

    def is_wanted(*inputs, **attributes):
        return when(*inputs, **attributes) and next(reached) < 12

    report = check(op, lambda *x, **a: wrong(right, *x, **a), [dtype], where=is_wanted)
    found = {failure.check for failure in report.failures}
    assert found & {"values", "special_values", "overflow", "gradient", "refusal"}, report
