import numpy as np
import pytest

from opsreg import OpError, execute
from opsreg.core.dtypes import as_dtype
from tests.moving import draws, ints


def test_top_k_matches_onnxruntime():
    for draw in draws():
        shape, opset = draw.shape(max_rank=3, least=1), draw.choice(7, 10, 11, 11)
        axis = draw.axis(len(shape))
        shape[axis] *= draw.choice(1, 150)
        x = draw.array(shape, *["float32"] * (opset < 11), spread=draw.choice(3, 9999))
        k = draw.between(1, min(shape[axis], 20))
        options = {"opset": opset, "axis": axis, "outputs": 2}
        if opset < 10:
            draw.compare("TopK", x, k=k, **options)
        else:
            largest = draw.between(0, 1) if opset > 10 else None
            draw.compare("TopK", x, ints([k]), largest=largest, **options)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("padding", [0, 1000], ids=["sorted", "partitioned"])
def test_top_k_puts_nan_above_all_and_zeros_level(dtype, padding):
    x = np.array([0.0, -np.nan, -0.0, np.inf, np.nan, -np.inf] + [1] * padding, dtype)
    assert execute("top_k", x, 3)[1].tolist() == [1, 4, 3]
    assert execute("top_k", x, 3, largest=False)[1].tolist() == [5, 0, 2]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_top_k_orders_the_extreme_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, high - 1, high], dtype)
    assert execute("top_k", x, 3)[0].tolist() == [high, high - 1, low]


def test_unique_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(max_rank=3, least=1), "float32", "int64", object, spread=1)
        axis = draw.choice(None, draw.axis(x.ndim))
        draw.compare("Unique", x, opset=11, outputs=4, axis=axis, sorted=draw.between(0, 1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_unique_orders_every_16_bit_float_as_in_float32(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(as_dtype(dtype))
    expected = execute("unique_all", execute("cast", x, dtype="float32"))[1:]
    for actual, wanted in zip(execute("unique_all", x)[1:], expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_unique_has_one_nan_and_one_zero():
    values, *others = execute("unique_all", np.float32([np.nan, 0.0, -np.nan, -1, -0.0]))
    np.testing.assert_array_equal(values, [-1, 0, np.nan])
    assert [each.tolist() for each in others] == [[3, 1, 0], [2, 1, 2, 0, 1], [1, 2, 2]]


def test_empty_slices_are_all_equal():
    values, _, _, counts = execute("unique_all", np.ones((3, 0)), axis=0)
    assert values.shape == (1, 0) and counts.tolist() == [3]


def test_unique_refuses_objects_that_are_not_strings():
    with pytest.raises(OpError, match="expected strings"):
        execute("unique_all", np.array(["a", None], object))
