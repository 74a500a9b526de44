"""What a Session carries from one run to the next: its plans and its buffers."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opsreg
from opsreg.graph import Builder
from opsreg.graph.runtime.context import Runtime
from tests.helpers import normal


def two_branches():
    """Positions are folded into a plan while they are few, and computed when they are many."""
    g = Builder()
    a, b = g.input("a", (None,)), g.input("b", (None, 3))
    count = g.gather(g.shape_of(a), 0)
    positions = g.range(np.int64(0), count, np.int64(1)).astype("float32")
    return g.build(
        y=g.concat(a * positions, a, axis=0), z=g.cumsum(b, axis=0), w=g.reshape(a, (2, -1))
    )


def test_any_order_of_shapes_gives_the_same_results():
    session = opsreg.Session(two_branches())
    for length, rows in [(4, 1), (6, 1), (6, 2), (2000, 2), (5, 2), (2002, 3), (0, 3), (8, 1)]:
        a, b = normal((length,)), normal((rows, 3))
        if length % 2:
            with pytest.raises(opsreg.OpError, match="reshape"):
                session.run({"a": a, "b": b})
            continue
        results = session.run({"a": a, "b": b})
        assert_array_equal(results["y"], [*a * np.arange(length, dtype="f4"), *a])
        assert_allclose(results["z"], b.cumsum(0), 1e-5)
        assert results["w"].shape == (2, length // 2)


def test_a_new_shape_is_planned_only_where_it_reaches(monkeypatch):
    session, a = opsreg.Session(two_branches()), normal((4,))
    session.run({"a": a, "b": normal((2, 3))})
    bound, bind = [], Runtime.bind
    monkeypatch.setattr(
        Runtime, "bind", lambda s, op, *a, **k: bound.append(op.name) or bind(s, op, *a, **k)
    )
    session.run({"a": a, "b": normal((5, 3))})
    assert bound == ["cumsum"]


def test_like_nodes_whose_shapes_depend_on_data_are_bound_once(monkeypatch):
    g = Builder()
    y = g.range(np.int64(0), g.input("count", (), "int64"), np.int64(1))
    session = opsreg.Session(g.build(y=g.cumsum(g.cumsum(g.cumsum(y)))))
    session.run({"count": 3})
    bound, bind = [], Runtime.bind
    monkeypatch.setattr(
        Runtime, "bind", lambda s, op, *a, **k: bound.append(op.name) or bind(s, op, *a, **k)
    )
    assert_array_equal(session.run({"count": 5})["y"], [0, 1, 5, 15, 35])
    assert bound == ["range", "cumsum"]


def chain(last):
    g = Builder()
    y, weights = g.input("x", (None, 64)), normal((64, 64)) / 8
    for _ in range(4):
        y = g.tanh(y @ weights)
    return opsreg.Session(g.build(y=last(g, y)))


def test_a_later_run_allocates_no_intermediate_value():
    session, x = chain(lambda g, y: g.reduce_sum(y)), normal((4096, 64))
    session.run({"x": x})
    tracemalloc.start()
    session.run({"x": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("last", [lambda g, y: y, lambda g, y: y[:3000], lambda g, y: y.T])
def test_results_and_what_a_hook_keeps_outlive_later_runs(last):
    session, x, kept = chain(last), normal((4096, 64)), []
    kept.append(session.run({"x": x})["y"])
    session.run({"x": x}, hook=lambda node, inputs, outputs: kept.append(outputs[0][1:]))
    copies = [each.copy() for each in kept]
    for _ in range(2):
        session.run({"x": -x})
    for each, copy in zip(kept, copies, strict=True):
        assert_array_equal(each, copy)


def test_buffers_shrink_with_the_runs():
    session = chain(lambda g, y: g.reduce_sum(y))
    session.run({"x": normal((8, 64))})
    tracemalloc.start()
    for rows in (40_000, 400):
        session.run({"x": np.zeros((rows, 64), "float32")})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 40_000 * 64 * 4 / 2
