import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, execute
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime


def regions(draw, count):
    first = draw.uniform(-3, 9, count, 2)
    return np.hstack([first, first + draw.uniform(0.1, 9, count, 2)])


@pytest.mark.parametrize("seed", range(25))
def test_roi_align_matches_onnxruntime(seed):
    draw = Draw(seed)
    opset = draw.one_of(10, 16)
    coordinates = draw.one_of("half_pixel", "output_half_pixel")
    assert_matches_onnxruntime(
        "RoiAlign",
        draw.normal(2, 3, *draw.integers(1, 9, 2)),
        regions(draw, 5),
        np.array(draw.integers(0, 1, 5)),
        opset=opset,
        mode=draw.one_of("avg", "max"),
        output_height=draw.integers(1, 4),
        output_width=draw.integers(1, 4),
        sampling_ratio=draw.integers(0, 2),
        spatial_scale=draw.one_of(1.0, 0.5, 0.3),
        coordinate_transformation_mode=None if opset == 10 else coordinates,
        atol=1e-5,
    )


@pytest.mark.parametrize("seed", range(10))
def test_max_roi_pool_matches_onnxruntime(seed):
    draw = Draw(seed)
    assert_matches_onnxruntime(
        "MaxRoiPool",
        draw.normal(2, 3, *draw.integers(1, 9, 2)),
        np.column_stack([np.float32(draw.integers(0, 1, 5)), regions(draw, 5)]),
        pooled_shape=draw.integers(1, 4, 2),
        spatial_scale=draw.one_of(1.0, 0.5),
    )


@pytest.mark.parametrize("seed", range(20))
def test_non_max_suppression_matches_onnxruntime(seed):
    draw = Draw(seed)
    count = draw.integers(1, draw.one_of(30, 400))
    assert_matches_onnxruntime(
        "NonMaxSuppression",
        draw.uniform(0, 1, 2, count, 4),
        np.round(draw.normal(2, 3, count), 1),
        draw.one_of(None, np.array([4]), np.array(50), np.array([2**63 - 1])),
        draw.maybe(draw.uniform(0, 0.6, 1)),
        draw.maybe(draw.normal(1)),
        opset=draw.one_of(10, 11),
        center_point_box=draw.flag(),
    )


def test_a_score_equal_to_the_threshold_stays_and_nan_goes():
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]])
    selected = execute(
        "non_max_suppression", boxes, np.float32([[[np.nan, 0.5, 0.4]]]), 9, 0.5, 0.5
    )
    assert_array_equal(selected, [[0, 0, 1]])


def test_bins_never_reach_past_their_region():
    x = np.arange(70, dtype=np.float32).reshape(1, 1, 1, 70)
    for last in range(64):
        y = execute("max_roi_pool", x, np.float32([[0, 0, 0, last, 0]]), output_size=(1, 7))
        assert y.max() == last


def test_many_regions_of_a_ramp_give_their_centres():
    x = np.broadcast_to(np.arange(32, dtype=np.float32), (1, 64, 32, 32))
    left = Draw(0).uniform(1, 20, 150)
    rois = np.column_stack([left, left, left + 7, left + 7])
    y = execute("roi_align", x, rois, np.zeros(150, int), output_size=(7, 7), sampling_ratio=2)
    assert_allclose(y[:, 5, 3], left[:, None] + np.arange(7), rtol=1e-5)


@pytest.mark.parametrize(
    ("roi", "index", "message"),
    [
        ([0, 0, 1, 1], 1, "from 0 to 0"),
        ([0, 0, 1, 1], -1, "from 0 to 0"),
        ([0, 0, np.nan, 1], 0, "finite"),
        ([0, 0, 1e9, 1e9], 0, "at most 16777216 samples"),
    ],
)
def test_bad_regions_are_refused(roi, index, message):
    with pytest.raises(OpError, match=message):
        execute("roi_align", np.ones((1, 1, 2, 2)), np.float32([roi]), [index])


def test_no_regions_and_no_boxes():
    assert execute("roi_align", np.ones((1, 2, 3, 3)), np.ones((0, 4)), np.arange(0)).shape[0] == 0
    assert execute("max_roi_pool", np.ones((1, 2, 3, 3)), np.ones((0, 5))).shape == (0, 2, 1, 1)
    assert execute("non_max_suppression", np.ones((1, 0, 4)), np.ones((1, 2, 0))).shape == (0, 3)
