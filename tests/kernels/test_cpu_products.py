"""The tuned matrix product, against plain float64 sums."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import opsreg
from opsreg.graph import Builder
from tests.helpers import assert_same, slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_near(actual, exact, terms):
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=1e-6 * (terms + 8))


@pytest.fixture
def registry(either_width):
    return either_width


def test_matmul_across_tiles_panels_and_blocks(registry):
    for rows, depth, columns in itertools.product(
        [1, 2, 6, 7, 139], [1, 5, 257, 600], [8, 33, 130]
    ):
        x, y = normal(rows, depth), normal(depth, columns, seed=1)
        z = opsreg.execute("matmul", x, y, kernel="cpu", registry=registry)
        assert_near(z, x.astype(float) @ y, depth)
        by_columns = opsreg.execute("matmul", x, y.copy("F"), kernel="cpu", registry=registry)
        assert_near(by_columns, x.astype(float) @ y, depth)
        g = Builder(registry=registry)
        in_panels = opsreg.Session(g.build(z=g.input("x", (None, depth)) @ y)).run({"x": x})["z"]
        assert_near(in_panels, x.astype(float) @ y, depth)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (normal(3, 7, 20), normal(20, 19)),
        (normal(7, 20), normal(3, 20, 19)),
        (normal(2, 1, 7, 20), normal(3, 20, 19)),
        (normal(2, 7, 3, 20).transpose(0, 2, 1, 3), normal(2, 19, 3, 20).transpose(0, 2, 3, 1)),
        (normal(14, 40)[::-2, ::2], normal(40, 19)[::-2]),
        (np.broadcast_to(normal(20), (7, 20)), np.broadcast_to(normal(20, 1), (20, 19))),
    ],
)
@pytest.mark.parametrize(("flip_x", "flip_y"), list(itertools.product([False, True], repeat=2)))
def test_matmul_batches_strides_and_flags(x, y, flip_x, flip_y):
    given = x.mT.copy() if flip_x else x, y.mT.copy() if flip_y else y
    flags = {"transpose_x": flip_x, "transpose_y": flip_y}
    z = opsreg.execute("matmul", *given, alpha=-0.5, kernel="cpu", **flags)
    assert_near(z, -0.5 * (x.astype(float) @ y), 20)


def test_a_nan_reaches_only_its_own_row_and_column():
    x, y = normal(7, 9), normal(9, 17)
    x[6, 8], y[0, 16] = np.nan, np.inf
    finite = np.isfinite(opsreg.execute("matmul", x, y, kernel="cpu"))
    assert finite[:6, :16].all()
    assert not (finite[6].any() or finite[:, 16].any())


def test_matmul_has_the_same_bits_on_any_number_of_threads(monkeypatch):
    x, y, results = normal(300, 300), normal(300, 300, seed=1), []
    for count in (1, 3):
        monkeypatch.setattr("opsreg.core.threads.count", count)
        results.append(opsreg.execute("matmul", x, y, kernel="cpu"))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_products_sum_in_float32_and_round_once(dtype, registry):
    """Small integers make the sums exact."""
    x, y, g = (
        (3 * normal(*shape)).round().astype(dtype) for shape in [(7, 600), (600, 70), (7, 70)]
    )
    exact = (x.astype(float) @ y.astype(float)).astype(dtype)
    for given in (y, y.copy("F")):
        assert_same(opsreg.execute("matmul", x, given, kernel="cpu", registry=registry), exact)
    b = Builder(registry=registry)
    session = opsreg.Session(b.build(z=b.input("x", (None, 600), dtype) @ b.constant(y)))
    assert_same(session.run({"x": x})["z"], exact)
    dx, dy = opsreg.execute("matmul_bp", x, y, g, kernel="cpu", registry=registry)
    assert_same(dx, (g.astype(float) @ y.astype(float).T).astype(dtype))
    assert_same(dy, (x.astype(float).T @ g.astype(float)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("order", "CF")
def test_a_few_rows_past_every_band(dtype, order, registry, monkeypatch):
    monkeypatch.setattr("opsreg.graph.runtime.plan.COPIED_BYTES", 0)
    for rows, depth, columns in [(1, 2100, 137), (3, 23, 4133), (4, 517, 9)]:
        x, y = normal(2, rows, depth), normal(2, depth, columns, seed=1).astype(dtype)
        g, stored = Builder(registry=registry), y if order == "C" else y.swapaxes(1, 2).copy()
        z = g.matmul(g.input("x", x.shape), stored, transpose_y=order == "F")
        assert_near(opsreg.Session(g.build(z=z)).run({"x": x})["z"], x.astype(float) @ y, depth)


def test_a_large_model_keeps_no_panels(monkeypatch):
    from opsreg.kernels.cpu.linalg import linalg

    packed, pack = [], linalg.in_panels
    monkeypatch.setattr(linalg, "in_panels", lambda b: packed.append(b.shape) or pack(b))
    x, y = normal(9, 300), normal(300, 70, seed=1)
    for limit, expected in [(y.nbytes - 1, []), (y.nbytes, [y.shape])]:
        monkeypatch.setattr("opsreg.graph.runtime.plan.COPIED_BYTES", limit)
        g = Builder()
        z = opsreg.Session(g.build(z=g.input("x", (None, 300)) @ y)).run({"x": x})["z"]
        assert_near(z, x.astype(float) @ y, 300)
        assert packed == expected


@pytest.mark.parametrize("bits", [4, *slow(2, 8)])
def test_packed_codes_across_groups_and_blocks(registry, bits):
    rng = np.random.default_rng(bits)
    cases = [(1, 32, 9, 16, None), (7, 601, 70, 32, "uint8"), (140, 1000, 33, 512, "float32")]
    for rows, depth, columns, length, zero_dtype in cases:
        groups, per_byte = -(-depth // length), 8 // bits
        codes = rng.integers(2**bits, size=(columns, groups, length))
        fields = codes.reshape(columns, groups, -1, per_byte) << np.arange(per_byte) * bits
        scales = normal(columns, groups) / 2**bits
        zeros = zero_dtype and rng.uniform(0, 2**bits, scales.shape).astype(zero_dtype)
        centred = codes - (2 ** (bits - 1) if zeros is None else zeros[..., None])
        weights = (centred * scales[..., None]).reshape(columns, -1)[:, :depth].T
        x, bias, g = normal(rows, depth), normal(columns, seed=1), Builder(registry=registry)
        operands = fields.sum(-1).astype("uint8"), scales, zeros
        y = g.matmul_low_bit(g.input("x", (None, depth)), *operands, bits=bits) + bias
        assert_near(
            opsreg.Session(g.build(y=y)).run({"x": x})["y"], x @ weights.astype(float) + bias, depth
        )


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_as_two_products(transposed):
    shapes = [((3, 270, 20), (20, 130)), ((2, 3, 9, 17), (2, 3, 17, 11)), ((9, 3), (2, 3, 10))]
    for x, y in ((normal(*a), normal(*b, seed=1)) for a, b in shapes):
        g, given = (
            normal(*(x @ y).shape, seed=2).astype(float),
            y.swapaxes(-1, -2) if transposed else y,
        )
        options = {"kernel": "cpu", "transpose_y": transposed, "alpha": 0.5}
        dx, dy = opsreg.execute("matmul_bp", x, given, g.astype("float32"), **options)
        by_x, by_y = g @ y.swapaxes(-1, -2) / 2, x.swapaxes(-1, -2) @ g / 2
        assert_near(dx, by_x.reshape(-1, *x.shape).sum(0), 130)
        assert_near(
            dy.swapaxes(-1, -2) if transposed else dy, by_y.reshape(-1, *y.shape).sum(0), 810
        )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqd,bkd->bqk", [(3, 50, 40), (3, 70, 40)]),
        ("dbq,kd->kqb", [(40, 3, 50), (70, 40)]),
        ("bd,bdk->bk", [(9, 200), (9, 200, 90)]),
        ("ij,jk,kl->li", [(60, 70), (70, 80), (80, 90)]),
    ],
)
def test_einsum_on_the_tuned_product(equation, shapes):
    xs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    exact = np.einsum(equation, *(x.astype(float) for x in xs), optimize=True)
    assert_near(opsreg.execute("einsum", *xs, equation=equation, kernel="cpu"), exact, 400)
