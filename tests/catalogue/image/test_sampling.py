import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import execute
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime


@pytest.mark.parametrize("seed", range(40))
def test_grid_sample_matches_onnxruntime(seed):
    draw = Draw(seed)
    opset, mode = draw.one_of(16, 20, 22), draw.one_of("linear", "nearest", "cubic")
    spatial = 2 if opset == 16 or mode == "cubic" else draw.one_of(2, 3)
    assert_matches_onnxruntime(
        "GridSample",
        draw.normal(2, 3, *draw.integers(2, 6, spatial)),
        draw.uniform(-1, 1, 2, *draw.integers(1, 4, spatial), spatial) * draw.one_of(1.2, 4),
        opset=opset,
        mode=f"bi{mode}" if opset == 16 and mode != "nearest" else mode,
        padding_mode=draw.one_of("zeros", "border", "reflection"),
        align_corners=draw.flag(),
        atol=2e-5,
    )


@pytest.mark.parametrize("seed", range(8))
def test_affine_grid_matches_onnxruntime(seed):
    draw = Draw(seed)
    spatial = draw.one_of(2, 3)
    theta, size = draw.normal(2, spatial, spatial + 1), [2, 1, *draw.integers(2, 5, spatial)]
    assert_matches_onnxruntime("AffineGrid", theta, np.array(size), align_corners=draw.flag())


@pytest.mark.parametrize("seed", range(20))
def test_deform_conv_matches_onnxruntime(seed):
    draw = Draw(seed)
    groups, offset_groups = draw.one_of(1, 2, 3), draw.one_of(1, 2, 3)
    lengths, kernel, pads = draw.integers(5, 8, 2), draw.integers(1, 3, 2), draw.integers(0, 2, 4)
    strides, dilations = draw.integers(1, 3, 2), draw.integers(1, 2, 2)
    output = [
        len(
            range(
                0, lengths[i] + pads[i] + pads[2 + i] - (kernel[i] - 1) * dilations[i], strides[i]
            )
        )
        for i in range(2)
    ]
    taps = offset_groups * math.prod(kernel)
    assert_matches_onnxruntime(
        "DeformConv",
        draw.normal(2, 6, *lengths),
        draw.normal(6, 6 // groups, *kernel),
        2 * draw.normal(2, 2 * taps, *output),
        draw.maybe(draw.normal(6)),
        draw.maybe(draw.normal(2, taps, *output)),
        opset=draw.one_of(19, 22),
        group=groups,
        offset_group=offset_groups,
        strides=strides,
        dilations=dilations,
        pads=pads,
        atol=2e-5,
    )


def test_deform_conv_in_three_dimensions_follows_whole_offsets():
    x = Draw(0).normal(1, 1, 3, 4, 5)
    offsets = np.broadcast_to(np.float32([1, 0, 2]).reshape(1, 3, 1, 1, 1), (1, 3, 3, 4, 5))
    expected = np.zeros_like(x)
    expected[..., :-1, :, :-2] = x[..., 1:, :, 2:]
    assert_array_equal(execute("deform_conv", x, np.ones((1,) * 5, "f4"), offsets), expected)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_the_identity_grid_returns_the_image(mode, align_corners):
    x = Draw(0).normal(1, 2, 3, 1, 4).astype(np.float64)
    grid = execute("affine_grid", np.eye(3, 4)[None], x.shape, align_corners=align_corners)
    y = execute("grid_sample", x, grid, mode=mode, align_corners=align_corners)
    assert_allclose(y, x, atol=1e-14)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize(("padding", "far"), [("zeros", [0, 0, 0]), ("border", [1, 4, 4])])
def test_far_and_nan_coordinates(mode, padding, far):
    grid = np.float32([-np.inf, 1e30, np.inf, np.nan]).reshape(1, 4, 1)
    y = execute("grid_sample", np.float32([[[1, 2, 4]]]), grid, mode=mode, padding=padding)
    assert_array_equal(y.ravel(), [*far, np.nan])


def test_zero_padding_does_not_read_an_infinite_edge():
    assert execute("grid_sample", np.float32([[[np.inf, 1]]]), np.float32([[[-3]]])).item() == 0


def test_nearest_rounds_ties_to_even():
    x, grid = np.float32([[[10, 11, 12, 13]]]), np.float32([[[-0.5], [0], [0.5]]])
    assert_array_equal(execute("grid_sample", x, grid, mode="nearest").ravel(), [10, 12, 12])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_flat_integer_image_stays_flat(mode):
    x, grid = np.full((1, 1, 4, 4), 201, np.uint8), Draw(0).uniform(-1, 1, 1, 30, 30, 2)
    assert_array_equal(execute("grid_sample", x, grid, mode=mode, padding="border"), 201)
