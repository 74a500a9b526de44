"""Trigonometry, powers, rounding, casts and integers in formulas, against NumPy and Python."""

import itertools

import numpy as np
import pytest

import opsreg
from opsreg import execute, ops
from opsreg import formula as f

KERNELS = pytest.mark.parametrize("kernel", ["portable", "cpu"])
SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, np.inf, -np.inf, np.nan, 1e-40, 3e38]


def assert_within_ulps(actual, exact, ulps):
    with np.errstate(all="ignore"):
        expected = exact.astype(actual.dtype)
        is_same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
        is_near = (abs(actual - exact) <= ulps * np.spacing(abs(expected))) & (expected != 0)
    assert (is_same | is_near | (np.isnan(actual) & np.isnan(expected))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "asin", "acos", "atan"])
def test_trigonometry_over_the_whole_range(name, dtype):
    random = np.random.default_rng(0)
    sizes = np.concatenate([np.geomspace(1e-38, 3e38, 5000), np.arange(1, 50000) * (np.pi / 2)])
    x = np.concatenate([SPECIAL, sizes, -sizes, random.uniform(-1, 1, 9999)]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name.replace("a", "arc", name.startswith("a")))(x.astype(np.longdouble))
    assert_within_ulps(execute(name, x, kernel="cpu"), exact, 3)


@pytest.mark.parametrize(
    ("name", "peer"), [("pow", np.power), ("fmod", np.fmod), ("floormod", np.remainder)]
)
def test_pairs_of_special_and_ordinary_values(name, peer):
    ordinary = np.random.default_rng(0).uniform(-9, 9, 100)
    x, y = np.float32(list(itertools.product([*SPECIAL, *ordinary], repeat=2))).T
    with np.errstate(all="ignore"):
        exact = peer(x.astype(np.longdouble), y.astype(np.longdouble))
    assert_within_ulps(execute(name, x, y, kernel="cpu"), exact, 1)


@KERNELS
def test_snake_and_its_gradient(kernel, registry):
    @opsreg.elementwise(registry=registry)
    def snake(x, alpha):
        return x + f.sin(alpha * x) ** 2 / alpha

    x, alpha = np.linspace(-4, 4, 50)[:, None], np.array([0.5, 2])
    np.testing.assert_allclose(snake(x, alpha, kernel=kernel), x + np.sin(alpha * x) ** 2 / alpha)
    dx, _ = execute("snake_bp", x, alpha, np.ones((50, 2)), registry=registry, kernel=kernel)
    np.testing.assert_allclose(dx[:, 0], (1 + np.sin(2 * alpha * x)).sum(1))


@KERNELS
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_integer_division_is_pythons(kernel, dtype, registry):
    both = opsreg.elementwise(
        lambda x, y: (x // y, x % y), name="both", dtypes=dtype, registry=registry
    )
    limits = np.iinfo(dtype)
    values = [n for n in (limits.min, -7, -1, 0, 1, 2, 7, limits.max) if n >= limits.min]
    x, y = np.array(list(itertools.product(values, repeat=2)), dtype).T
    expected = [divmod(a, b) if b else (0, 0) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    wrapped = np.array([[n % 2**64 for n in pair] for pair in expected], np.uint64).astype(dtype)
    np.testing.assert_array_equal(np.transpose(both(x, y, kernel=kernel)), wrapped, strict=True)


@KERNELS
def test_casts_decide_the_outputs_dtypes(kernel, registry):
    @opsreg.elementwise(registry=registry, outputs=["code", "is_clipped", "error"])
    def coded(x, scale=0.5):
        code = f.cast(f.clip(f.rint(x / scale), -128, 127), "int8")
        return code, f.cast(abs(x / scale) > 127, bool), x - code * scale

    code, is_clipped, error = coded(np.float32([0.75, -1.125, 100]), kernel=kernel)
    np.testing.assert_array_equal(code, np.int8([2, -2, 127]), strict=True)
    np.testing.assert_array_equal(is_clipped, np.array([False, False, True]), strict=True)
    np.testing.assert_array_equal(error, np.float32([-0.25, -0.125, 36.5]), strict=True)
    assert execute("coded_bp", [0.75], [3.0], registry=registry, kernel=kernel) == 3


def test_compiled_casts_are_the_portable_ones():
    names = ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"]
    floats = np.array([*SPECIAL, 2.0**31, -(2.0**31) - 999, 2.0**63, 70000.5, 1 + 2**-11 + 2**-40])
    for source, dtype in [
        *itertools.product(["float32"], [*names, "float16", "bfloat16"]),
        *itertools.product(["float64"], ["int32", "uint64", "float16", "bfloat16"]),
        *itertools.product(["int32", "uint32"], ["int8", "int64", "bfloat16", "float32"]),
    ]:
        x = execute("cast", floats, dtype=source, kernel="portable")
        compiled, portable = (
            execute("cast", x, dtype=dtype, kernel=k) for k in ("cpu", "portable")
        )
        np.testing.assert_array_equal(
            compiled.astype(float), portable.astype(float), f"{source} {dtype}"
        )


def test_a_formula_calls_others_and_keeps_their_derivatives(registry):
    rounded = opsreg.elementwise(
        lambda x: f.rint(x), name="rounded", derivative=lambda x: 1, registry=registry
    )

    @opsreg.elementwise(registry=registry)
    def outer(x, slope=0.25):
        return ops.lrelu(rounded(3 * x), alpha=slope)

    assert outer([-1.1, 0.6]).tolist() == [-0.75, 2]
    assert execute("outer_bp", [-1.1, 0.6], [1, 1], registry=registry).tolist() == [0.75, 3]


@KERNELS
def test_celu_with_an_infinite_alpha_is_its_limit(kernel):
    assert execute("celu", [-3.0, 2.0], alpha=np.inf, kernel=kernel).tolist() == [-3, 2]
    assert execute("celu_bp", [-3.0], [2.0], alpha=np.inf, kernel=kernel) == 2


@pytest.mark.parametrize(
    "result",
    [
        None,
        [(3, 1)],
        {"y": (2,)},
        {"z": (3, 1)},
        {"y": "3"},
        {"y": (1, 3, 1)},
        {"y": (3,)},
        {"x": (6,)},
    ],
)
def test_a_bad_alignment_is_named(result, registry):
    op = opsreg.elementwise(lambda x, y: x * y, name="f", align=lambda: result, registry=registry)
    with pytest.raises(opsreg.OpError, match=r"^f: align: "):
        op(np.ones((3, 2)), np.ones(3))
