"""Repeated layers are planned once for a new size, unless that size tells them apart."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opsreg import OpError, Session
from opsreg.graph import Builder
from opsreg.graph.runtime.plan import Planner

LAYERS, LONGEST = 12, 20


def layered():
    """The later layers see at most LONGEST rows. The last node needs as many rows as `other`."""
    g = Builder()
    x, other = g.input("x", ("N", 4)), g.input("other", ("M", 4))
    for layer in range(LAYERS):
        x = x[:LONGEST] if layer == LAYERS // 2 else x
        x = g.reshape(g.transpose(x), g.shape_of(x))
    return g.build(y=g.add(x, other, name="last"), z=g.reshape(other, g.shape_of(other)))


def check(session, rows, others):
    x, other = np.arange(rows * 4, dtype="f").reshape(-1, 4), np.ones((others, 4), "f")
    results = session.run({"x": x, "other": other})
    for layer in range(LAYERS):
        x = x[:LONGEST] if layer == LAYERS // 2 else x
        x = x.T.reshape(x.shape)
    assert_array_equal(results["y"], x + other, strict=True)
    assert_array_equal(results["z"], other, strict=True)


def test_a_new_size_walks_only_the_first_of_like_layers(monkeypatch):
    session, walked, follow = Session(layered()), [], Planner._follow
    monkeypatch.setattr(
        Planner, "_follow", lambda *given: walked.append(len(given[1])) or follow(*given)
    )
    for rows in range(5, 14):
        check(session, rows, 1)
    assert max(walked[-4:]) < walked[0] / 3


@pytest.mark.parametrize(
    ("rows", "others"), [(LONGEST + 7, 1), (LONGEST + 7, LONGEST), (14, 14), (1, 3), (4, 1), (0, 1)]
)
def test_a_size_may_tell_the_layers_apart_or_reach_other_nodes(rows, others):
    session = Session(layered())
    for usual in range(5, 12):
        check(session, usual, 1)
    check(session, rows, others)
    check(session, 15, 1)


def test_an_error_names_its_node_and_spoils_no_later_size():
    session, draw = Session(layered()), random.Random(0)
    for rows in range(5, 12):
        check(session, rows, rows)
    with pytest.raises(OpError, match="node 'last'"):
        check(session, 13, 14)
    for rows in sorted(draw.sample(range(2, 60), 40)):
        check(session, rows, draw.choice([1, 1, 1, min(rows, LONGEST)]))
