"""What may stand for an array."""

import numpy as np
import pytest

import opsreg
from opsreg import Input, Output, TensorSpec, execute
from tests.helpers import assert_same, refused


def received(value, *dtypes):
    """What the kernel of an op that allows these dtypes is given."""
    registry = opsreg.Registry()
    parts = {"inputs": [Input("x", dtypes)], "outputs": [Output("y", dtypes)]}
    opsreg.declare("mine", kernel=lambda x: x, registry=registry, **parts)
    return execute("mine", value, registry=registry)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int32", "uint8"])
@pytest.mark.parametrize("value", [[1, 2], 3, [], range(3), [[1], [2]]])
def test_python_numbers_take_an_allowed_dtype(value, dtype):
    assert_same(received(value, dtype), np.array(value, dtype))


@pytest.mark.parametrize(
    ("value", "dtype"), [([300], "uint8"), ([0.5], "int32"), ([True], "float32")]
)
def test_python_numbers_are_not_forced_into_a_dtype(value, dtype):
    with refused("x: expected a dtype among", dtype):
        received(value, dtype)


def test_a_python_scalar_follows_the_array_beside_it():
    x = np.float16([-4])
    assert_same(execute("prelu_broadcast", x, 0.5), np.float16([-2]))
    assert_same(execute("prelu_broadcast", x, np.float64(0.5)), np.float64([-2]))


@pytest.mark.parametrize("dtype", ["int32", "bool", "complex64", "U3", "object"])
def test_a_wrong_dtype_is_shown_beside_the_allowed_ones(dtype):
    with refused("elu: x: expected", "float16, bfloat16, float32, float64", str(np.dtype(dtype))):
        execute("elu", np.ones(2, dtype))


@pytest.mark.parametrize("dtype", [None, "U4", ">U4", np.dtypes.StringDType()])
def test_strings_become_objects(dtype):
    words = ["één", ""]
    y = received(words if dtype is None else np.array(words, dtype), "object")
    assert_same(y, np.array(words, object))
    assert {type(word) for word in y} == {str}


def test_a_string_keeps_a_trailing_nul():
    assert received(["a\0"], "object").tolist() == ["a\0"]


@pytest.mark.parametrize(
    "value", [[[1], [2, 3]], {"a": 1}, {1}, iter([1]), [1, None], ["a", 1], TensorSpec((), "int8")]
)
def test_what_is_no_array_is_refused(value):
    with refused("mine: x: expected an array"):
        received(value, "float64", "object")


def test_a_mask_is_not_dropped_in_silence():
    with refused("masked"):
        execute("relu", np.ma.array([1.0, 2.0], mask=[True, False]))


def test_a_memory_map(tmp_path):
    x = np.memmap(tmp_path / "x", "float32", "w+", shape=2)
    x[:] = -1, 2
    assert execute("relu", x, out=x) is x
    assert x.tolist() == [0, 2]
