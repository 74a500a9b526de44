import numpy as np
import pytest
from onnx import numpy_helper

from opsreg import OpError, execute
from tests.moving import draws, ints
from tests.onnx.support import one_node, run


def test_constant_of_shape_and_eye_like_match_onnxruntime():
    for draw in draws():
        value = draw.choice(None, numpy_helper.from_array(draw.array([1], "float16", "int8", bool)))
        draw.compare("ConstantOfShape", ints(draw.shape(0)), opset=draw.choice(9, 21), value=value)
        x = draw.array(draw.shape(2, 2, least=1))
        draw.compare("EyeLike", x, opset=9, k=draw.between(-6, 6), dtype=draw.choice(None, 1, 7))


def test_range_matches_onnxruntime():
    for draw in draws():
        start, limit, delta = draw.array([3], "float32", "float64", "int16", "int64", spread=20)
        draw.compare("Range", start, limit, delta or delta + 1, opset=11)


def test_one_hot_matches_onnxruntime():
    for draw in draws():
        indices = draw.array(draw.shape(least=1), "int64", spread=6)
        depth, values = ints(draw.between(1, 5)), draw.array([2], "float32", "int64", object)
        draw.compare("OneHot", indices, depth, values, opset=11, axis=draw.axis(indices.ndim + 1))


@pytest.mark.parametrize(("opset", "first_row"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(opset, first_row):
    inputs = np.float32([-1, 1.9, np.nan, 1e30]), np.float32(3.5), ints([0, 1])
    (y,) = run(one_node("OneHot", *inputs, opset=opset), *inputs)
    assert y.tolist() == [first_row, [0, 1, 0], [0, 0, 0], [0, 0, 0]]


def test_range_does_not_accumulate_rounding():
    assert execute("range", *np.float32([2**24, 2**24 + 8, 1]))[-2] == 2**24 + 6
    assert len(execute("range", *np.float32([0, 0.3, 0.1]))) == 3
    assert execute("range", 0, 1, 0.25).tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int64", (2**62 + 1, 2**62 + 4, 1)),
        ("int64", (-(2**63), 2**63 - 1, 2**62 + 1)),
        ("uint64", (2**64 - 4, 2**64 - 1, 2)),
        ("int16", (30000, -30000, -25000)),
    ],
)
def test_integer_ranges_are_exact(dtype, bounds):
    assert execute("range", *np.array(bounds, dtype)).tolist() == list(range(*bounds))


@pytest.mark.parametrize(
    "bounds", [(0, np.inf, 1), (np.nan, 1, 1), (0, 1, 0.0), (0, 1e300, 1e-300)]
)
def test_an_endless_range_is_refused(bounds):
    with pytest.raises(OpError, match="steps_are_countable"):
        execute("range", *bounds)


def test_zeros_and_ones_ignore_the_values():
    x = np.float16([np.nan, np.inf])
    assert execute("zeros_like", x).tolist() == [0, 0]
    assert execute("ones_like", x).tolist() == [1, 1]
    assert execute("zeros_like", np.array(["a"], object)).tolist() == [""]
