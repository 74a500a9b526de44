"""The matrix product and the bias."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opsreg import OpError, execute
from tests.onnx.support import assert_matches_onnxruntime, one_node, run, without_shapes
from tests.pytorch import assert_matches_pytorch

SHAPES = pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((4,), (4,)),
    ],
)


def integers(shape, dtype):
    return np.random.default_rng(0).integers(0, 9, shape).astype(dtype)


@SHAPES
def test_matmul_matches_pytorch_under_every_flag(shapes):
    def flipped(shape, flag):
        return (*shape[:-2], *shape[:-3:-1]) if flag else shape

    for flags in itertools.product([False, True], repeat=3):

        def peer(x, y, flags=flags):
            x, y = (
                t.mT if flag and t.ndim > 1 else t for t, flag in zip((x, y), flags, strict=False)
            )
            return -1.5 * ((x @ y).mT if flags[2] and min(x.ndim, y.ndim) > 1 else x @ y)

        inputs = map(flipped, shapes, flags)
        assert_matches_pytorch("matmul", peer, *inputs, i_args=flags, alpha=-1.5)


@SHAPES
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint64"])
def test_matmul_matches_onnxruntime(shapes, dtype):
    assert_matches_onnxruntime("MatMul", *(integers(shape, dtype) for shape in shapes))


@pytest.mark.parametrize("seed", range(16))
def test_gemm_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.integers(1, 6, 3)
    flip_a, flip_b = rng.integers(0, 2, 2).tolist()
    opset = int(rng.choice([7, 9, 11, 13]))
    addends = [(), (n,), (m, 1), (m, n), None][: 4 + (opset >= 11)]
    shapes = [
        (k, m) if flip_a else (m, k),
        (n, k) if flip_b else (k, n),
        addends[rng.integers(len(addends))],
    ]
    inputs = [rng.normal(size=shape).astype("f4") for shape in shapes if shape is not None]
    alpha, beta = rng.choice([1, 1, 0, -0.7], 2).tolist()
    options = {"transA": flip_a, "transB": flip_b, "alpha": alpha, "beta": beta}
    assert_matches_onnxruntime("Gemm", *inputs, opset=opset, **options)


def gemm(*inputs, dtype, **attributes):
    arrays = [np.array(each, dtype) for each in inputs]
    (y,) = run(without_shapes(one_node("Gemm", *arrays, **attributes)), *arrays)
    assert y.dtype == dtype
    return y.tolist()


def test_gemm_rounds_once_and_keeps_integers_exact():
    assert gemm([[300]], [[300]], [-60000], dtype="f2") == [[30000]]
    assert gemm([[2**60 + 1]], [[1]], [1], dtype="i8", alpha=2.0, beta=3.0) == [[2**61 + 5]]
    assert gemm([[3]], [[1]], [1], dtype="i4", alpha=0.5, beta=0.5) == [[2]]
    assert gemm([[3]], [[1]], [1], dtype="u4", beta=-1.0) == [[2]]


def test_gemm_does_not_read_c_when_beta_is_0():
    assert gemm([[2]], [[3]], [np.nan], dtype="f4", beta=0.0) == [[6]]


def test_gemms_c_cannot_enlarge_the_result():
    with pytest.raises(OpError, match="broadcasts to"):
        gemm([[2]], [[3]], [1, 2], dtype="f4")


def test_beta_scales_what_out_held_and_needs_it():
    out = np.array([[10.0]])
    assert execute("matmul", [[2.0]], [[3.0]], t_args=[2, 0.5], out=out) == 17
    out[...] = np.nan
    assert execute("matmul", [[2.0]], [[3.0]], out=out) == 6
    with pytest.raises(OpError, match="beta"):
        execute("matmul", [[2.0]], [[3.0]], beta=1)


def test_out_may_be_a_strided_view_or_an_input():
    x, buffer = np.array([[1.0, 2], [3, 4]]), np.zeros((2, 3))
    execute("matmul", x, np.ones((2, 1)), out=buffer[:, 1:2])
    assert_array_equal(buffer, [[0, 3, 0], [0, 7, 0]])
    execute("matmul", x, x, out=x)
    assert_array_equal(x, [[7, 10], [15, 22]])


def test_empty_products():
    assert execute("matmul", np.ones((0, 1)), np.ones((1, 0))).shape == (0, 0)
    assert_array_equal(execute("matmul", np.ones((1, 2, 0)), np.ones((0, 1))), [[[0], [0]]])


def test_dtypes_promote_and_integers_have_their_own_op():
    assert execute("matmul", np.ones(4096, "f2"), np.ones(4096, "f2")) == 4096
    assert execute("matmul", np.ones(2, "f2"), np.ones(2, "f8")).dtype == "f8"
    assert execute("biasadd", np.ones(2, "f8"), np.ones(2, "f2")).dtype == "f8"
    with pytest.raises(OpError, match="int32"):
        execute("matmul", np.ones(2, "i4"), np.ones(2, "f8"))
    assert execute("wrapping_matmul", np.array([16, 1], "u1"), np.array([16, 3], "u1")) == 3


def test_biasadd_matches_pytorch():
    assert_matches_pytorch("biasadd", lambda x, bias: x + bias, (2, 3, 3), (3,))
    assert_matches_pytorch("biasadd", lambda x, b: x + b[:, None], (2, 3, 3), (3,), b_args=[True])
