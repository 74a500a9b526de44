import math

import numpy as np
import pytest

from opsreg import OpError, TensorSpec, execute, infer
from tests.moving import draws, floats, ints, known


def test_reshape_matches_onnxruntime():
    for draw in draws():
        x = draw.anything(draw.shape(0))
        shape = [*draw.rng.permutation(x.shape).tolist(), 1]
        opset = draw.choice(7, 13, 21) if x.size else 21
        if x.size:
            shape = [0 if x.shape[i : i + 1] == (size,) else size for i, size in enumerate(shape)]
            shape[draw.axis(len(shape))] = -1
        draw.compare("Reshape", x, ints(shape), opset=opset, allowzero=None if x.size else 1)


def test_flatten_transpose_shape_and_size_match_onnxruntime():
    for draw in draws():
        x = draw.anything(draw.shape())
        draw.compare("Flatten", x, opset=draw.choice(11, 21), axis=draw.between(-x.ndim, x.ndim))
        perm = draw.choice(None, draw.rng.permutation(x.ndim).tolist())
        draw.compare("Transpose", x, opset=draw.choice(7, 21), perm=perm)
        draw.compare("Shape", x, start=draw.between(-6, 6), end=draw.choice(None, -5, -1, 2, 9))
        draw.compare("Size", x, opset=draw.choice(7, 21))


def test_squeeze_and_unsqueeze_match_onnxruntime():
    for draw in draws():
        x, opset = draw.anything(draw.shape()), draw.choice(7, 11, 13, 21)
        axes = draw.axes(x.ndim + 2, negative=opset >= 11)[:2]
        axes = axes if len(axes) == 2 else [draw.axis(x.ndim + 1, opset >= 11)]
        for op_type, given in (("Unsqueeze", x), ("Squeeze", np.expand_dims(x, axes))):
            if opset < 13:
                draw.compare(op_type, given, opset=opset, axes=axes)
            else:
                draw.compare(op_type, given, ints(axes), opset=opset)
        draw.compare("Squeeze", x, opset=opset)


def test_expand_and_tile_match_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1))
        shape = [draw.between(1, 3) if size == 1 else draw.choice(1, size) for size in x.shape]
        draw.compare("Expand", x, ints([2, *shape][draw.between(0, 2) :]), opset=draw.choice(8, 13))
        draw.compare("Tile", x, draw.rng.integers(0, 4, x.ndim), opset=draw.choice(7, 13))


def test_a_zero_is_a_size_unless_zeros_are_copied():
    assert execute("reshape", np.ones((2, 0)), [0, 5]).shape == (0, 5)
    assert execute("reshape", np.ones((2, 3, 4)), [-1, 0], copy_zeros=True).shape == (8, 3)


@pytest.mark.parametrize(
    ("shape", "target", "copy_zeros", "cause"),
    [
        ((0, 3), [0, -1], False, "any size would fit"),
        ((0, 3), [0, -1], True, "any size would fit"),
        ((2, 3), [-1, -1], False, "at most one -1"),
        ((2, 3), [-2, -3], False, "0 or more"),
        ((6,), [6, 0], True, "a size to copy"),
        ((2, 3), [5], False, "the 6 elements"),
        ((2, 3), [[2, 3]], False, "a vector"),
    ],
)
def test_reshape_refuses(shape, target, copy_zeros, cause):
    with pytest.raises(OpError, match=cause):
        execute("reshape", np.ones(shape), target, copy_zeros=copy_zeros)


def test_named_sizes_are_followed():
    x = floats("N", "T", 12)
    assert infer("reshape", x, known([0, 0, -1, 4]), copy_zeros=True).shape == ("N", "T", 3, 4)
    assert infer("reshape", x, known([0, -1, 12]), copy_zeros=True).shape == ("N", "T", 12)
    assert infer("reshape", x, known([-1, 12])).shape == (None, 12)
    assert infer("reshape", x, TensorSpec((2,), "int64")).shape == (None, None)
    assert infer("flatten_2d", floats("N", 3, 4)).shape == ("N", 12)
    assert infer("expand_dims", x, known([1])).shape == ("N", 1, "T", 12)
    assert infer("tile", x, known([1, 2, 2])).shape == ("N", None, 24)


def test_known_sizes_give_the_contents_of_shape_of_and_size():
    assert infer("shape_of", floats("N", 3, 4), start=1).value.tolist() == [3, 4]
    assert infer("shape_of", floats("N", 3, 4)).value is None
    assert infer("size", floats(2, 3)).value == math.prod((2, 3))


@pytest.mark.parametrize(("op", "argument"), [("reshape", [4]), ("broadcast_to", [3, 2, 2])])
def test_a_result_is_the_callers_own(op, argument):
    x = np.ones((2, 2))
    y = execute(op, x, argument)
    y.flat[0] = 5
    assert x.sum() == 4 and y.sum() == y.size + 4
