"""Arithmetic and casts where CuPy's own answers differ from NumPy's without a word."""

import numpy as np
import pytest

import opsreg
from opsreg import OpError
from tests.sample_data import SPECIALS, awkward_integers

from .support import assert_close, upload


def assert_as_on_the_cpu(op, *arrays, rtol=0, **attributes):
    expected = opsreg.execute(op, *arrays, **attributes)
    actual = opsreg.execute(op, *map(upload, arrays), **attributes).get()
    assert actual.dtype == expected.dtype
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol)


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
@pytest.mark.parametrize("op", ["divide", "fmod", "floormod", "pow", "shift_bits", "rshift_bits"])
def test_integers_at_their_limits(op, dtype):
    x = awkward_integers(dtype)
    assert_as_on_the_cpu(op, x[x != 0][:, None], x[x != 0])


@pytest.mark.parametrize("op", ["fmod", "floormod", "pow", "less"])
def test_special_floats(op):
    x = np.array([*SPECIALS, 0.1], np.float32)
    assert_as_on_the_cpu(op, x[:, None], x, rtol=1e-6)


@pytest.mark.parametrize(
    "dtype", ["int8", "int32", "uint64", "bfloat16", "bool", "int4", "float8_e4m3fn"]
)
def test_casts_out_of_range(dtype):
    x = np.array([*SPECIALS, 1e30, -1e30, 300, 2**31, 1 + 2**-8 + 2**-40])
    assert_as_on_the_cpu("cast", x, dtype=dtype)


@pytest.mark.parametrize("op", ["gather", "gather_elements"])
def test_an_index_out_of_range_does_not_wrap(op):
    with pytest.raises(OpError, match="indices"):
        opsreg.execute(op, upload(np.ones(3, np.float32)), upload(np.array([1, 3])))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("argmax", {"axis": -1}),
        ("argmin", {"axis": -1}),
        ("hardmax", {}),
        ("global_max_pool_bp", {}),
    ],
)
def test_the_first_of_several_nans_wins(op, attributes):
    x = np.float32([[[1, 2, 3, 4, 5, 6, np.nan, 8, 9, 1, np.nan, 2]]])
    upstream = [np.ones((1, 1, 1), np.float32)] * op.endswith("_bp")
    assert_as_on_the_cpu(op, x, *upstream, **attributes)


def test_a_gradient_passes_straight_through_quantization():
    x, scale = np.float32([[-9, -0.3, 0.7, 6.3, 6.4]]), np.float32([[0.05, 0.1]])
    arrays, options = (x, scale, np.int8([[0, 3]]), None, None, x), {"block_size": 3}
    on_gpu = opsreg.execute("_fake_quantize_bp", *map(upload, arrays), **options)
    assert_close(on_gpu, opsreg.execute("_fake_quantize_bp", *arrays, **options))
