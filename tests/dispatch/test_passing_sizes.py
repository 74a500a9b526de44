"""Calls at sizes that never come again run from a recording, with no plan."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg import OpError, ops
from opsreg.dispatch import execution
from tests.helpers import normal

ROWS = [70, 71, 75, 90, 73, 200, 81, 1500, 97, 1400, 64, 102]


def norm(x, gain, *, epsilon=1e-5):
    return x / ((x * x).mean(-1, keepdims=True) + epsilon) ** 0.5 * gain


def loss(x, gain, *, epsilon=1e-5):
    return ((x * gain - epsilon) ** 2).mean()


def column_sums(x, gain, *, epsilon=1e-5):
    return (x * gain).sum(0) + epsilon


def layer(x, gain, *, epsilon=1e-5):
    return (x @ (gain[:, None] * gain) + epsilon)[:, :40] * x[:, 8:]


def transposed(x, gain, *, epsilon=1e-5):
    return x.T, (x * gain + epsilon).reshape((-1,))


FUNCTIONS = [norm, loss, column_sums, layer, transposed]
LAYOUTS = [np.asarray, np.asfortranarray, lambda x: x[::-1], lambda x: np.tile(x, 2)[:, ::2]]


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], execution.make_plan
    monkeypatch.setattr(execution, "make_plan", lambda *x: made.append(x) or make_plan(*x))
    return made


def several(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_are_right_and_later_calls_leave_them_alone(function, registry, plans):
    op, gain, calls = opsreg.define(function, registry=registry), normal(48), []
    for number, rows in enumerate(ROWS * 2):
        x = LAYOUTS[number % 4 * (number > len(ROWS))](normal((rows + number, 48)))
        epsilon = 0.1 * (number + 1)
        expected = several(function(x.astype(float), gain.astype(float), epsilon=epsilon))
        calls.append((x, several(op(x, gain, epsilon=epsilon)), expected))
        x[...] = np.nan
    for x, results, expected in calls:
        for y, wanted in zip(results, expected, strict=True):
            assert not np.shares_memory(x, y)
            assert_allclose(y, wanted, 1e-4, 1e-4 * abs(wanted).max())
    assert len([each for each in plans if each[0].op is op]) <= 6


def test_a_size_that_keeps_coming_gets_a_plan_and_the_same_bits(registry, plans):
    op, gain = opsreg.define(norm, registry=registry), normal(48)
    for rows in ROWS:
        op(normal((rows, 48)), gain)
    x, before = normal((83, 48)), len(plans)
    results = [op(x, gain)]
    assert len(plans) == before
    results += [op(x, gain) for _ in range(8)]
    assert len(plans) == before + 1
    for y in results:
        assert_array_equal(y, results[0])


def test_a_bad_call_is_refused_in_the_usual_words(registry):
    @opsreg.define(inputs=["x", opsreg.Input("rows", "int64")], registry=registry)
    def picked(x, rows):
        return ops.gather(x * 2, rows)

    for count in ROWS:
        assert_array_equal(picked(x := normal((count, 48)), np.array([3, 1, 2])), x[[3, 1, 2]] * 2)
    with pytest.raises(OpError, match=r"picked: .*indices"):
        picked(normal((99, 48)), np.array([3, 99, 2]))


def test_a_users_kernel_runs_once_a_call_as_soon_as_it_is_added(registry):
    op, calls = opsreg.define(lambda x: ops.tanh(x) + 1, name="shifted", registry=registry), []
    for rows in ROWS:
        op(normal((rows, 48)))
    opsreg.register_kernel("tanh", lambda x: calls.append(0) or x, name="none", registry=registry)
    for rows in ROWS:
        assert_array_equal(op(x := normal((rows + 1, 48))), x + 1)
    assert len(calls) == len(ROWS)


def test_a_recording_keeps_no_array_of_a_call(registry):
    op, gain, watched = opsreg.define(layer, registry=registry), normal(48), []
    for rows in ROWS:
        x = normal((rows, 48)).copy()
        watched += weakref.ref(x), weakref.ref(op(x, gain))
    del x
    gc.collect()
    assert not any(each() is not None for each in watched)


def test_large_intermediate_values_do_not_pile_up(registry):
    @opsreg.define(registry=registry)
    def deep(x):
        scores = x @ x.T
        for _ in range(12):
            scores = ops.cumsum(scores * 0.001, axis=0)
        return scores.sum(1)

    for rows in (140, 141, 142):
        deep(normal((rows, 8)))
    for rows in (800, 801):
        x = normal((rows, 8))
        tracemalloc.start()
        deep(x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 10 * rows * rows * x.itemsize


def test_a_step_may_read_a_count_that_follows_from_the_sizes(plans):
    for rows in ROWS:
        x = normal((rows + 7, 48))
        assert_allclose(ops.variance(x), x.astype(float).var(), 1e-5)
    assert len(plans) <= 3
