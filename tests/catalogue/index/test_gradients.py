"""The gradients of the ops that pick, place and scan elements, against PyTorch's in float64."""

import itertools

import numpy as np
import pytest

from opsreg import OpError, execute
from tests.moving import draws, ints
from tests.pytorch import assert_matches_pytorch

PYTORCH_NAMES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
FLAGS = list(itertools.product([False, True], repeat=2))


def _scatter(x, indices, updates, axis, reduction):
    if reduction == "none":
        # One slice at a time: given repeats at once, PyTorch lets overwritten updates have slopes.
        for index, update in zip(indices.split(1, axis), updates.split(1, axis), strict=True):
            x = x.scatter(axis, index, update)
        return x
    return x.scatter_reduce(axis, indices, updates, PYTORCH_NAMES[reduction])


@pytest.mark.parametrize("reduction", ["none", *PYTORCH_NAMES])
def test_scatters_with_repeated_indices_ties_and_zeros(reduction):
    for draw in draws():
        x = draw.array(draw.shape(least=1), "float64", spread=2)
        axis, shape = draw.axis(x.ndim), [draw.between(1, size) for size in x.shape]
        shape[axis] = draw.between(1, 7)
        indices = draw.indices(x.shape[axis], shape)
        assert_matches_pytorch(
            "scatter_elements",
            lambda x, i, u, axis=axis: _scatter(x, i % x.shape[axis], u, axis, reduction),
            x,
            indices,
            draw.array(shape, "float64", spread=2),
            axis=axis,
            reduction=reduction,
        )

        def by_rows(x, i, u):
            rows = (i % len(x)).reshape(-1, *[1] * (x.ndim - 1)).expand(u.shape)
            return _scatter(x, rows, u, 0, reduction)

        updates = draw.array([6, *x.shape[1:]], "float64", spread=2)
        rows = draw.indices(len(x), [6, 1])
        assert_matches_pytorch("scatter_nd_update", by_rows, x, rows, updates, reduction=reduction)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_top_k(axis, largest):
    def peer(x, k):
        return x.topk(3, axis, largest).values

    assert_matches_pytorch("top_k", peer, (4, 5, 6), ints(3), axis=axis, largest=largest)


def test_compress():
    keep = np.array([True, False, True])
    assert_matches_pytorch("compress", lambda x, c: x[:, :3][:, c], (2, 4), keep, axis=-1)
    assert_matches_pytorch("compress", lambda x, c: x.ravel()[:3][c], (2, 2), keep)
    with pytest.raises(OpError, match="g: expected a slice for each true condition"):
        execute("compress_bp", np.ones(3), keep, np.ones(3))


def test_reverse_sequence():
    def peer(x, lengths):
        rows = [[*reversed(range(n)), *range(n, 4)] for n in lengths]
        return x[[[0], [1], [2]], rows]

    lengths = ints([4, 0, 3])
    assert_matches_pytorch("reverse_sequence", peer, (3, 4, 2), lengths, time_axis=1, batch_axis=0)


def test_one_hot_sums_the_gradient_for_each_of_its_two_values():
    g = np.array([[1.0, 2, 4], [8, 16, 32], [64, 128, 256]])
    dindices, dvalues = execute("one_hot_bp", [1, -1, 7], 3, np.zeros(2), g)
    assert dvalues.tolist() == [511 - 34, 34] and not dindices.any()


def test_one_hot_does_not_round_an_index_to_the_dtype_of_its_values():
    g = np.eye(1, 4000, 2049, np.float16)
    assert execute("one_hot_bp", [2049], 4000, np.zeros(2, np.float16), g)[1].tolist() == [0, 1]


def test_fill():
    assert_matches_pytorch("fill", lambda shape, value: value.expand(2, 3), ints([2, 3]), (1,))


@pytest.mark.parametrize(("exclusive", "reverse"), FLAGS)
def test_cumprod_with_any_number_of_zeros(exclusive, reverse):
    def peer(x, _):
        x = x.flip(1) if reverse else x
        if exclusive:
            x = x.roll(1, 1).index_fill(1, x.new_zeros(1).long(), 1)
        return x.cumprod(1).flip(1) if reverse else x.cumprod(1)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 7, 3)) * (rng.random((8, 7, 3)) < 0.8)
    assert_matches_pytorch("cumprod", peer, x, None, axis=1, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("spread", [1, 500])
def test_logcumsumexp(axis, spread):
    x = np.random.default_rng(0).normal(size=(9, 21)) * spread
    assert_matches_pytorch("logcumsumexp", lambda x: x.logcumsumexp(axis), x, axis=axis)


@pytest.mark.parametrize("wild", [np.inf, -np.inf, np.nan])
def test_an_upstream_gradient_of_zero_gives_zero(wild):
    x, g = np.array([2, 3, wild, 5]), np.array([1.0, 1, 0, 0])
    assert execute("cumprod_bp", x, None, g).tolist() == [4, 2, 0, 0]
    share = 1 / (1 + np.e)
    np.testing.assert_allclose(execute("logcumsumexp_bp", x, g), [1 + share, 1 - share, 0, 0])
    for reduction in PYTORCH_NAMES:
        gradients = execute("scatter_elements_bp", x, [2, 3], x[1:3], g, reduction=reduction)
        assert [each.tolist() for each in gradients] == [[1, 1, 0, 0], [0, 0]]


def test_a_masked_start_does_not_spoil_the_gradient_of_logcumsumexp():
    x, g = np.array([-np.inf, -np.inf, 1, -np.inf]), np.array([0.0, 0, 2, 3])
    assert execute("logcumsumexp_bp", x, g).tolist() == [0, 0, 5, 0]
