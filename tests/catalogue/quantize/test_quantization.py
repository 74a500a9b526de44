import numpy as np
import pytest
from onnx import TensorProto

from opsreg import OpError, execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.sample_data import assert_identical, random_array, random_shape


def random_granularity(rng, shape):
    """The shape of a scale, and the attributes that go with it."""
    axis, block_size = int(rng.integers(-len(shape), len(shape))), int(rng.integers(1, 4))
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // block_size)
    return [
        ((), {}),
        ((shape[axis],), {"axis": axis}),
        (tuple(blocks), {"axis": axis, "block_size": block_size}),
    ][rng.integers(3)]


@pytest.mark.parametrize("seed", range(20))
def test_against_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(size + 1 for size in random_shape(rng, (2, 5)))
    dtype = rng.choice(["int8", "uint8", "int16", "uint16"])
    scale_shape, attributes = random_granularity(rng, shape)
    scale = np.asarray(rng.uniform(0.01, 0.2, scale_shape), "f4")
    zero_point = random_array(rng, scale_shape, dtype) if seed % 4 else None
    x, codes = random_array(rng, shape, "float32"), random_array(rng, shape, dtype)
    assert_matches_onnxruntime("QuantizeLinear", x, scale, zero_point, **attributes)
    assert_matches_onnxruntime("DequantizeLinear", codes, scale, zero_point, **attributes)
    assert_matches_onnxruntime("DynamicQuantizeLinear", x + np.float32(seed - 10), outputs=3)


def test_ties_round_to_even_before_the_zero_point_is_added():
    x = np.array([0.5, 1.5, 2.5, -0.5, np.inf, -np.inf, 3e38], "f4")
    y = execute("quantize_linear", x, np.float32(1), np.int8(1))
    assert_identical(y, np.array([1, 3, 3, 1, 127, -128, 127], "i1"))


def test_the_division_has_the_precision_asked_for():
    x, scale = np.array([2049], "f4"), np.array(1, "f2")
    options = {"opset": 23, "output_dtype": TensorProto.INT16}
    assert run(one_node("QuantizeLinear", x, scale, **options), x, scale)[0] == 2048
    model = one_node("QuantizeLinear", x, scale, precision=TensorProto.FLOAT, **options)
    assert run(model, x, scale)[0] == 2049


def test_codes_are_subtracted_without_wrapping():
    y = execute("dequantize_linear", np.array([0, 65535], "u2"), np.float16(0.5), np.uint16(65534))
    assert_identical(y, np.array([-32768, 0.5], "f2"))


@pytest.mark.parametrize(
    ("x", "codes", "scale", "zero_point"),
    [([0, 0], [0, 0], 1, 0), ([], [], 1, 0), ([-255 * 2.0**120, 0], [0, 255], 2.0**120, 255)],
)
def test_dynamic_quantization_of_unusual_ranges(x, codes, scale, zero_point):
    results = execute("dynamic_quantize_linear", np.array(x, "f4"))
    assert [result.tolist() for result in results] == [codes, scale, zero_point]


def test_a_span_past_the_largest_float_has_a_finite_scale():
    codes, scale, _ = execute("dynamic_quantize_linear", np.array([-2e38, 3e38], "f4"))
    assert codes.tolist() == [0, 255]
    assert float(scale) == pytest.approx(5e38 / 255)


def test_fake_quantization_refuses_reversed_bounds_in_its_own_name():
    with pytest.raises(OpError, match=r"^fake_quantize: low, high: expected bounds with low <"):
        execute("fake_quantize", np.ones(3), 2.0, 1.0)
