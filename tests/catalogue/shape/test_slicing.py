import numpy as np
import pytest

from opsreg import OpError, execute, infer
from tests.moving import draws, floats, ints, known
from tests.onnx.support import one_node, run

INT64 = np.iinfo(np.int64)


def test_concat_and_split_match_onnxruntime():
    for draw in draws():
        shape, opset = draw.shape(), draw.choice(7, 11, 13, 18)
        axis = draw.axis(len(shape), opset >= 11)
        sizes = draw.rng.integers(0, 4, draw.between(1, 3)).tolist()
        shape[axis] = sum(sizes)
        x = draw.array(shape, "float32", "int64", object)
        draw.compare("Concat", *np.split(x, np.cumsum(sizes)[:-1], axis), opset=opset, axis=axis)
        options = {"opset": opset, "axis": axis, "outputs": len(sizes)}
        if opset < 13:
            draw.compare("Split", x, split=sizes, **options)
        else:
            draw.compare("Split", x, ints(sizes), **options)
        shape[axis] = 3 * len(sizes) - (opset >= 18)
        count = len(sizes) if opset >= 18 else None
        draw.compare("Split", draw.array(shape, "float32"), num_outputs=count, **options)


def test_only_opset_18_splits_unevenly():
    x = np.arange(5.0)
    parts = run(one_node("Split", x, opset=18, outputs=4, num_outputs=4), x)
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3], [4], []]
    with pytest.raises(OpError, match="a divisor of 5"):
        run(one_node("Split", x, opset=13, outputs=2), x)


def test_slice_matches_onnxruntime():
    for draw in draws():
        x, opset = draw.anything(draw.shape()), draw.choice(7, 10, 13, 13)
        axes = draw.axes(x.ndim, opset >= 11)
        starts = [draw.choice(INT64.min, INT64.max, *range(-6, 7)) for _ in axes]
        ends = [draw.choice(INT64.min, INT64.min, 99, 99, 99, *range(-6, 7)) for _ in axes]
        steps = ints([draw.choice(1, 1, 2, 3, -1, -1, -2, 50) for _ in axes])
        if opset < 10:
            draw.compare("Slice", x, opset=opset, starts=starts, ends=ends, axes=axes)
        else:
            optional = draw.choice(None, ints(axes)), draw.choice(None, steps, steps)
            draw.compare("Slice", x, ints(starts), ints(ends), *optional, opset=opset)


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (-9, -9, -1, [0]),  # the start is clamped to the first element, unlike in Python
        (2, INT64.max, -1, []),  # the end is clamped to the last; ONNX Runtime gives [2, 1, 0]
        (1, INT64.max, INT64.max, [1]),
        (INT64.max, INT64.min, INT64.min, [3]),
    ],
)
def test_slice_clamps_as_specified(start, end, step, expected):
    assert execute("strided_slice", np.arange(4), [start], [end], [step]).tolist() == expected


def test_pad_matches_onnxruntime():
    for draw in draws():
        mode = draw.choice("constant", "reflect", "edge", "wrap")
        opset = 19 if mode == "wrap" else draw.choice(7, 11, 18)
        x = draw.array([size + 2 for size in draw.shape(max_rank=3)], "float32")
        axes = draw.axes(x.ndim) if opset >= 18 else range(x.ndim)
        # ONNX Runtime reflects only once, so these stay below the size that cropping leaves.
        pads = [draw.between(-(x.shape[a] > 4), min(x.shape[a] - 1, 2)) for a in [*axes, *axes]]
        if opset < 11:
            draw.compare("Pad", x, opset=opset, mode=mode, pads=pads, value=1.5)
        else:
            rest = [draw.choice(None, np.float32(1.5)), *[ints(axes)] * (opset >= 18)]
            draw.compare("Pad", x, ints(pads), *rest, opset=opset, mode=mode)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_wider_than_the_array_match_numpy(mode):
    for draw in draws():
        x = draw.array(draw.shape(max_rank=3, least=1))
        pads = draw.rng.integers(0, 12, (x.ndim, 2))
        np.testing.assert_array_equal(execute("pad", x, pads, mode=mode), np.pad(x, pads, mode))


def test_pad_crops_before_it_adds():
    x = np.array([1, 2, 3])
    assert execute("pad", x, [-1, 3], mode="wrap").tolist() == [2, 3, 2, 3, 2]
    assert execute("pad", x, [-5, 4], 7).tolist() == [7, 7]
    with pytest.raises(OpError, match="an element for mode 'edge' to repeat"):
        execute("pad", x, [-3, 1], mode="edge")


def test_strings_are_padded_with_empty_ones():
    assert execute("pad", np.array(["a"], object), [1, 1]).tolist() == ["", "a", ""]


def test_center_crop_pad_matches_onnxruntime():
    for draw in draws():
        x = draw.array(draw.shape(least=1), "float32")
        axes = draw.axes(x.ndim)
        draw.compare("CenterCropPad", x, draw.rng.integers(1, 7, len(axes)), axes=axes)


def test_named_sizes_are_followed():
    assert infer("concat", floats("N", 2), floats(None, 3), axis=1).shape == ("N", 5)
    assert infer("concat", floats("N", 2), floats(3, 2)).shape == (None, 2)
    ends = known([INT64.max, 3, 3])
    assert infer("strided_slice", floats("N", "T", 8), known([0, 0, 1]), ends).shape == (
        "N",
        None,
        2,
    )
    assert infer("pad", floats("N", "T", 8), known([0, 1, 1, 0, 0, 2])).shape == ("N", None, 11)
