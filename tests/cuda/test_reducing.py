"""Fused reductions on the GPU: their values against NumPy, and how many launches they take."""

import numpy as np
import pytest

import opsreg
from tests.catalogue import oracles

from .support import activity, assert_matches_cpu, normal, upload


def on_gpu(name, *inputs, **attributes):
    results = opsreg.execute(name, *map(upload, inputs), kernel="cuda", **attributes)
    return tuple(y.get() for y in results) if isinstance(results, tuple) else results.get()


@pytest.mark.parametrize(("shape", "dtype"), [((5, 6, 40), "float32"), ((7, 10), "float16")])
def test_against_numpy(shape, dtype):
    for call in oracles.calls(np.random.default_rng(shape), shape):
        if dtype == "float32" or not call[0].startswith("reduce"):
            oracles.assert_matches(on_gpu, call, dtype)


@pytest.mark.parametrize(("shape", "axes"), [((2, 140_000), (1,)), ((9000, 5), (0,))])
def test_few_long_lines_are_shared_between_blocks(shape, axes):
    x, g, gain = normal(shape), normal(shape, seed=1), normal(shape[1:], seed=2)
    assert_matches_cpu("reduce_max", x, axes=axes)
    assert_matches_cpu("layer_norm_bp", x, gain, gain, g, axes=axes, slack=4)


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_integers(dtype):
    x = np.random.default_rng(0).integers(-100, 100, (9, 70)).astype(dtype)
    for op in ("reduce_mean", "reduce_min", "reduce_norm1"):
        assert_matches_cpu(op, x, axes=(1,))


IMAGES, CHANNELS, ROWS, ROW = (4, 8, 6, 6), (8,), (2100, 16), (16,)
LABELS = np.arange(2100) % 16


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("layer_norm", [ROWS, ROW, ROW], {}),
        ("rms_norm", [ROWS, ROW], {}),
        ("lp_normalize", [ROWS], {}),
        ("mean_variance_norm", [IMAGES], {"axes": (0, 2, 3)}),
        ("group_norm", [IMAGES, CHANNELS, CHANNELS], {"groups": 2}),
        ("instance_norm", [IMAGES, CHANNELS, CHANNELS], {}),
        ("batch_norm_training", [IMAGES, CHANNELS, CHANNELS], {}),
        ("batch_norm_training", [(9000, 8), CHANNELS, CHANNELS], {}),
        ("softmax_cross_entropy", [ROWS, LABELS], {"ignore_index": 3}),
        ("nll_loss", [ROWS, LABELS], {}),
    ],
)
def test_a_norm_a_loss_or_its_gradient_is_at_most_four_launches(op, inputs, attributes):
    arrays = [upload(normal(x) if isinstance(x, tuple) else x) for x in inputs]
    y = opsreg.execute(op, *arrays, **attributes)
    g = y[0] if isinstance(y, tuple) else y
    for name, given in [(op, arrays), (f"{op}_bp", [*arrays, g])]:
        launches, waited = activity(lambda n=name, a=given: opsreg.execute(n, *a, **attributes))
        assert 1 <= launches <= 4, name
        assert waited == any(x is LABELS for x in inputs), name
