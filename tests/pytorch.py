"""Compares an op and its gradient with PyTorch, in float64."""

import numpy as np
import pytest

import opsreg


def functional():
    return pytest.importorskip("torch").nn.functional


def assert_matches_pytorch(op, peer, *inputs, kernel=None, **attributes):
    """`peer` takes the inputs as tensors. A shape stands for random data, and None is absent."""
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=x) if isinstance(x, tuple) else x for x in inputs]
    tensors = [x if x is None else torch.tensor(x, requires_grad=x.dtype == "f8") for x in arrays]
    expected = peer(*tensors)
    g = np.asarray(rng.normal(size=expected.shape))
    leaves = [x for x in tensors if x is not None and x.requires_grad]
    slopes = torch.autograd.grad(expected, leaves, torch.tensor(g))

    y = _as_tuple(opsreg.execute(op, *arrays, kernel=kernel, **attributes))[0]
    gradients = _as_tuple(opsreg.execute(f"{op}_bp", *arrays, g, kernel=kernel, **attributes))
    for ours, theirs in zip((y, *gradients), (expected.detach(), *slopes), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-10, atol=1e-11, strict=True)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
