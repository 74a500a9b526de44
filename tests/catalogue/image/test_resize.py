import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import OpError, TensorSpec, execute, infer
from tests.draws import Draw
from tests.onnx.support import assert_matches_onnxruntime, one_node, run

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@pytest.mark.parametrize("seed", range(60))
def test_interpolation_matches_onnxruntime(seed):
    draw = Draw(seed)
    x = draw.normal(2, 2, *draw.integers(2, 9, 2))
    mode, coordinates = draw.one_of("linear", "cubic"), draw.one_of(*COORDINATES)
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
    roi = scales = sizes = None
    if coordinates == "tf_crop_and_resize":
        roi = np.concatenate([draw.uniform(-0.2, 0.4, 2), draw.uniform(0.6, 1.2, 2)])
        options["extrapolation_value"] = 7.0
    else:
        options["antialias"] = draw.flag()
    # Every length changes: ONNX Runtime may copy an axis that keeps its length, whatever its scale.
    if draw.flag():
        scales = np.float32([draw.uniform(*draw.one_of((0.5, 1), (1.5, 3))) for _ in range(2)])
    else:
        sizes = np.array([draw.one_of(*{*range(1, 14)} - {n}) for n in x.shape[2:]])
        if not options.get("antialias"):
            options["keep_aspect_ratio_policy"] = draw.one_of("not_larger", "not_smaller", None)
    if mode == "cubic":
        options |= {"cubic_coeff_a": draw.one_of(-0.5, -0.75), "exclude_outside": draw.flag()}
    assert_matches_onnxruntime("Resize", x, roi, scales, sizes, opset=19, atol=2e-5, **options)


@pytest.mark.parametrize("seed", range(30))
def test_nearest_matches_onnxruntime(seed):
    draw = Draw(seed)
    x = draw.normal(*draw.integers(4, 7, draw.integers(1, 4)))
    # Powers of two, since ONNX Runtime's float32 coordinates miss other ties.
    scales = np.float32([draw.one_of(0.25, 0.5, 2, 4) for _ in x.shape])
    opset = draw.one_of(11, 13, 18)
    older = ["tf_half_pixel_for_nn"] if opset == 11 else []
    assert_matches_onnxruntime(
        "Resize",
        *(x, np.float32([]), scales),
        opset=opset,
        nearest_mode=draw.one_of(*ROUNDINGS),
        coordinate_transformation_mode=draw.one_of(
            "half_pixel", "pytorch_half_pixel", "asymmetric", *older
        ),
    )


@pytest.mark.parametrize("seed", range(15))
def test_old_opsets_match_onnxruntime(seed):
    draw = Draw(seed)
    x, mode = draw.normal(1, 2, *draw.integers(3, 8, 2)), draw.one_of("nearest", "linear")
    up, down = (np.float32([1, 1, *draw.uniform(*limits, 2)]) for limits in [(1.4, 3), (0.4, 0.9)])
    assert_matches_onnxruntime("Upsample", x, opset=7, mode=mode, scales=up.tolist(), atol=1e-5)
    assert_matches_onnxruntime("Upsample", x, up, opset=9, mode=mode, atol=1e-5)
    assert_matches_onnxruntime("Resize", x, draw.one_of(up, down), opset=10, mode=mode, atol=1e-5)


def test_upsample_1_scales_height_and_width():
    x = np.float32([[[[1, 2], [3, 4]]]])
    (y,) = run(one_node("Upsample", x, opset=1, height_scale=1.0, width_scale=2.0), x)
    assert_array_equal(y[0, 0], [[1, 1, 2, 2], [3, 3, 4, 4]])


@pytest.mark.parametrize(("n", "m"), [(14, 6), (20, 6), (7, 41), (26, 22)])
def test_ties_are_exact(n, m):
    x, i = np.arange(n), np.arange(m)
    doubled = (2 * i + 1) * n
    assert_array_equal(
        execute("resize", x, [m], nearest_mode="round_prefer_ceil"), doubled // (2 * m)
    )
    assert_array_equal(execute("resize", x, [m]), (doubled - 1) // (2 * m))


def test_a_scale_means_the_fraction_that_it_rounds_from():
    options = {"coordinates": "asymmetric", "nearest_mode": "floor"}
    for scale, expected in ((0.7, [0, 1, 2, 4, 5, 7, 8]), (0.6, [0, 1, 3, 5, 6, 8])):
        y = execute("resize", np.arange(10), scales=np.float32([scale]), **options)
        assert_array_equal(y, expected)


def test_an_axis_that_keeps_its_length_is_still_scaled_and_cropped():
    x = np.float32([0, 1, 2])
    options = {"mode": "linear", "coordinates": "asymmetric", "antialias": True}
    assert_allclose(execute("resize", x, scales=[1.25], **options), [0, 0.8, 1.6])
    y = execute("resize", x, [3], roi=[0, 0.5], mode="linear", coordinates="tf_crop_and_resize")
    assert_allclose(y, [0, 0.5, 1])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_infinity_reaches_only_outputs_that_weigh_it(mode):
    x = np.float32([1, np.inf, 3])
    y = execute("resize", x, [5], mode=mode, coordinates="align_corners")
    assert_array_equal(y, [1, np.inf, np.inf, np.inf, 3])


def test_integers_round_and_saturate():
    y = execute("resize", np.uint8([0, 5]), [4], mode="linear", coordinates="align_corners")
    assert_array_equal(y, [0, 2, 3, 5])
    y = execute(
        "resize", np.uint8([0, 0, 255, 255]), [7], mode="cubic", coordinates="align_corners"
    )
    assert_array_equal(y, [0, 0, 0, 128, 255, 255, 255])


def test_nearest_moves_strings_and_large_integers_unchanged():
    assert execute("resize", np.array(["a", "bc"], object), [4]).tolist() == ["a", "a", "bc", "bc"]
    assert execute("resize", np.array([2**62 + 1]), [2]).tolist() == [2**62 + 1] * 2


def test_a_long_antialiasing_filter_keeps_a_constant():
    y = execute("resize", np.full((200_000, 2), 0.1, "f4"), [1, 2], mode="linear", antialias=True)
    assert_allclose(y, 0.1, rtol=2e-7)


def test_shape_rule_keeps_names():
    scales = TensorSpec((3,), "float32", value=np.float32([1, 2, 2]))
    assert infer("resize", TensorSpec(("N", "H", 4), "float32"), scales=scales).shape == (
        "N",
        None,
        8,
    )


def test_an_empty_axis_cannot_grow():
    with pytest.raises(OpError, match="target_valid"):
        execute("resize", np.zeros(0), [2])
