"""Layers on CuPy arrays, on a GPU or on the host emulation."""

import numpy as np
from numpy.testing import assert_allclose

from opsreg import nn


def model():
    return nn.Sequential(
        nn.LeakyReLU(0.5, inplace=True),
        nn.ELU(inplace=True),
        nn.PReLU(shared_axes=(1,)),
        nn.PReLU(2),
    )


def test_parameters_follow_the_input_there_and_back(cupy, tmp_path):
    layers = model()
    for xp in (cupy, np, cupy):
        x, g = xp.asarray([[-2, 3]], "float32"), xp.ones((1, 2), "float32")
        y, dx = layers.forward(x), layers.backward(x, g)
        arrays = [y, dx, *layers.parameters.values(), *layers.gradients.values()]
        assert all(isinstance(array, xp.ndarray) for array in arrays)
        assert_allclose(y.tolist(), [[np.expm1(-1) / 16, 3]], rtol=1e-6)
        assert_allclose(dx.tolist(), [[np.exp(-1) / 32, 1]], rtol=1e-6)
        assert_allclose(layers.gradients["3.alpha"].tolist(), [np.expm1(-1) / 4, 0], rtol=1e-6)
    layers.save(tmp_path / "model.npz")
    assert isinstance(nn.load(tmp_path / "model.npz").parameters["3.alpha"], np.ndarray)


def test_in_place_leaky_relu_knows_a_negative_that_underflowed(cupy):
    layer = nn.LeakyReLU(0.125, inplace=True)
    x = layer.forward(cupy.asarray(np.float32([-1e-45, -0.0])))
    assert layer.backward(x, cupy.ones_like(x)).tolist() == [0.125, 1]
