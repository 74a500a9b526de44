import numpy as np
import pytest

from opsreg import OpError, execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run
from tests.sample_data import (
    INTEGERS,
    SPECIALS,
    assert_identical,
    awkward_integers,
    broadcastable_shapes,
    random_array,
    wrapped,
)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_any_distance(dtype):
    x, width = awkward_integers(dtype), np.iinfo(dtype).bits
    y = np.concatenate([x, np.array([width - 1, width, width + 1], dtype)])
    distances = [n if 0 <= n < width else 64 for n in y.tolist()]
    for op, shift in {"shift_bits": int.__lshift__, "rshift_bits": int.__rshift__}.items():
        expected = [[shift(a, n) for n in distances] for a in x.tolist()]
        assert_identical(execute(op, x[:, None], y), wrapped(expected, dtype))


def test_an_unknown_direction_is_refused():
    x = np.ones(2, "u1")
    with pytest.raises(OpError, match="one of 'LEFT', 'RIGHT'"):
        run(one_node("BitShift", x, x, direction="UP"), x, x)


def test_long_integers_compare_exactly():
    x, y = np.array([2**62 + 1, -1]), np.array([2**62, 2**64 - 1], "u8")
    assert execute("greater", x, y).tolist() == [True, False]
    assert execute("not_equals", x, y).tolist() == [True, True]


def test_strings_compare_and_select():
    x, y = np.array(["a", "b"], object), np.array("b", object)
    assert execute("equals", x, y).tolist() == [False, True]
    assert execute("select", [True, False], x, np.array("c", object)).tolist() == ["a", "c"]


def test_select_and_its_gradient_ignore_the_other_side():
    condition, x = np.array([True, False]), np.array([-0.0, np.nan])
    assert_identical(execute("select", condition, x, np.array(2.0)), np.array([-0.0, 2.0]))
    dx, dy = execute("select_bp", condition, x, np.array(2.0), np.array([np.inf, 3.0]))
    assert (dx.tolist(), dy.tolist()) == ([np.inf, 0], 3)


def test_narrow_floats_are_classified():
    x = execute("cast", np.array([1, np.nan, -np.inf]), dtype="float8_e5m2", saturate=False)
    assert execute("isnan", x).tolist() == [False, True, False]
    assert execute("isinf", x).tolist() == [False, False, True]


@pytest.mark.parametrize("negative", [0, 1])
@pytest.mark.parametrize("positive", [0, 1])
def test_isinf_against_onnxruntime(negative, positive):
    x = np.array(SPECIALS, "f4")
    assert_matches_onnxruntime("IsInf", x, detect_negative=negative, detect_positive=positive)


@pytest.mark.parametrize("op_type", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
def test_special_values_compare_as_in_onnxruntime(op_type):
    x = np.array(SPECIALS, "f4")
    assert_matches_onnxruntime(op_type, x[:, None], x)


@pytest.mark.parametrize("seed", range(4))
def test_against_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    for op_types, dtypes in {
        ("Equal", "Less", "GreaterOrEqual"): ["float32", "int32", "int64"],
        ("And", "Or", "Xor"): ["bool"],
        ("BitwiseAnd", "BitwiseOr", "BitwiseXor"): INTEGERS,
    }.items():
        dtype = rng.choice(dtypes)
        x, y = (random_array(rng, shape, dtype) for shape in broadcastable_shapes(rng, 2))
        for op_type in op_types:
            assert_matches_onnxruntime(op_type, x, y, opset=int(rng.integers(18, 24)))
    shapes, dtype = broadcastable_shapes(rng, 3), rng.choice(["float32", "int64"])
    inputs = map(random_array, [rng] * 3, shapes, ["bool", dtype, dtype])
    assert_matches_onnxruntime("Where", *inputs, opset=int(rng.integers(9, 24)))
