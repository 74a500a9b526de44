"""Products on cuBLAS, against NumPy's in 64 bits, and what they ask of the GPU."""

import threading

import numpy as np
import pytest

from opsreg import execute
from opsreg.core.dtypes import as_dtype

from .emulation import STATE, cublas
from .support import activity, assert_close, normal, upload

pytestmark = pytest.mark.usefixtures("many_kernels")
emulated = pytest.mark.skipif("not STATE.installed", reason="it looks into the emulation")

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def wide(x):
    return (x if isinstance(x, np.ndarray) else x.get()).astype(np.float64)


def codes(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape).astype(dtype)


def factors_of(function):
    """The dtypes that cuBLAS is given, in the emulation."""
    cublas.FACTORS.clear()
    function()
    return set(cublas.FACTORS)


IN_PLACE = {
    "matrices": lambda x, y: (x[0, 0], y[0, 0]),
    "transposed": lambda x, y: (x[0, 0].T, y[0, 0].T),
    "with gaps": lambda x, y: (x[0, 0, 1:4, 1:], y[0, 0, :5, 3:]),
    "stacks": lambda x, y: (x, y.swapaxes(2, 3)),
    "one matrix on the right": lambda x, y: (x, y[0, 0]),
    "one matrix on the left": lambda x, y: (x[0, 0], y),
    "shared heads": lambda x, y: (x, y[:, :1]),
    "interleaved heads": lambda x, y: (x[0].swapaxes(0, 1), y[0].transpose(1, 2, 0)),
    "a stepped vector": lambda x, y: (x[0, 0, :, 0], y),
    "a vector on the right": lambda x, y: (x, y[0, 0, :, 0]),
    "vectors": lambda x, y: (x[0, 0, 0], y[0, 0, :, 1]),
    "an outer product": lambda x, y: (x[..., :1], y[..., :1, :]),
}
COPIED = {
    "stepped": lambda x, y: (x[..., ::2, ::2], y[..., ::2, ::2]),
    "backwards": lambda x, y: (x[::-1, ::-1], y[..., ::-1, :]),
    "batches that do not merge": lambda x, y: (x.swapaxes(0, 1), y[:, ::-1].swapaxes(0, 1)),
    "crossed batches": lambda x, y: (x[:, :1, :1], y[:1, :, :, :1]),
    "nothing to sum": lambda x, y: (x[..., :0], y[..., :0, :]),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*IN_PLACE, *COPIED])
def test_views_are_multiplied_in_their_own_dtype(name, dtype):
    whole, views = [normal((4, 5, 6, 6), dtype, seed) for seed in (0, 1)], IN_PLACE | COPIED
    (a, b), (x, y) = views[name](*whole), views[name](*map(upload, whole))
    expected = np.asarray(-1.5 * (wide(a) @ wide(b))).astype(a.dtype)
    assert_close(execute("matmul", x, y, alpha=-1.5), expected)
    if STATE.installed and name in IN_PLACE:
        assert activity(lambda: execute("matmul", x, y)) == (1, False)
        assert factors_of(lambda: execute("matmul", x, y)) == {dtype}


def test_a_product_is_added_to_out_before_it_is_rounded():
    x, y, z = np.float16([[256, 1]]), np.float16([[256], [1]]), upload(np.float16([[-32768]]))
    execute("matmul", upload(x), upload(y), beta=2, out=z)
    assert z.tolist() == [[1]]


def test_an_alpha_of_zero_keeps_nan():
    x = upload(np.float32([[np.nan], [1]]))
    np.testing.assert_array_equal(execute("matmul", x, x[1:], alpha=0).get(), [[np.nan], [0]])


def test_sizes_past_an_int_are_cut_up(cupy, monkeypatch):
    monkeypatch.setattr("opsreg.kernels.cuda.blas.LARGEST", 4)
    a, b = normal((5, 7, 9)), normal((9, 6))
    cublas.FACTORS.clear()
    assert_close(execute("matmul", upload(a), upload(b)), (wide(a) @ wide(b)).astype("f4"))
    assert not STATE.installed or len(cublas.FACTORS) >= 16


@emulated
def test_a_product_runs_on_the_arrays_device_and_the_threads_stream(cupy):
    with cupy.cuda.Device(1):
        x, stream = cupy.asarray(np.eye(2)), cupy.cuda.Stream()

    def multiply():
        with cupy.cuda.Device(1), stream:
            execute("matmul", x, x)

    execute("matmul", x, x)
    assert STATE.launches[-1] == ("cuBLAS", 1, 0)
    (thread := threading.Thread(target=multiply)).start()
    thread.join()
    assert STATE.launches[-1] == ("cuBLAS", 1, stream.ptr)


@pytest.mark.parametrize("equation", ["bij,bkj->bik", "bij,bkl->ik", "bij,bkj,bkl->il"])
def test_einsum_rounds_once(equation):
    xs = [normal((2, 3, 4), "float16", seed) for seed in range(equation.count(",") + 1)]
    expected = np.einsum(equation, *map(wide, xs)).astype("float16")
    assert_close(execute("einsum", *map(upload, xs), equation=equation), expected)


@pytest.mark.parametrize(
    ("x", "y", "x_zero", "y_zero"),
    [
        (((8, 12), "i1"), ((12, 4), "i1"), None, None),
        (((2, 3, 7), "u1"), ((7, 5), "i1"), (), None),
        (((3, 1), "i1"), ((2, 1, 1), "u1"), None, None),
        (((5, 1, 3, 600), "u1"), ((4, 600, 6), "u1"), (3,), (4, 1, 6)),
    ],
)
@pytest.mark.parametrize("layout", ["dense", "offset", "fortran"])
def test_integer_products_are_exact(x, y, x_zero, y_zero, layout):
    x, y = codes(*x), codes(*y, seed=1)
    zeros = [z if z is None else codes(z, of.dtype, 2) for z, of in ((x_zero, x), (y_zero, y))]
    a, b = (0 if z is None else z.astype(int) for z in zeros)
    expected = (x.astype(int) - np.reshape(a, (-1, 1))) @ (y.astype(int) - b)
    arrays = [upload(each, layout) for each in (x, y, *zeros)]
    assert_close(execute("matmul_integer", *arrays), expected.astype(np.int32))
    assert not STATE.installed or factors_of(lambda: execute("matmul_integer", *arrays)) == {"int8"}


@pytest.mark.parametrize(("rows", "length"), [(1, 64), (3, 64), (2, 59), (9, 64)])
@pytest.mark.parametrize(("bits", "dtype"), [(2, "float32"), (4, "float16"), (8, "bfloat16")])
def test_low_bit_products(rows, length, bits, dtype):
    x, scales = normal((rows, length), dtype), normal((5, 2), dtype, 1)
    packed, zeros = codes((5, 2, 4 * bits), "u1"), codes((5, 2), "u1") >> 8 - bits
    digits = np.unpackbits(packed, axis=2, bitorder="little").reshape(5, 2, 32, bits)
    weights = (digits @ 2 ** np.arange(bits) - zeros[..., None]) * wide(scales)[..., None]
    expected = wide(x) @ weights.reshape(5, 64)[:, :length].T
    arrays = list(map(upload, (x, packed, scales, zeros)))
    assert_close(execute("matmul_low_bit", *arrays, bits=bits), expected.astype(as_dtype(dtype)))
    if STATE.installed:
        launches = 1 if rows <= 3 and length == 64 else 2 if dtype == "float32" else 3
        assert activity(lambda: execute("matmul_low_bit", *arrays, bits=bits)) == (launches, False)


INT8 = {"at": 3, "bt": 3, "ct": 10, "compute": 72, "ta": 1}


@emulated
@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"lda": 3}, "leading dimension"),
        ({"tb": 1, "n": 5}, "leading dimension"),
        ({"ldc": 0}, "leading dimension"),
        ({"m": -1}, "negative size"),
        ({"k": 2**31}, "too large"),
        ({"ldb": 2**31}, "too large"),
        ({"ldb": 4000}, "illegal address"),
        ({"offset": 2}, "misaligned"),
        ({"bt": 2}, "these types"),
        ({"ct": 2}, "these types"),
        ({"at": 1, "bt": 1, "ct": 1}, "these types"),
        ({"at": 2, "bt": 2, "ct": 2, "mode": 0}, "16 bits"),
        ({"mode": 3}, "TF32"),
        ({"count": 2, "stride": 15}, "Cs overlap"),
        (INT8 | {"at": 8, "bt": 8}, "these types"),
        (INT8 | {"ct": 3}, "these types"),
        (INT8 | {"lda": 6}, "multiples of 4"),
        (INT8 | {"k": 3}, "multiples of 4"),
        (INT8 | {"m": 3}, "multiples of 4"),
        (INT8 | {"offset": 1}, "multiples of 4"),
        (INT8 | {"ta": 0}, "transposed"),
    ],
)
def test_the_stand_in_refuses_what_cublas_would(changes, refusal, cupy):
    a, b, c = (cupy.zeros(64, "f4") for _ in range(3))
    scalar = np.zeros(1)

    def call(mode=16, offset=0, count=1, stride=16, compute=68, **given):
        x = dict.fromkeys(["m", "n", "k", "lda", "ldb", "ldc"], 4)
        x |= dict.fromkeys(["ta", "tb", "at", "bt", "ct"], 0) | given
        cublas.setMathMode(handle := cublas.create(), mode)
        cublas.gemmStridedBatchedEx(
            *(handle, x["ta"], x["tb"], x["m"], x["n"], x["k"], scalar.ctypes.data),
            *(a.data.ptr + offset, x["at"], x["lda"], 0, b.data.ptr, x["bt"], x["ldb"], 0),
            *(scalar.ctypes.data, c.data.ptr, x["ct"], x["ldc"], stride, count, compute, -1),
        )

    call(count=2)
    call(**INT8)
    with pytest.raises((cublas.CUBLASError, OverflowError), match=refusal):
        call(**changes)
