"""Einsum, grouped products and determinants."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg import OpError, TensorSpec, execute
from tests.onnx.support import assert_matches_onnxruntime

SIZES = {"a": 2, "b": 3, "B": 1, "c": 2, "D": 3}


@pytest.mark.parametrize("seed", range(25))
def test_einsum_is_the_sum_that_it_spells(seed):
    rng = np.random.default_rng(seed)
    terms = ["".join(rng.choice([*SIZES], rng.integers(4))) for _ in range(rng.integers(1, 4))]
    letters, equation = "".join(terms), ",".join(terms)
    labels = sorted(set(letters))
    output = [label for label in labels if letters.count(label) == 1]
    if rng.random() < 0.6:
        output = rng.permutation(labels)[: rng.integers(len(labels) + 1)].tolist()
        equation += " -> " + "".join(output)
    dtype = rng.choice(["f4", "i4"])
    xs = [rng.integers(-4, 5, [SIZES[label] for label in term]).astype(dtype) for term in terms]

    expected = np.zeros([SIZES[label] for label in output], dtype)
    for indices in itertools.product(*(range(SIZES[label]) for label in labels)):
        at = dict(zip(labels, indices, strict=True)).get
        factors = [x[tuple(map(at, term))] for x, term in zip(xs, terms, strict=True)]
        expected[tuple(map(at, output))] += np.prod(factors)
    assert_array_equal(execute("einsum", *xs, equation=equation), expected, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (1, 2, 4, 5)]),
        ("i...i", [(3, 2, 4, 3)]),
        ("bhqd,bhkd->bhqk", [(2, 2, 3, 4), (2, 2, 5, 4)]),
        ("j...,i...", [(2, 4), (3, 4)]),
    ],
)
def test_einsum_matches_onnxruntime(equation, shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape) for shape in shapes]
    assert_matches_onnxruntime("Einsum", *inputs, equation=equation)


def test_einsum_infers_named_sizes():
    specs = TensorSpec(("N", "T", 4), "f4"), TensorSpec((None, 5), "f8")
    assert opsreg.infer("einsum", *specs, equation="...k,kj") == TensorSpec(("N", "T", 5), "f8")


@pytest.mark.parametrize("equation", ["i1", "ij->ii", "i..j", "ij,j", "i", "ijk", "ii", "...i->i"])
def test_a_faulty_equation_is_refused(equation):
    with pytest.raises(OpError, match="einsum"):
        execute("einsum", np.ones((2, 3)), equation=equation)


@pytest.mark.parametrize("equation", ["ij->j", "ij,j->j", "ij,ij->j"])
def test_einsums_long_sums_are_wide(equation):
    x = np.full((200_000, 2), 0.1, "f4")
    others = [np.ones(x.shape[-len(term) :], "f4") for term in equation[:-3].split(",")[1:]]
    assert_allclose(execute("einsum", x, *others, equation=equation), 20_000, rtol=1e-4)


def test_grouped_matmul_multiplies_each_row_by_its_own_matrices():
    rng = np.random.default_rng(0)
    x, weights, bias = (rng.normal(size=shape) for shape in [(5, 3), (4, 3, 2), (4, 2)])
    groups = rng.integers(0, 4, (5, 2))
    expected = [
        [row @ weights[g] + bias[g] for g in own] for row, own in zip(x, groups, strict=True)
    ]
    assert_allclose(execute("grouped_matmul", x, weights, groups, bias), expected)
    y = execute("grouped_matmul", x, weights.mT, groups, bias, transpose_weights=True)
    assert_allclose(y, expected)


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_out_of_range_is_refused(group):
    with pytest.raises(OpError, match=f"groups: expected values from 0 to 1, got {group}"):
        execute("grouped_matmul", np.ones((1, 3)), np.ones((2, 3, 3)), [[0, group]])


def test_determinants():
    x = np.array(
        [[[1, 2], [3, 4]], [[0, 1], [1, 0]], [[1, 2], [2, 4]], [[np.nan, 0], [0, 1]]], "f2"
    )
    assert_array_equal(execute("matrix_determinant", x), [-2, -1, 0, np.nan])
    assert_array_equal(execute("matrix_determinant", np.ones((2, 0, 0))), [1, 1])
    assert_matches_onnxruntime("Det", np.random.default_rng(0).normal(size=(3, 4, 4)).astype("f4"))
