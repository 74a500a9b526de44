from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from opsreg import OpError, execute
from opsreg.core.dtypes import NARROW_FLOATS, NARROW_INTEGERS
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.sample_data import (
    FLOATS,
    INTEGERS,
    assert_identical,
    awkward_integers,
    random_shape,
    wrapped,
)

SIGNED_NARROW = [name for name in NARROW_FLOATS.names if name != "float8_e8m0fnu"]


def cast(x, dtype, **attributes):
    return execute("cast", x, dtype=dtype, **attributes)


@pytest.mark.parametrize("dtype", SIGNED_NARROW)
def test_every_float16_becomes_what_ml_dtypes_makes_it(dtype):
    x = np.arange(2**16, dtype="u2").view("f2")
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        for saturate, source in ((False, x), (True, np.clip(x, -largest, largest))):
            expected = source.astype("f4").astype(dtype).astype("f4")
            actual = cast(cast(x, dtype, saturate=saturate), "float32")
            np.testing.assert_array_equal(actual, expected)
            assert_identical(actual[~np.isnan(x)], expected[~np.isnan(x)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *SIGNED_NARROW])
def test_a_number_beside_a_tie_is_rounded_once(dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    x = np.array([1 + step / 2 + 2**-40, 1 + step * 1.5 - 2**-40, 1 + step / 2, 1 + step * 1.5])
    expected = [1 + step, 1 + step, 1, 1 + 2 * step]
    assert cast(x, dtype).astype("f8").tolist() == expected
    assert (-cast(-x, dtype).astype("f8")).tolist() == expected


def test_a_long_integer_beside_a_tie_is_rounded_once():
    x = np.array([2**60 + 2**52 + 1, -(2**60) - 2**52 - 1, 2**60 + 2**52, 2**30 + 2**22 + 1])
    expected = [2**60 + 2**53, -(2**60) - 2**53, 2**60, 2**30 + 2**23]
    assert cast(x, "bfloat16").astype("f8").tolist() == expected


@pytest.mark.parametrize(
    ("round_mode", "expected"),
    [("up", [1, 2, 2, 0.5]), ("down", [1, 1, 1, 0.25]), ("nearest", [1, 1, 2, 0.25])],
)
def test_rounding_to_a_power_of_two(round_mode, expected):
    y = cast(np.array([1, 1.25, 1.5, 0.3], "f4"), "float8_e8m0fnu", round_mode=round_mode)
    assert y.astype("f8").tolist() == expected


def test_powers_of_two_out_of_range():
    x = np.array([0, 2.0**-128, 1.25 * 2.0**127, np.inf, np.nan], "f4")
    assert cast(x, "float8_e8m0fnu").view("u1").tolist() == [0, 0, 254, 254, 255]
    y = cast(x, "float8_e8m0fnu", saturate=False, round_mode="nearest")
    assert y.view("u1").tolist() == [255] * 5


@pytest.mark.parametrize(("opset", "expected"), [(21, np.nan), (24, 240)])
def test_infinity_saturates_in_fnuz_types_from_opset_24(opset, expected):
    x = np.array([np.inf, 1e9], "f4")
    (y,) = run(one_node("Cast", x, opset=opset, to=TensorProto.FLOAT8E4M3FNUZ), x)
    np.testing.assert_array_equal(y.astype("f4"), [expected, 240])


@pytest.mark.parametrize("source", [*FLOATS, "bfloat16"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_truncate_and_saturate(source, dtype):
    with np.errstate(over="ignore"):
        x = np.array([0.9, -0.9, -2.5, 300, 2**31, -(2**31), 2**32, 2**63, 2**64]).astype(source)
    x = np.concatenate([x, np.array([np.inf, -np.inf], source)])
    limits = np.iinfo(dtype if np.dtype(dtype).itemsize >= 4 else "int32")
    numbers = [int(min(max(value, limits.min), limits.max)) for value in x.astype("f8").tolist()]
    assert_identical(cast(x, dtype), wrapped(numbers, dtype))
    assert cast(np.array(np.nan, source), dtype) == 0


@pytest.mark.parametrize("dtype", NARROW_INTEGERS.names)
def test_sub_byte_integers_keep_low_bits(dtype):
    x, limits = awkward_integers("int64"), ml_dtypes.iinfo(dtype)
    count = int(limits.max) - int(limits.min) + 1
    expected = [(n - int(limits.min)) % count + int(limits.min) for n in x.tolist()]
    assert cast(cast(x, dtype), "int64").tolist() == expected


def test_strings_are_read_exactly():
    text = np.array(["+INF", "-inf", "nAn", "1e-5", "3.14"], object)
    assert_identical(cast(text, "float32"), np.array([np.inf, -np.inf, np.nan, 1e-5, 3.14], "f4"))
    text = np.array([["9007199254740993", "-100.5", "1E3"]], object)
    assert cast(text, "int64").tolist() == [[2**53 + 1, -100, 1000]]
    for word, dtype in (("Hello", "float32"), ("INF", "int32")):
        with pytest.raises(OpError, match=word):
            cast(np.array([word], object), dtype)


def test_strings_are_written_plainly():
    x = np.array([314.15927, 1, 1e-7, np.nan, -np.inf], "f4")
    assert cast(x, object).tolist() == ["314.15927", "1", "0.0000001", "NaN", "-INF"]
    assert cast(np.array(2**64 - 1, "u8"), object).item() == "18446744073709551615"
    assert Fraction(cast(np.array(0.1), object).item()) == Fraction(1, 10)


def test_bitcast():
    x = np.array([[1, -2], [0, np.inf]], "f4").T
    assert execute("bitcast", x, dtype="uint32").tolist() == [[127 << 23, 0], [3 << 30, 255 << 23]]
    y = execute("bitcast", np.array([-1, 7], "int4"), dtype="uint4")
    assert y.astype(int).tolist() == [15, 7]
    with pytest.raises(OpError, match="4 bits"):
        execute("bitcast", np.array([1], "int4"), dtype="int8")


@pytest.mark.parametrize("seed", range(20))
def test_against_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    source, target = rng.choice([*FLOATS, *INTEGERS, "bool"], 2)
    x = np.asarray(rng.uniform(0, 127, random_shape(rng))).astype(source)
    to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    assert_matches_onnxruntime("Cast", x, to=to, opset=int(rng.integers(7, 24)), rtol=0, atol=0)
