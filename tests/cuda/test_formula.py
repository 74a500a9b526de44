"""The kernel that every formula gets."""

import numpy as np
import pytest

import opsreg
from opsreg.core.dtypes import FLOATS

from .emulation import STATE
from .support import LAYOUTS, activity, assert_close, assert_matches_cpu, normal, upload

EDGES = [0, -0.0, 1e-30, -1e-30, 1e-40, 20, -20, -90, 100, 1e30, -1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", FLOATS.names)
@pytest.mark.parametrize("op", ["elu", "gelu", "softplus", "tanh", "swish"])
def test_each_element_is_accurate_tails_included(op, dtype):
    with np.errstate(over="ignore"):
        x = np.concatenate([normal(5000, dtype), np.array(EDGES).astype(normal(1, dtype).dtype)])
    got = opsreg.execute(op, upload(x), kernel="cuda").get().astype(float)
    want = opsreg.execute(op, x, kernel="portable").astype(float)
    # The condition number reaches x * x, in gelu's lower tail.
    relative = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2e-5, "float64": 4e-14}[dtype]
    smallest = {"float16": 2**-24, "bfloat16": 2**-133}.get(dtype, 2**-146)
    np.testing.assert_allclose(got, want, relative, smallest)


@pytest.mark.parametrize("op", ["elu", "gelu", "softplus", "tanh", "swish"])
def test_float32_has_the_bits_of_the_compiled_cpu_kernel(op):
    x = np.concatenate([normal(5000), np.array(EDGES, np.float32)])
    expected = opsreg.execute(op, x, kernel="cpu")
    np.testing.assert_array_equal(opsreg.execute(op, upload(x)).get(), expected)


@pytest.mark.parametrize("size", [1, 3, 2047, 2048, 2049, 4096, 10_001])
def test_sizes_around_a_block(size):
    assert_matches_cpu("lrelu_bp", normal(size), normal(size, seed=1), alpha=-0.5)


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", ["dense", "fortran", "reversed"])
def test_any_layout_is_one_launch_without_waiting(first, second):
    x, g = normal((7, 11, 61)), normal((7, 11, 61), seed=1)
    assert_matches_cpu("lrelu_bp", x, g, layouts=(first, second), alpha=0.3)
    x, g = upload(x, first), upload(g, second)
    assert activity(lambda: opsreg.execute("lrelu_bp", x, g)) == (1, False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_of_any_layout(layout):
    x, out = normal((70, 64)), upload(normal((70, 64), seed=1), layout)
    assert opsreg.execute("lrelu", upload(x), out=out) is out
    assert_close(out, opsreg.execute("lrelu", x, kernel="portable"))


def test_more_loops_than_usual():
    x = normal((2, 3, 2, 3, 2, 3, 2, 3))
    assert_matches_cpu("lrelu_bp", x, -x, layouts=("dense", "fortran"))


def test_mixed_dtypes():
    x, alpha = normal((3, 40, 24), "float16"), normal((40, 1), "float64")
    assert_matches_cpu("prelu", x, alpha, shared_axes=(2,))
    assert_matches_cpu("prelu_bp", x, alpha, normal(x.shape, "bfloat16", 1), shared_axes=(2,))


SHARINGS = [
    ((4, 3, 1024), (3, 1), (2,)),
    ((5, 3, 333), (3,), (2,)),
    ((300, 3, 16), (16,), (1,)),
    ((700, 7), (7,), ()),
    ((2, 40, 32), (40, 32), ()),
    ((1, 5, 6), (6, 5), ()),
    ((3, 4, 5, 6), (4, 6), (2,)),
    ((90, 500), (), (1,)),
    ((1, 1), (), ()),
    ((0, 3), (3,), ()),
]


@pytest.fixture(params=["forwards", "backwards"])
def either_thread_order(request, monkeypatch):
    monkeypatch.setattr(STATE, "backwards", request.param == "backwards")


@pytest.mark.usefixtures("either_thread_order")
@pytest.mark.parametrize(("shape", "alpha_shape", "shared_axes"), SHARINGS)
def test_prelu_and_its_sums(shape, alpha_shape, shared_axes):
    x, alpha, g = normal(shape), normal(alpha_shape, seed=1), normal(shape, seed=2)
    assert_matches_cpu("prelu", x, alpha, shared_axes=shared_axes)
    assert_matches_cpu("prelu_bp", x, alpha, g, shared_axes=shared_axes, slack=2)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [*((dtype, "dense") for dtype in FLOATS.names), *(("float32", each) for each in LAYOUTS)],
)
def test_prelu_bp_of_short_lines_is_one_launch(dtype, layout):
    x, alpha, g = normal((4, 6, 64), dtype), normal(6, dtype, 1), normal((4, 6, 64), dtype, 2)
    assert_matches_cpu("prelu_bp", x, alpha, g, layouts=(layout,), shared_axes=(2,), slack=2)
    arrays = [upload(each, layout) for each in (x, alpha, g)]
    assert activity(lambda: opsreg.execute("prelu_bp", *arrays, shared_axes=(2,))) == (1, False)


def test_sums_go_into_a_strided_out_while_dx_overwrites_g():
    x, alpha, g = normal((4, 6, 8)), normal((6, 8), seed=1), normal((4, 6, 8), seed=2)
    outs = upload(g), upload(alpha, "fortran")
    opsreg.execute("prelu_bp", upload(x), upload(alpha), outs[0], out=outs)
    assert_close(outs, opsreg.execute("prelu_bp", x, alpha, g, kernel="portable"))


def test_a_users_formula_with_two_broadcast_inputs():
    registry = opsreg.Registry()

    @opsreg.elementwise(registry=registry)
    def blend(a, b, *, weight=0.25):
        return weight * a * b + opsreg.formula.log1p(b * b)

    a, b, g = normal((9, 1)), normal((1, 12), seed=1), normal((9, 12), seed=2)
    assert_matches_cpu("blend", a, b, registry=registry)
    assert_matches_cpu("blend_bp", a, b, g, registry=registry, slack=2)


def test_a_long_16_bit_sum_is_wide():
    x = np.full((3000, 1), -1, normal(1, "bfloat16").dtype)
    _, dalpha = opsreg.execute("prelu_bp", upload(x), upload(x[0]), upload(x))
    assert float(dalpha.get()[0]) == 3008  # the bfloat16 nearest to 3000


def test_offsets_past_32_bits(cupy, monkeypatch):
    """The 64-bit kernels on small data, which is all that the emulation can hold."""
    monkeypatch.setattr("opsreg.kernels.cuda.walks.LARGEST_32_BIT", 0)
    x, alpha = normal((5, 3, 211)), normal(3, seed=1)
    assert_matches_cpu("prelu", x, alpha, shared_axes=(2,), registry=opsreg.Registry())
    assert_matches_cpu("prelu_bp", x, alpha, -x, shared_axes=(2,), registry=opsreg.Registry())
