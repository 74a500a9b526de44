"""Slopes of the incomplete gamma and beta functions in float64, against mpmath's."""

import itertools

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opsreg import execute

SHAPES = [0.02, 0.7, 1.0, 3.0, 12.5, 30.0]


def slope(function, at):
    with mpmath.workdps(80):
        return float(mpmath.diff(function, at, h=mpmath.mpf(10) ** -20))


@pytest.mark.parametrize("a", SHAPES)
def test_igamma(a):
    x = np.array([1e-3, 0.4, a, a + 2.99, a + 3, 3 * a + 20])
    expected = [slope(lambda p, t=t: mpmath.gammainc(p, 0, t, regularized=True), a) for t in x]
    for name, sign in (("igamma_bp", 1), ("igammac_bp", -1)):
        da, _ = execute(name, np.full_like(x, a), x, np.ones_like(x))
        assert_allclose(sign * da, expected, rtol=1e-13 if a > 3 else 2e-14)


@pytest.mark.parametrize(("a", "b"), list(itertools.combinations(SHAPES[1:], 2)))
def test_betainc(a, b):
    def betainc(p, q, t):
        return mpmath.betainc(p, q, 0, t, regularized=True)

    x = np.array([0.01, 0.3, (a + 1) / (a + b + 2), 0.8])
    da, db, _ = execute("betainc_bp", np.full_like(x, a), np.full_like(x, b), x, np.ones_like(x))
    tolerance = 1e-13 if b > 3 else 1e-14
    assert_allclose(da, [slope(lambda p, t=t: betainc(p, b, t), a) for t in x], tolerance)
    assert_allclose(db, [slope(lambda q, t=t: betainc(a, q, t), b) for t in x], tolerance)
