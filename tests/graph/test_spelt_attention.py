"""Attention that is spelt out as products and a softmax."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opsreg
from opsreg import ops
from opsreg.graph import Builder
from tests.helpers import normal


def session(*, is_safe=False, also_weights=False):
    g = Builder()
    q, k, v, mask = (g.input(name, (None,) * 4) for name in ("q", "k", "v", "mask"))
    weights = ops.softmax(q @ ops.transpose(k, perm=(0, 1, 3, 2)) / 3 + mask)
    weights = ops.select(ops.isnan(weights), 0, weights) if is_safe else weights
    return opsreg.Session(g.build(y=weights @ v, **({"weights": weights} if also_weights else {})))


def feeds(queries=200, keys=350, heads=2):
    shapes = {"q": (1, 2, queries, 9), "k": (1, heads, keys, 9), "v": (1, heads, keys, 5)}
    shapes["mask"] = (1, 1, queries, keys)
    return {name: normal(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def by_definition(q, k, v, mask, is_safe=False):
    with np.errstate(all="ignore"):
        scores = q.astype(float) @ k.swapaxes(2, 3) / 3 + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return (np.nan_to_num(weights) if is_safe else weights) @ v


@pytest.mark.parametrize("is_safe", [False, True])
def test_any_sizes_and_unusual_rows(is_safe):
    runner, blind, poisoned, by_query = session(is_safe=is_safe), feeds(), feeds(), feeds()
    blind["mask"][..., 7, :] = blind["mask"][..., 20:] = -np.inf
    poisoned["q"][0, 1, 3, 0] = np.nan
    by_query["mask"] = by_query["mask"][..., :1]
    for given in (feeds(), feeds(3, 4), feeds(heads=1), blind, poisoned, by_query):
        assert_allclose(runner.run(given)["y"], by_definition(**given, is_safe=is_safe), atol=1e-5)
    assert sum("matmul" in line.op for line in runner.profile(feeds())) == 1


def test_a_recorded_run_still_notices_an_unusual_row():
    runner, blind = session(), feeds()
    blind["mask"][..., 7, :] = -np.inf
    for given in (*[feeds()] * 6, blind, feeds()):
        assert_allclose(runner.run(given)["y"], by_definition(**given), atol=1e-5)


def test_the_scores_are_never_stored():
    runner, given = session(), feeds(3000, 3000)
    given["mask"] = given["mask"][:, :, :1]
    runner.run(feeds() | {"mask": feeds()["mask"][:, :, :1]})
    tracemalloc.start()
    runner.run(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * 3000


def test_weights_that_are_read_elsewhere_stay():
    results = session(also_weights=True).run(given := feeds())
    assert_allclose(results["weights"].sum(-1), 1, 1e-5)
    assert_allclose(results["y"], by_definition(**given), atol=1e-5)
