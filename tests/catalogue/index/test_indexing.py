import numpy as np
import pytest

from opsreg import OpError, execute
from tests.moving import draws


def test_gather_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1), "float16", "float32", "int64", bool)
        axis = draw.axis(x.ndim)
        indices = draw.indices(x.shape[axis], draw.shape(0, 2)).astype(draw.choice("i4", "i8"))
        draw.compare("Gather", x, indices, opset=draw.choice(7, 11, 13), axis=axis)


def test_gather_takes_whole_rows_of_strings():
    """ONNX Runtime copies only the first string of each."""
    x = np.array([["a", "b"], ["c", "d"]], object)
    assert execute("gather", x, [1, 0]).tolist() == [["c", "d"], ["a", "b"]]


def test_gather_elements_matches_onnxruntime():
    for draw in draws():
        x = draw.anything(draw.shape(least=1))
        axis, shape = draw.axis(x.ndim), [draw.between(1, size) for size in x.shape]
        shape[axis] = draw.between(0, 6)
        draw.compare("GatherElements", x, draw.indices(x.shape[axis], shape), opset=13, axis=axis)


def test_gather_nd_matches_onnxruntime():
    for draw in draws():
        x = draw.anything(draw.shape(least=1))
        batch_dims = draw.between(0, x.ndim - 1)
        shape = [*x.shape[:batch_dims], *draw.shape(0, 2, least=1)]
        sizes = x.shape[batch_dims : draw.between(batch_dims + 1, x.ndim)]
        indices = np.stack([draw.indices(size, shape) for size in sizes], axis=-1)
        draw.compare("GatherND", x, indices, opset=draw.choice(12, 13), batch_dims=batch_dims)


def test_compress_and_nonzero_match_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(), "float32", "int64", bool, spread=1)
        axis = draw.choice(None, draw.axis(x.ndim))
        length = draw.between(0, x.size if axis is None else x.shape[axis])
        draw.compare("Compress", x, draw.array([length], bool, spread=1), opset=11, axis=axis)
        draw.compare("NonZero", x, opset=draw.choice(9, 13))


@pytest.mark.parametrize("index", [np.int64(3), np.int8(-4), np.uint64(2**64 - 1), -(2**63)])
@pytest.mark.parametrize("op", ["gather", "gather_elements", "gather_nd"])
def test_an_index_outside_the_axis_is_refused(op, index):
    with pytest.raises(OpError, match=f"indices: expected values from -3 to 2, got {index}"):
        execute(op, np.ones((3, 2)), np.array([[index]]))


def test_an_index_is_checked_even_if_the_result_is_empty():
    with pytest.raises(OpError, match="got 3"):
        execute("gather", np.ones((3, 0)), [3])


def test_a_narrow_index_reaches_into_a_large_array():
    x = np.arange(600).reshape(300, 2)
    assert execute("gather_nd", x, np.int8([[-1, 1], [127, 0]])).tolist() == [599, 254]
    assert execute("gather_elements", x, np.uint8([[200, 255]])).tolist() == [[400, 511]]


def test_the_gradient_of_a_repeated_index_is_summed_wide():
    indices, g = np.tile([1, -1], 3000), np.ones(6000, np.float16)
    assert execute("gather_bp", np.zeros(2, np.float16), indices, g).tolist() == [0, 6000]


def test_nonzero_of_unusual_values():
    assert execute("nonzero", np.float32([0, -0.0, np.nan, 1])).tolist() == [[2, 3]]
    assert execute("nonzero", np.array(["", "a"], object)).tolist() == [[1]]
    assert execute("nonzero", np.array(2.0)).shape == (0, 1)


def test_a_true_condition_past_the_end_is_refused():
    assert execute("compress", np.arange(2), [False, True, False]).tolist() == [1]
    with pytest.raises(OpError, match="nothing true after the first 2"):
        execute("compress", np.arange(2), [False, True, True])
