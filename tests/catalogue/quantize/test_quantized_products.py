import numpy as np
import pytest
from opsreg.kernels.portable.nn import windows
from opsreg.kernels.portable.quantize import quantized_products

from opsreg import OpError, execute, get_op
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.sample_calls import calls
from tests.sample_data import assert_identical, random_array

BYTES = ["uint8", "int8"]


@pytest.mark.parametrize("seed", range(12))
def test_matmul_integer_equals_that_of_int64(seed):
    rng = np.random.default_rng(seed)
    inner, (x_dtype, y_dtype) = rng.choice([0, 5, 300, 1100]), rng.choice(BYTES, 2)
    x_shape = [(inner,), (3, inner), (2, 3, inner)][seed % 3]
    y_shape = [(inner,), (inner, 3), (4, 1, inner, 3), (inner, 1)][seed % 4]
    x, y = random_array(rng, x_shape, x_dtype), random_array(rng, y_shape, y_dtype)
    x_zero = random_array(rng, x_shape[-2:-1], x_dtype)
    y_zero = random_array(rng, y_shape[-1:] if y.ndim > 1 else (), y_dtype)
    rows = x_zero[:, None] if x_zero.ndim else x_zero
    expected = (x.astype("i8") - rows) @ (y.astype("i8") - y_zero)
    assert_identical(execute("matmul_integer", x, y, x_zero, y_zero), expected.astype("i4"))


@pytest.mark.parametrize("count", [258, 259, 1001, 40_001])
def test_sums_past_the_reach_of_float32_are_exact_and_wrap_in_int32(count):
    x = np.full(count, 255, "u1")
    expected = np.array(255 * 255 * count).astype("i4")
    assert execute("matmul_integer", x, x) == expected
    assert execute("conv_integer", x[None, :, None], x[None, :, None]) == expected


def test_quantized_matmul_rounds_ties_to_even_and_saturates():
    one, zero = np.float32(1), np.int8(0)
    x, y = np.array([[1], [3], [-127], [127]], "i1"), np.array([[5]], "i1")
    z = execute("quantized_matmul", x, one, zero, y, one, zero, np.float32(2), np.int8(1))
    assert z.ravel().tolist() == [3, 9, -128, 127]


def test_quantized_matmul_of_float8():
    x, zero = (execute("cast", a, dtype="float8_e4m3fn") for a in (np.array([1.5, 448]), 0.0))
    one = np.float32(1)
    z = execute("quantized_matmul", x, one, zero, x, one, zero, np.float32(1024), zero)
    assert z.astype("f4") == 192  # the nearest to (1.5**2 + 448**2) / 1024


def quantized(rng, shape, parameter_shape=()):
    """Scales are powers of two, so that no rounding is left open."""
    scale = np.asarray(2.0 ** rng.integers(-5, -3, parameter_shape), "f4")
    return random_array(rng, shape, "uint8"), scale, random_array(rng, parameter_shape, "uint8")


@pytest.mark.parametrize("seed", range(10))
def test_against_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    z = np.array(2, "f4"), np.array(120, "u1")
    rows, inner, columns = rng.integers(1, 9, 3)
    x = quantized(rng, (2, rows, inner))
    y = quantized(rng, (inner, columns), (columns,) if seed % 2 else ())
    assert_matches_onnxruntime("MatMulInteger", x[0], y[0], x[2], y[2])
    assert_matches_onnxruntime("QLinearMatMul", *x, *y, *z)

    rank, group = rng.integers(1, 4, 2).tolist()
    attributes = {"group": group, "strides": rng.integers(1, 3, rank).tolist()}
    if seed % 3:
        attributes["pads"] = rng.integers(0, 3, 2 * rank).tolist()
        attributes["dilations"] = rng.integers(1, 3, rank).tolist()
    else:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    x = quantized(rng, (2, 2 * group, *rng.integers(5, 8, rank)))
    w, scale, zero = quantized(rng, (3 * group, 2, *rng.integers(1, 4, rank)))
    scales = scale * 2 ** rng.integers(0, 2, len(w)).astype("f4")
    bias = rng.integers(-9999, 9999, len(w), "i4") if seed % 2 else None
    assert_matches_onnxruntime("ConvInteger", x[0], w, x[2], zero, **attributes)
    assert_matches_onnxruntime("QLinearConv", *x, w, scales, zero, *z, bias, **attributes)


def test_a_kernel_shape_unlike_the_weights_is_refused():
    x = np.ones((1, 1, 3), "u1")
    with pytest.raises(OpError, match="kernel_shape"):
        run(one_node("ConvInteger", x, x, kernel_shape=[2]), x, x)


@pytest.mark.parametrize(
    "op", ["matmul_integer", "quantized_matmul", "conv_integer", "quantized_conv"]
)
def test_cutting_the_work_into_pieces_changes_nothing(op, monkeypatch):
    samples = list(calls(get_op(op), "float32"))
    whole = [execute(op, *arrays, **attributes) for arrays, attributes in samples]
    monkeypatch.setitem(quantized_products._TILE, "numpy", 1)
    monkeypatch.setattr(windows, "_CPU_PIECE", 1)
    for (arrays, attributes), expected in zip(samples, whole, strict=True):
        np.testing.assert_array_equal(execute(op, *arrays, **attributes), expected, strict=True)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_low_bit_product_in_float16_is_the_rounded_one_of_float32(bits):
    rng = np.random.default_rng(0)
    x, scales = (rng.standard_normal(shape).astype(np.float16) for shape in ((3, 64), (5, 2)))
    codes = rng.integers(0, 256, (5, 2, 4 * bits), np.uint8)
    wide = execute("matmul_low_bit", np.float32(x), codes, np.float32(scales), bits=bits)
    y = execute("matmul_low_bit", x, codes, scales, bits=bits)
    np.testing.assert_allclose(y, wide.astype(np.float16), rtol=2e-3, strict=True)
