import tracemalloc
from functools import partial

import numpy as np
import pytest
from opsreg.kernels.portable import pieces

from opsreg import execute
from tests.autograd import assert_keeps_the_memory_bound, assert_matches_autograd, seeds, torch
from tests.draws import Draw


def random_einsum(draw):
    """With diagonals, ellipses of several ranks, and axes of 0 and of 1 that broadcast."""
    sizes = dict(zip("abcdE", draw.integers(2, 4, 5), strict=True))
    sizes["E"] = draw.one_of(0, 1, 2, 3)
    terms, shapes = [], []
    for _ in range(draw.integers(1, 4)):
        own = {label: draw.one_of(1, size, size, size) for label, size in sizes.items()}
        labels = [draw.one_of(*sizes) for _ in range(draw.integers(0, 3))]
        cut, spare = draw.integers(0, len(labels)), draw.one_of(None, None, (), (3,), (2, 1))
        terms.append("".join([*labels[:cut], "" if spare is None else "...", *labels[cut:]]))
        shape = [own[label] for label in labels]
        shapes.append((*shape[:cut], *(spare or ()), *shape[cut:]))
    equation = ",".join(terms)
    kept = [label for label in sizes if label in equation and draw.flag()]
    output = "->" + "".join(draw.rng.permutation([*kept, "..."]))
    return equation + draw.one_of("", output, output), shapes


@pytest.mark.parametrize("seed", seeds(40, 150))
def test_einsum(seed):
    equation, shapes = random_einsum(Draw(seed))
    assert_matches_autograd("einsum", partial(torch().einsum, equation), *shapes, equation=equation)


def test_einsum_of_terms_that_no_product_of_two_would_shrink():
    equation, shapes = "ai,bi,ci,abc->", [(5, 9), (5, 9), (5, 9), (5, 5, 5)]
    assert_matches_autograd("einsum", partial(torch().einsum, equation), *shapes, equation=equation)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(4, 128, 128)] * 2),
        ("ij,kj->ki", [(256, 256)] * 2),
        ("bqhd,bkhd->bhqk", [(2, 64, 4, 128)] * 2),
        ("...j,jk->...k", [(4, 64, 256), (256, 256)]),
    ],
)
def test_einsum_copies_no_operand_that_the_blas_can_read(equation, shapes):
    a, b = (np.ones(shape) for shape in shapes)
    execute("einsum", a, b, equation=equation)
    tracemalloc.start()
    y = execute("einsum", a, b, equation=equation)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.flags.c_contiguous
    assert peak < y.nbytes + a.nbytes // 8


@pytest.mark.parametrize("seed", range(8))
def test_grouped_matmul(seed, monkeypatch):
    draw = Draw(seed)
    monkeypatch.setitem(pieces.SCRATCH_ELEMENTS, "numpy", draw.one_of(2, 2**19))
    flag, groups = bool(seed % 2), np.array(draw.integers(0, 2, (5, 3)))

    def peer(x, weights, groups, bias):
        y = (x[:, None, None] @ (weights.mT if flag else weights)[groups])[:, :, 0]
        return y if bias is None else y + bias[groups]

    inputs = (5, 3), (4, 2, 3) if flag else (4, 3, 2), groups, draw.maybe((4, 2))
    assert_matches_autograd("grouped_matmul", peer, *inputs, transpose_weights=flag)


@pytest.mark.slow
def test_grouped_matmul_keeps_the_memory_bound():
    x, groups = np.ones((100, 2000)), np.zeros((100, 100), int)
    assert_keeps_the_memory_bound("grouped_matmul", x, np.ones((1, 2000, 1)), groups)


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 3, 3, 3)])
def test_matrix_determinant(shape):
    assert_matches_autograd("matrix_determinant", torch().linalg.det, shape)


def test_a_singular_matrix_has_its_cofactors_for_a_gradient():
    x = np.stack([np.arange(9.0).reshape(3, 3), np.ones((3, 3)), np.diag([2, 0, -3]), np.eye(3)])
    expected = np.zeros_like(x)
    for m, i, j in np.ndindex(x.shape):
        (a, b), (c, d) = np.delete(np.delete(x[m], i, 0), j, 1)
        expected[m, i, j] = (-1) ** (i + j) * (a * d - b * c)
    np.testing.assert_allclose(
        execute("matrix_determinant_bp", x, np.ones(4)), expected, atol=1e-12
    )
    assert execute("matrix_determinant_bp", [[0.0]], 2.0).item() == 2


def test_cofactors_outlast_a_determinant_that_underflows():
    dx = execute("matrix_determinant_bp", np.diag([1e-200, 2e-200]), 1.0)
    np.testing.assert_allclose(dx, np.diag([2e-200, 1e-200]), rtol=1e-12)
