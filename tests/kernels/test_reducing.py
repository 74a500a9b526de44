"""The fusing compiler's reductions, on sizes and layouts that reach each kind of tiling."""

from functools import partial

import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
import numpy as np
import pytest

import opsreg
from opsreg import execute, ops
from tests.catalogue import oracles

LAYOUTS = {
    "dense": lambda x: x,
    "fortran": lambda x: x.copy(order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    "gapped": lambda x: np.repeat(x, 2, -1)[..., ::2] if x.ndim else x,
}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "kernel"),
    [
        ((37, 30, 45), "float32", "dense", "cpu"),
        ((5, 6, 7), "float32", "gapped", "portable"),
        ((5, 6, 7), "float16", "dense", "portable"),
        pytest.param((3, 70001), "float32", "dense", "cpu", marks=SLOW),
        pytest.param((70001, 10), "float32", "dense", "cpu", marks=SLOW),
        pytest.param((1100, 1030), "float32", "dense", "cpu", marks=SLOW),
        pytest.param((9, 10, 33, 35), "float32", "fortran", "cpu", marks=SLOW),
        pytest.param((50, 6, 300), "float64", "reversed", "cpu", marks=SLOW),
        pytest.param((40, 1, 15, 70), "float16", "gapped", "cpu", marks=SLOW),
        pytest.param((300, 130), "bfloat16", "dense", "cpu", marks=SLOW),
    ],
)
def test_against_numpy(shape, dtype, layout, kernel):
    for call in oracles.calls(np.random.default_rng(shape), shape):
        oracles.assert_matches(partial(execute, kernel=kernel), call, dtype, LAYOUTS[layout])


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_the_bits_do_not_depend_on_threads(axes, restore_threads):
    x = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    results = []
    for count in (1, 3):
        opsreg.set_num_threads(count)
        results.append(execute("layer_norm_bp", x, x[0], x[1], x[::-1], axes=axes))
    for one, several in zip(*results, strict=True):
        np.testing.assert_array_equal(one, several)


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
class TestRange:
    def test_terms_are_widened_before_they_are_added(self, kernel):
        x = np.float32([3e38, 3e38, 1, -3e38, -3e38] * 8)
        assert execute("reduce_sum", x[[0, 1, 3, 4]], kernel=kernel) == 0
        assert execute("reduce_sum", np.float32([1e8, 1, -1e8] * 16), kernel=kernel) == 16
        assert execute("reduce_norm2", np.float32([3e30, 4e30]), kernel=kernel) == np.float32(5e30)
        assert execute("reduce_norm2", [3 * 2.0**900, 4 * 2.0**900], kernel=kernel) == 5 * 2.0**900

    @pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float16", 6e4)])
    def test_a_users_mean_square_does_not_overflow(self, kernel, registry, dtype, size):
        @opsreg.define(registry=registry)
        def unit(x):
            return x / ops.sqrt(ops.reduce_mean(x * x, axes=-1) + 1e-12)[..., None]

        x = np.array([[size, -size] * 3, [0] * 6], dtype)
        np.testing.assert_allclose(unit(x, kernel=kernel), [[1, -1] * 3, [0] * 6], rtol=2e-7)

    def test_a_maximum_is_nan_if_any_term_is(self, kernel):
        x = np.zeros((70, 70), np.float32)
        np.fill_diagonal(x, np.nan)
        for op in ("reduce_max", "reduce_min", "reduce_logsumexp"):
            for axes in (0, 1):
                assert np.isnan(execute(op, x, axes=axes, kernel=kernel)).all()

    @pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
    def test_integers_are_exact(self, kernel, dtype):
        limits = np.iinfo(dtype)
        x = np.random.default_rng(0).integers(limits.min, limits.max, (41, 50), dtype, True)
        for axis in (0, 1):
            run = partial(execute, axes=axis, kernel=kernel)
            np.testing.assert_array_equal(run("reduce_sum", x), x.sum(axis, dtype), strict=True)
            np.testing.assert_array_equal(run("reduce_max", x), x.max(axis), strict=True)
        totals = x.astype(object).sum(1)
        means = [abs(total) // 50 * (1 if total > 0 else -1) for total in totals]
        assert run("reduce_mean", x).tolist() == means

    def test_an_upstream_zero_gives_zero(self, kernel, registry):
        @opsreg.define(registry=registry)
        def root(x):
            return ops.select(x > 0, ops.sqrt(x), x)

        run = partial(execute, kernel=kernel, registry=registry)
        assert run("root_bp", [-9.0, 16.0], [1.0, 1.0]).tolist() == [1, 0.125]
        x = np.array([[-np.inf, -np.inf], [np.nan, np.inf], [1, 1]])
        for op in (op for op in opsreg.list_ops() if op.name.startswith("reduce_") and op.gradient):
            if op.family == "reductions":
                assert not run(op.gradient, x, [0.0, 0.0, 1.0], axes=1)[:2].any(), op.name


def test_an_upstream_zero_gives_zero_in_every_formula():
    x = np.array([0, 1, -1, np.inf, -np.inf, np.nan], np.float32)
    for op in opsreg.list_ops():
        if (
            op.formula
            and op.gradient
            and not op.align
            and not any(a.required for a in op.attributes)
        ):
            inputs = [x if "float32" in part.dtypes else x > 0 for part in op.inputs]
            zeros = [np.zeros_like(x)] * len(op.differentiable)
            assert not np.any(execute(op.gradient, *inputs, *zeros)), op.name


def test_outputs_may_be_the_inputs():
    x, g = np.random.default_rng(0).standard_normal((2, 300, 70), np.float32)
    gain = x[0].copy()
    expected = execute("layer_norm_bp", x, gain, gain, g, axes=0)
    outs = (x, np.empty_like(gain), np.empty_like(gain))
    execute("layer_norm_bp", x, gain, gain, g, axes=0, out=outs)
    for out, each in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(out, each)


def test_inputs_that_never_meet_may_differ_in_size(registry):
    @opsreg.define(registry=registry)
    def apart(x, a, b):
        centred = x - ops.reduce_mean(x, keepdims=True)
        return centred * a, ops.reduce_sum(centred + b, axes=0)

    x, a, b = np.arange(3.0)[None], np.arange(4.0)[:, None], np.arange(5.0)[:, None]
    for kernel in ("portable", "cpu"):
        products, sums = apart(x, a, b, kernel=kernel)
        np.testing.assert_array_equal(products, (x - 1) * a)
        np.testing.assert_array_equal(sums, (x - 1 + b).sum(0))
