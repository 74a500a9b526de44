"""A Session that has run many times, on other data and sizes, gives what a plain one does."""

import math

import numpy as np
import pytest
from opsreg.kernels.cpu.threads.program import Program

import opsreg
from opsreg import OpError, Session
from opsreg.core import buffers
from opsreg.core.opdef import as_tuple
from opsreg.graph import Builder
from opsreg.graph.runtime.plan import RUNS_BEFORE_RECORDING
from tests.helpers import normal
from tests.onnx.support import assert_same, node_cases, without_shapes
from tests.sample_calls import calls

RUNS = RUNS_BEFORE_RECORDING + 3
MOST_ELEMENTS = 2**16


@pytest.fixture(autouse=True)
def _programs_run(monkeypatch):
    """Each arena starts as NaN, so that a job which reads stale memory shows."""
    launched, launch = [], Program._launch
    monkeypatch.setattr(buffers, "scratch", lambda words: np.full(words, -1, np.int64))
    monkeypatch.setattr(Program, "_launch", lambda *given: launched.append(0) or launch(*given))
    yield
    assert launched


def outcome(session, feeds):
    """None if it refuses."""
    try:
        return list(session.run(feeds).values())
    except OpError:
        return None


def assert_runs_agree(name, graph, runs):
    session, plain = (Session(graph, optimize=x, max_tensor_bytes=2**23) for x in (True, False))
    pairs = [(outcome(session, feeds), outcome(plain, feeds)) for feeds in runs]
    for results, expected in pairs:  # only now, in case a run has written over an earlier result
        try:
            assert_same(results, expected, rtol=2e-3, atol=2e-3)
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


def redrawn(feeds, random):
    """Their own elements in other places. Sizes that were equal stay equal."""
    shape = next(iter(feeds.values())).shape or (1,)
    first, last = shape[0], shape[-1]
    lasting = [{}, {first: 67 * first}]
    passing = [{first: 7 * first}, {first: 1}, {first: 0}, {last: 13 * last}, {last: first}]
    for sizes in [each for each in lasting for _ in range(RUNS)] + passing:
        shapes = {name: [sizes.get(n, n) for n in x.shape] for name, x in feeds.items()}
        if max(map(math.prod, shapes.values())) <= MOST_ELEMENTS:
            yield {
                name: np.asarray(random.choice(x.ravel(), shapes[name])) if x.size else x
                for name, x in feeds.items()
            }


def open_graph(op, arrays, attributes):
    """Host inputs are constants, and the rest is fed."""
    g, feeds, operands = Builder(), {}, []
    for n, (part, x) in enumerate(zip(op.input_slots(len(arrays)), arrays, strict=True)):
        if x is not None and not part.host:
            feeds[f"x{n}"] = x = np.asarray(x)
            x = g.input(f"x{n}", (None,) * x.ndim, x.dtype)
        operands.append(x)
    return g.build(*as_tuple(g.op(op, *operands, **attributes))), feeds


@pytest.mark.slow
def test_every_op_follows_its_data_and_sizes():
    random = np.random.default_rng(0)
    for op in opsreg.list_ops():
        # The number of unstack's outputs depends on a size.
        if op.random or op.gradient_of or op.reads_out or op.name == "unstack":
            continue
        for arrays, attributes in list(calls(op, "float32"))[:2]:
            graph, feeds = open_graph(op, arrays, attributes)
            if feeds:
                assert_runs_agree(op.name, graph, redrawn(feeds, random))


def shuffled(x, random):
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "fb":
        return x
    return random.permutation(x.ravel()).reshape(x.shape)


@pytest.mark.slow
def test_the_node_cases_follow_their_data():
    random = np.random.default_rng(0)
    for name, case in node_cases().items():
        if any(word in name for word in ("_expanded", "cast", "bernoulli", "dropout", "random")):
            continue
        model = without_shapes(case.model)
        feeds = [*zip((x.name for x in model.graph.input), case.data_sets[0][0], strict=False)]
        runs = ({key: shuffled(x, random) for key, x in feeds} for _ in range(RUNS))
        assert_runs_agree(name, opsreg.onnx.load(model), runs)


def test_a_host_input_that_changes_after_a_recording_is_obeyed():
    g = Builder()
    x, pads = g.input("x", ("N", 4)), g.input("pads", (4,), "int64")
    session = Session(g.build(y=g.pad(x + 1, pads) + 1))
    for seed, (before, after) in enumerate([(1, 0)] * RUNS + [(0, 1)]):
        given = normal((3, 4), seed=seed)
        y = session.run({"x": given, "pads": np.array([before, 0, after, 0])})["y"]
        assert_same(y, np.pad(given + 1, [(before, after), (0, 0)]) + 1)


def test_one_array_fed_twice_is_not_taken_for_one_input():
    g, x, other = Builder(), normal((3, 4)), normal((3, 4), seed=1)
    session = Session(g.build(y=g.input("a", ("N", 4)) + g.input("b", ("N", 4))))
    for b in [x] * RUNS + [other]:
        assert_same(session.run({"a": x, "b": b})["y"], x + b)
