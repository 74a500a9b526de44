"""Formulas on rows of a few elements, and on every few elements of a row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opsreg import execute
from tests.helpers import normal

OTHERS = (2, "float32"), (4, "float32"), (3, "float64"), (4, "int32")
CASES = [(3, "float32"), *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)]


@pytest.mark.parametrize(("width", "dtype"), CASES)
def test_rows_of_a_few_elements(width, dtype, either_width):
    x = (8 * normal((3, 1501, width))).astype(dtype)
    column, row = x[..., :1].copy(), x[0, 0].copy()

    def call(*arguments, **attributes):
        return execute(*arguments, **attributes, kernel="cpu", registry=either_width)

    assert_array_equal(call("add", x, row), x + row)
    assert_array_equal(call("multiply", x, column), x * column)
    for axes in ((-1,), (1,), (0, 1)):
        assert_allclose(call("reduce_sum", x, axes=axes), x.sum(axes, float), 1e-6, 1e-9)
    assert_array_equal(call("reduce_max", x, axes=(-1,)), x.max(-1))
    expected = x - row
    assert_array_equal(call("subtract", x, row, out=x), expected)


def test_a_softmax_and_a_summed_gradient_over_three_columns():
    x, g, gain = normal((4001, 3)), normal((4001, 3), seed=1), normal(3)
    e = np.exp(x.astype(float))
    assert_allclose(execute("softmax", x, axis=-1), e / e.sum(-1, keepdims=True), 1e-5)
    dx, dgain = execute("multiply_bp", x, gain, g)
    assert_array_equal(dx, g * gain)
    assert_allclose(dgain, (g * x).sum(0, float), 1e-5)


@pytest.mark.parametrize(("step", "dtype"), CASES)
def test_what_lies_between_the_elements_is_left_alone(step, dtype, either_width):
    for length in (16, 37, 64):
        x = (8 * normal((600, length * step))).astype(dtype)
        y, expected = np.full_like(x, 7), np.full_like(x, 7)
        parts = x[:, ::step], x[:, step - 1 :: step]
        execute("subtract", *parts, out=y[:, 1::step], kernel="cpu", registry=either_width)
        expected[:, 1::step] = parts[0] - parts[1]
        assert_array_equal(y, expected)
