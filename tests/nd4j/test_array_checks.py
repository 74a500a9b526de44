"""The forms that make, move and reduce arrays refuse a bad call in their own terms."""

import re

import numpy as np
import pytest

from opsreg import TensorSpec, nd4j
from tests.helpers import refused

# A tuple is the shape of an array of floats, and a list holds integers.
_SEEN_IN_SHAPES = [
    ("scatter_add", [(4, 3), [0, 2], (3, 2)], {}, "updates"),
    ("scatter_upd", [(4, 3), [0, 2], (6,)], {}, "updates"),
    ("scatter_nd_add", [(4, 3), [[0], [2]], (2, 1, 3)], {}, "updates"),
    ("scatter_nd", [[[0, 1]], (1,), [3]], {}, "indices"),
    ("scatter_update", [(3, 2), (2, 3)], {"i_args": [0, 1, 1, 2, 0, 1]}, "updates"),
    ("scatter_update", [(3, 2), (2, 2)], {"i_args": [0, 1, 2, 2, 0, 1]}, "lists"),
    ("segment_mean", [(4, 3), [[0, 0], [1, 2]]], {}, "ids"),
    ("unsorted_segment_sum_bp", [(2, 3), [0, 1], (3, 3)], {"count": 2}, "g"),
    ("dynamic_partition_bp", [(2,), [0, 1], (1,)], {"parts": 2}, "gs"),
    ("dynamic_stitch", [[0], [1], (1, 3), (1, 4)], {}, "ids_and_data[3]"),
    ("reduce_max_bp", [(2, 3, 1), (3, 2)], {"axes": [2]}, "g"),
    ("reduce_mean_bp", [(2, 3, 4), (6,), [2]], {}, "g"),
    ("reduce_dot_bp", [(2, 3), (2, 3), ()], {"axes": [1]}, "g"),
    ("cumsum_bp", [(2, 3), (3, 2)], {}, "g"),
    ("Pow_bp", [(2, 3), (3,), (3,)], {}, "g"),
    ("strided_slice_bp", [(3, 4), (3, 2), [0, 0], [2, 3]], {}, "g"),
    ("argamax", [(2, 0)], {"axes": [1]}, "x"),
    ("argmax", [(2, 3)], {"dtype": "float16"}, "dtype"),
    ("nth_element", [(3, 4), 4], {}, "n"),
    ("confusion_matrix", [[0, 1], [1]], {}, "predictions"),
    ("histogram_fixed_width", [(5,), (3,)], {}, "bounds"),
    ("mergeavg", [(2, 3), (3,)], {}, "xs[1]"),
    ("reshape", [(2, 3)], {"sizes": [4, -1]}, "sizes"),
    ("reshapeas", [(2, 3), (4,)], {}, "y"),
    ("permute", [(2, 3)], {"perm": [0, 0]}, "perm"),
    ("repeat", [(2, 3)], {"i_args": [2, 2]}, "counts_and_axis"),
    ("repeat", [(2, 3)], {"i_args": [1, 2, 1]}, "counts_and_axis"),
    ("repeat", [(2, 3)], {"i_args": [-1, 0]}, "counts_and_axis"),
    ("reshape", [(0, 3), [0, -1, -1]], {}, "shape"),
    ("tile", [(2, 3), [2, -1]], {}, "repeats"),
    ("size_at", [(2, 3)], {"axis": 2}, "axis"),
    ("space_to_batch", [(1, 3, 3, 1), [[0, 0], [0, 0]]], {"block_size": 2}, "x"),
    ("space_to_batch", [(1, 2, 2, 1), [[-1, 1], [0, 0]]], {"block_size": 2}, "pads"),
    ("random_crop", [(2, 3), [3, 3]], {}, "shape"),
    ("in_top_k", [(2, 3), [0, 1]], {"k": 4}, "k"),
    ("draw_bounding_boxes", [(1, 2, 2, 3), (1, 1, 4), (2, 2)], {}, "colours"),
    ("draw_bounding_boxes", [(1, 2, 2, 5), (1, 1, 4)], {}, "colours"),
    ("crop_and_resize", [(1, 0, 2, 3), (1, 4), [0], [2, 2]], {}, "x"),
    ("split_v", [(5,), [-1, -1]], {}, "sizes"),
    ("batch_to_space", [(4, 1, 1, 3), [[2, 1], [0, 0]]], {"block_size": 2}, "crops"),
    ("broadcast_dynamic_shape", [[2, 3], [2]], {}, "b"),
    ("pad", [(2, 3, 4), [[0, 1, 0], [1, 0, 0]]], {}, "pads"),
    ("mirror_pad", [(3,), [3, 0]], {}, "pads"),
    ("strided_slice", [(3,), [3], [4]], {"shrink_mask": 1}, "begin"),
    ("strided_slice", [(3, 4), [0, 0], [3]], {}, "end"),
    ("strided_slice", [(3,), [0], [2], [0]], {}, "steps"),
    ("strided_slice", [(3,)], {"bounds": [0, 0, 2, 2, 1, 1]}, "bounds"),
    ("strided_slice", [(3, 4), [0, 0], [2, 2]], {"ellipsis_mask": 3}, "ellipsis_mask"),
    ("concat", [(2, 3), (2, 4)], {}, "xs"),
    ("depth_to_space", [(1, 3, 2, 2)], {"block_size": 2}, "x"),
    ("embedding_lookup", [(3, 2), (2, 2), [0]], {}, "tables_and_ids[1]"),
    ("slice", [(3, 4), [0, 0], [3]], {}, "size"),
    ("roll", [(3, 4), [1, 2, 3], [0, 1]], {}, "shifts"),
    ("gather_nd", [(3,), [[0, 0]]], {}, "indices"),
    ("Where", [(2, 3), (2, 3), (3,)], {}, "y"),
    ("Where", [(2, 3), (2, 3)], {}, "y"),
    ("range", [], {"i_args": [1, 5, 0]}, "integers"),
    ("fill", [[[2, 3], [4, 5]]], {"value": 1}, "shape"),
    ("random_gamma", [[2, -1], (2,)], {}, "shape"),
    ("random_exponential", [[2]], {"rate": 0}, "rate"),
    ("dropout", [(2, 3), [2]], {"keep": 0.5}, "noise_shape"),
]
_SEEN_IN_DATA = [
    ("scatter_add", [(4, 3), [0, 4], (2, 3)], {}, "indices"),
    ("segment_sum_bp", [(2, 3), [0, 1], (3, 3)], {}, "g"),
    ("dynamic_partition_bp", [(2,), [0, 0], (1,), (1,)], {"parts": 2}, "gs"),
    ("confusion_matrix", [[0, 1], [1, 3]], {"classes": 3}, "predictions"),
    ("bincount", [[1, -1]], {}, "x"),
    ("histogram_fixed_width", [(5,), [1, 0]], {}, "bounds"),
    ("embedding_lookup", [(3, 2), [3]], {}, "tables_and_ids"),
    ("where_np", [(3,), (3,), (2,)], {}, "y"),
    ("compat_sparse_to_dense", [[[0, -1]], [2, 3], (1,)], {}, "indices"),
]


def arrays(inputs):
    return [np.ones(x, np.float32) if isinstance(x, tuple) else np.array(x) for x in inputs]


@pytest.mark.parametrize(
    ("function", "name", "inputs", "arguments", "blamed"),
    [(function, *call) for call in _SEEN_IN_SHAPES for function in (nd4j.execute, nd4j.infer)]
    + [(nd4j.execute, *call) for call in _SEEN_IN_DATA],
)
def test_a_bad_call_blames_an_argument_of_the_form(function, name, inputs, arguments, blamed):
    with refused(name) as caught:
        function(name, *arrays(inputs), **arguments)
    start = rf"{name}: (in its definition: )?(ensure: )?{re.escape(blamed)}: expected "
    assert re.match(start, str(caught.value))
    assert ".py" not in str(caught.value)
    assert (caught.value.op, caught.value.argument) == (name, blamed)


@pytest.mark.parametrize(
    ("name", "inputs", "arguments", "shape"),
    [
        ("scatter_add", [(4, 3), [[0, 2]], (1, 2, 3)], {}, (4, 3)),
        ("scatter_add", [(4, 3), [[0, 2]], (2, 3)], {}, (4, 3)),
        ("reduce_sum_bp", [(2, 3, 4), (2, 1, 4)], {"axes": [1]}, (2, 3, 4)),
        ("reduce_sum_bp", [(2, 3, 4), (1, 1)], {}, (2, 3, 4)),
        ("segment_sum", [(2, 3), [[0, 1]]], {}, (None, 3)),
        ("select", [(2, 1), (), (2, 3)], {}, (2, 3)),
        ("select", [(2, 1), (), ()], {}, (2, 1)),
        ("mirror_pad", [(3,), [3, 0]], {"symmetric": True}, (6,)),
    ],
)
def test_other_shapes_that_libnd4j_takes(name, inputs, arguments, shape):
    assert nd4j.infer(name, *arrays(inputs), **arguments).shape == shape


def test_output_dtypes():
    x, wide = TensorSpec((3,), "float16"), TensorSpec((3,), "float64")
    assert nd4j.infer("assign", x, wide) == x
    assert nd4j.infer("histogram", x, bins=2) == TensorSpec((2,), "int64")
