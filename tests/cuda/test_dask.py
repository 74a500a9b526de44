"""Dask arrays of CuPy chunks, on a GPU or on the host emulation."""

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg import OpError, execute


def test_cupy_chunks_stay_on_their_device(cupy):
    x = np.random.default_rng(0).normal(size=(6, 4))
    chunked = da.from_array(cupy.asarray(x), (4, 3))
    lazy = [
        execute("softmax", execute("multiply", chunked, 2)),
        execute("prelu_bp", chunked, cupy.ones((2, 2)), chunked)[1],
    ]
    assert all(isinstance(array._meta, cupy.ndarray) for array in lazy)
    y, dalpha = dask.compute(*lazy, scheduler="synchronous")
    assert_allclose(y.get(), np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True))
    assert_allclose(dalpha.get(), (np.minimum(x, 0) ** 2).sum(0).reshape(2, 2))
    with pytest.raises(OpError, match="one device"):
        execute("prelu", chunked, np.ones(4))
