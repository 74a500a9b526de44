"""Definitions run on Dask arrays across the axes that they do not reduce."""

import dask.array as da
import numpy as np
import pytest

import opsreg
from opsreg import execute, ops

X, G = np.random.default_rng(0).standard_normal((2, 6, 6, 4))


def test_two_outputs_and_their_gradient(registry):
    @opsreg.define(registry=registry)
    def scaled(x, gain):
        size = ops.reduce_norm2(x, axes=1) * x.shape[1] ** -0.5
        return x / size[:, None] * gain, size

    x, gain = da.from_array(X, (2, 3, 3)), np.arange(4.0)
    y, size = scaled(x, gain)
    assert (y.chunks, size.chunks) == (((2, 2, 2), (6,), (3, 1)), ((2, 2, 2), (3, 1)))
    expected = np.sqrt((X * X).mean(1))
    np.testing.assert_allclose(size.compute(), expected)
    np.testing.assert_allclose(y.compute(), X / expected[:, None] * gain)
    lazy, whole = (execute("scaled_bp", a, gain, G, G[0], registry=registry) for a in (x, X))
    for actual, each in zip(lazy, whole, strict=True):
        np.testing.assert_allclose(actual.compute(), each)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[0],
        lambda x: x * np.arange(len(x), dtype=float)[:, None, None],
        lambda x: x - ops.reduce_mean(x),
        lambda x: x + x[::-1],
        lambda x: x + ops.reduce_sum(x, axes=1),
    ],
)
def test_what_reaches_across_chunks_is_refused(registry, function):
    op = opsreg.define(function, name="f", registry=registry)
    with pytest.raises(opsreg.OpError, match="cannot run on Dask"):
        op(da.from_array(X, 2))
