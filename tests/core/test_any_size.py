"""A recording gives what its function would, at every size, and refuses what it would."""

import random

import numpy as np
import pytest

import opsreg
from opsreg import OpError, TensorSpec, ops
from opsreg.core import any_size
from opsreg.dispatch.arrays import spec_of
from opsreg.dispatch.binding import arrange_inputs, bind_attributes
from opsreg.dispatch.validation import resolve
from opsreg.graph.definitions import sharing
from opsreg.graph.runtime.plan import Planner
from tests.helpers import assert_same, normal


def branching(shapes, numbers):
    (rows, columns), (scale,) = shapes[0], numbers
    if rows > 40 and not columns % 2:
        return [(rows * columns // 3, -columns), scale * rows]
    return max(rows, 20) - 1, round(rows / columns)


def catching(shapes, numbers):
    try:
        return 100 // (shapes[0][0] % 3)
    except ZeroDivisionError:
        return None


def hashing(shapes, numbers):
    return shapes[0][0] in {7, 9, 33}


def converting(shapes, numbers):
    return len(range(shapes[0][0] % 4)), repr(float(numbers[0])), f"{shapes[0][1] % 2}"


@pytest.mark.parametrize("function", [branching, catching, hashing, converting])
def test_it_gives_the_functions_result(function):
    cache, draw = {}, random.Random(0)
    for _ in range(300):
        given = [(draw.randrange(1, 60), draw.randrange(1, 9))], [draw.choice([0.0, -0.0, 1.5])]
        assert repr(any_size.replayed(cache, None, function, *given)) == repr(function(*given))


def test_the_function_runs_once_for_each_way_through_it():
    cache, calls = {}, []

    def counted(shapes, numbers):
        calls.append(None)
        return branching(shapes, numbers)

    for rows in range(10, 200):
        any_size.replayed(cache, None, counted, [(rows, 4)], [rows / 7])
    assert len(calls) == 4  # the first call, and then below 20, up to 40, and above


def outcome(op, specs, attributes):
    try:
        return resolve(op, specs, attributes).outputs
    except OpError as error:
        return str(error), error.constraint


def resized(op, sample, draw):
    """Most of its equal sizes stay equal."""
    sizes = {n: draw.choice([n, n, 2 * n, n + 1, draw.randrange(12)]) for n in range(2, 9)}
    arranged = arrange_inputs(op, sample.inputs)
    for part, given in zip(op.input_slots(len(arranged)), arranged, strict=True):
        if isinstance(given, tuple):
            dtype = "float32" if "float32" in part.dtypes else part.dtypes.names[0]
            yield TensorSpec([sizes.get(n, n) + (draw.random() < 0.03) for n in given], dtype)
        else:
            yield spec_of(part, given)


@pytest.mark.parametrize("count", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_every_op_accepts_and_refuses_as_it_does_unrecorded(count, monkeypatch):
    draw, calls = random.Random(0), []
    for op in opsreg.list_ops():
        for sample in [x for x in op.samples if x.violates is None][:count]:
            attributes = bind_attributes(op, sample.attributes)
            calls += [(op, [*resized(op, sample, draw)], attributes) for _ in range(8)]
    recorded = [outcome(*call) for call in calls]
    monkeypatch.setattr(any_size, "replayed", lambda cache, key, function, *given: function(*given))
    assert recorded == [outcome(*call) for call in calls]


def test_a_users_rule_sees_each_actual_size(registry):
    def even(x):
        return type(x.shape[0]) is not int or x.shape[0] % 2 == 0

    halved = opsreg.elementwise(
        lambda x: x / 2, name="halved", constraints=[even], registry=registry
    )
    outer = opsreg.define(lambda x: halved(x + 1) * 3, name="outer", registry=registry)
    for size in range(4, 30, 2):
        assert outer(np.ones(size, np.float32)).tolist() == [3] * size
    with pytest.raises(OpError, match="even"):
        outer(np.ones(31, np.float32))


def test_a_definition_follows_its_sizes_and_numbers(registry):
    @opsreg.define(registry=registry)
    def pooled(x, *, scale: float = 1.0):
        rows, columns = x.shape
        pairs = ops.reshape(x, (rows, columns // 2, 2)) * (scale / rows)
        return ops.reduce_sum(pairs, axes=-1) if rows > 9 or scale > 3 else -pairs

    for rows in range(3, 16):
        x, scale = np.arange(rows * 20, dtype=np.float32).reshape(rows, 20), 14 / rows
        pairs = x.reshape(rows, 10, 2) * (scale / rows)
        expected = pairs.sum(-1) if rows > 9 or scale > 3 else -pairs
        np.testing.assert_allclose(pooled(x, scale=scale), expected, rtol=1e-6)
    with pytest.raises(OpError, match="reshape"):
        pooled(np.ones((17, 21), np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_new_attribute_of_an_inner_op_is_not_optimised_again(dtype, registry, monkeypatch):
    def leaky(x, *, alpha: float = 0.5):
        kept = ops.lrelu(ops.reduce_sum(x * 3, axes=-1) - 1, alpha=alpha)
        return ops.rms_norm(kept, np.ones(5, x.dtype), epsilon=abs(alpha))

    op, x = opsreg.define(leaky, registry=registry), normal((4, 5, 3), dtype)
    first, graphs, optimized = op(x, alpha=0.25), [], sharing.optimized
    monkeypatch.setattr(sharing, "optimized", lambda *given: graphs.append(0) or optimized(*given))
    for alpha in (0.5, 0.75, -2.0, 3.0, 0.25 + 2**-40):
        sums = x.astype(float).sum(-1) * 3 - 1
        kept = np.where(sums < 0, sums * alpha, sums)
        expected = kept / np.sqrt((kept**2).mean(-1, keepdims=True) + abs(alpha))
        y = op(x, alpha=alpha)
        np.testing.assert_allclose(y, expected, atol=8 * np.finfo(dtype).eps)
    assert len(graphs) == 1
    assert_same(y, first)  # in float32 those two numbers are one
    with pytest.raises(OpError, match="alpha"):
        op(x, alpha=np.nan)


def test_layers_that_only_look_alike_keep_their_own_plans():
    """They have one op and one operand, and differ in a constant's shape, contents or place."""
    g, weights = opsreg.graph.Builder(), [normal((6, n), seed=n) for n in (6, 6, 9)]
    x = g.input("x", (None, 6))
    rows = g.shape_of(x)[:1]
    outputs = [x @ w for w in weights] + [g.reshape(x, np.array([-1, n])) for n in (2, 3)]
    outputs += [rows * 2, rows * 3, rows - 5, 5 - rows]
    session = opsreg.Session(g.build(**{f"y{at}": y for at, y in enumerate(outputs)}))
    for size in (4, 7, 1, 6, 9):
        data, count = normal((size, 6)), np.array([size])
        expected = [data @ w for w in weights] + [data.reshape(-1, n) for n in (2, 3)]
        expected += [count * 2, count * 3, count - 5, 5 - count]
        for y, wanted in zip(session.run({"x": data}).values(), expected, strict=True):
            np.testing.assert_allclose(y, wanted, atol=1e-5, strict=True)


def test_a_small_graph_keeps_the_plans_of_many_lengths(monkeypatch):
    g = opsreg.graph.Builder()
    session = opsreg.Session(g.build(y=g.tanh(g.input("x", (None,)))))
    feeds = [{"x": np.ones(size, np.float32)} for size in range(2, 202)]
    first = [session.run(each)["y"] for each in feeds]
    monkeypatch.setattr(Planner, "plan_for", pytest.fail)
    for each, y in zip(feeds, first, strict=True):
        assert_same(session.run(each)["y"], y)
