"""Compares every output of an op, and the gradient through all of them, with PyTorch's autograd."""

import tracemalloc

import numpy as np
import pytest

import opsreg
from opsreg.core.opdef import as_tuple


def torch():
    return pytest.importorskip("torch")


def assert_matches_autograd(op, peer, *inputs, dtype="float64", kernel="portable", **attributes):
    """`peer` takes float64 tensors. A shape stands for random data, and None is absent."""
    rng, t = np.random.default_rng(0), torch()
    arrays = [rng.normal(size=x) if isinstance(x, tuple) else x for x in inputs]
    arrays = [x.astype(dtype) if _is_float(x) else x for x in arrays]
    tensors = [
        t.tensor(x.astype(float), requires_grad=True) if _is_float(x) else _tensor(x)
        for x in arrays
    ]
    expected = as_tuple(peer(*tensors))
    upstream = [np.asarray(rng.normal(size=y.shape)).astype(dtype) for y in expected]
    loss = sum((y * t.tensor(g)).sum() for y, g in zip(expected, upstream, strict=True))
    leaves = [x for x in tensors if x is not None and x.requires_grad]
    slopes = t.autograd.grad(loss, leaves, materialize_grads=True)

    results = as_tuple(opsreg.execute(op, *arrays, kernel=kernel, **attributes))
    back = opsreg.get_op(f"{op}_bp")
    named = dict(zip([part.name for part in back.inputs[-back.upstream :]], upstream, strict=False))
    gradients = as_tuple(opsreg.execute(back, *arrays, kernel=kernel, **named, **attributes))
    # A boolean mask has a gradient too, of zeros.
    given = zip(back.input_slots(len(arrays) + back.upstream), arrays, strict=False)
    sources = [x for part, x in given if x is not None and "float32" in part.dtypes]
    assert not any(d.any() for d, x in zip(gradients, sources, strict=True) if not _is_float(x))
    gradients = [d for d, x in zip(gradients, sources, strict=True) if _is_float(x)]
    tolerance = 1e-10 if dtype == "float64" else 1e-5
    for ours, theirs in zip((*results, *gradients), (*expected, *slopes), strict=True):
        exact = theirs.detach().numpy()
        assert (ours.shape, ours.dtype) == (exact.shape, dtype)
        size = np.abs(exact[np.isfinite(exact)]).max(initial=1)
        np.testing.assert_allclose(ours, exact, rtol=0, atol=tolerance * size, equal_nan=False)


def _is_float(x):
    return x is not None and x.dtype.kind == "f"


def _tensor(x):
    return None if x is None else torch().tensor(x)


def assert_keeps_the_memory_bound(op, *arrays, **attributes):
    """For the op, and for its gradient with ones upstream."""
    results = _within_bound(op, arrays, {}, attributes)
    back = opsreg.get_op(f"{op}_bp")
    names = [part.name for part in back.inputs[-back.upstream :]]
    _within_bound(
        back, arrays, dict(zip(names, map(np.ones_like, results), strict=False)), attributes
    )


def _within_bound(op, arrays, named, attributes):
    tracemalloc.start()
    try:
        results = as_tuple(opsreg.execute(op, *arrays, **named, **attributes))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    operands = sum(x.nbytes for x in (*arrays, *named.values(), *results) if x is not None)
    assert peak <= 4 * operands + 2**26
    return results


def seeds(quick, every):
    """Parameters of which the later ones are for the slow suite."""
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, every))]
