"""Sizes and float attributes in a definition: traced once, yet plain numbers to its function."""

import functools
import itertools
import json
import math
import numbers
import sys
from decimal import Decimal

import numpy as np
import pytest

import opsreg
from opsreg import Mismatch, OpError, TensorSpec, ops
from opsreg.graph import Builder
from opsreg.graph.definitions import sharing
from opsreg.graph.definitions.sizes import Size
from opsreg.graph.passes import PASSES, optimized
from opsreg.graph.runtime.context import Runtime
from tests.helpers import refused

THIS = sys.modules[__name__]  # a definition copies the variables that it uses, but not a module
traces = 0
SIZES = (3, 1, 8, 4, 2, 7)


def ramp(*shape, dtype="float64"):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def spec(*shape):
    return TensorSpec(shape, "float32")


def session_of(op, *shapes):
    g = Builder(registry=op.home)
    y = op(*(g.input(name, shape, "float64") for name, shape in zip("xw", shapes, strict=False)))
    return opsreg.Session(g.build(y=y, mean=ops.reduce_mean(y * 4) / 4))


def test_one_trace_and_one_optimised_graph_serve_every_size_and_number(registry, monkeypatch):
    @opsreg.define(registry=registry)
    def pooled(x, *, scale=0.5):
        THIS.traces += 1
        n, d = len(x), x.shape[1]
        pairs = ops.reshape(x * (1 - scale), (n, 2, d // 2))
        return ops.reduce_sum(pairs, axes=1)[: (n + 1) // 2] / n + ops.range(0, d // 2, 1) / d

    def check(n, d, scale):
        x, half = ramp(n, d), (n + 1) // 2
        sums = x[:half, : d // 2] + x[:half, d // 2 :]
        expected = sums * (1 - scale) / n + np.arange(d // 2) / d
        np.testing.assert_allclose(pooled(x, scale=scale), expected, rtol=1e-14)
        dx = opsreg.execute("pooled_bp", x, np.ones_like(expected), scale=scale, registry=registry)
        np.testing.assert_allclose(dx[:half], (1 - scale) / n, rtol=1e-14)
        assert not dx[half:].any()

    check(5, 6, 0.25)
    monkeypatch.setattr(THIS, "traces", 0)
    monkeypatch.setattr(sharing, "optimized", None)
    for n, d, scale in itertools.product((3, 4, 9), (4, 10), (0.1, 2.0)):
        check(n, d, scale)
    assert traces == 0


def test_a_float_attribute_reaches_other_ops_and_is_checked_each_time(registry, monkeypatch):
    @opsreg.define(registry=registry)
    def leaky(x, *, alpha=0.5, power=1.3):
        THIS.traces += 1
        gain = np.ones((), x.dtype)
        return ops.lrelu(x, alpha=alpha) + abs(x) ** power + ops.rms_norm(x, gain, epsilon=alpha)

    x = np.array([-2.0, 3.0])
    leaky(x)
    monkeypatch.setattr(THIS, "traces", 0)
    for alpha, power in ((0.1, 0.7), (0.3, 2.2)):
        expected = np.array([-2 * alpha, 3]) + abs(x) ** power + x / math.sqrt(6.5 + alpha)
        np.testing.assert_allclose(leaky(x, alpha=alpha, power=power), expected, rtol=1e-13)
    assert traces == 0
    with refused("leaky: ", "epsilon"):
        leaky(x, alpha=-1.0)


@functools.cache
def remembered_root(n):
    return n**0.5


def caught(n):
    try:
        return 1 / (n - 1)
    except ZeroDivisionError:
        return -5


def unused_and_caught(n):
    try:
        1 / (n - 4)
    except ZeroDivisionError:
        return 1
    return 2


def changed_in_place(n):
    positions = ops.range(0, n, 1)
    view = positions[:]
    positions += 2
    positions[0] = 7
    return view.sum()


@pytest.mark.parametrize(
    "number",
    [
        lambda n: n / 2,
        lambda n: -n // 3 + n % -2 + 2 ** (n - 3) + divmod(7, n)[1],
        lambda n: 5 if n > 3 else 7,
        lambda n: max(n, 4) * bool(n - 1) + (n in (2, 8)) + ((n == 3) is True),
        lambda n: n if isinstance(n, int) and isinstance(n, numbers.Integral) else 0,
        lambda n: isinstance(n / 1, float) + 2 * hasattr(n, "__len__") + 4 * np.isscalar(n),
        lambda n: n if type(n) is int else 0,
        lambda n: {3: 10, 4: 20}.get(n, 30) + len({n, 3}),
        lambda n: int(f"{n}{n:02d}" + str(n)) + len(repr((n * 4,))) + len("%d" % (n * 4)),  # noqa: UP031
        lambda n: sum(range(n)) + len([0] * n) + "abcdefghi".index("abcdefghi"[n]),
        lambda n: math.sqrt(n) + math.ceil(n / 3) + round(n / 3) + int(n / 2) + n.bit_length(),
        lambda n: np.arange(n).sum() + np.prod([n, 2]) + np.sqrt(n) + np.zeros((n, 2)).size,
        lambda n: (np.float32(0.1) * n + np.ones(1, "float32") / n)[0],
        lambda n: float(Decimal(n) / 8) + len(json.dumps([n * 4])),
        remembered_root,
        caught,
        unused_and_caught,
        changed_in_place,
    ],
)
def test_a_size_is_a_plain_integer_to_the_function(registry, number):
    op = opsreg.define(lambda x: x * number(x.shape[0]), name="op", registry=registry)
    for n in SIZES:
        assert op(np.ones(n)).tolist() == [number(n)] * n


def test_what_an_op_makes_of_sizes_is_a_numpy_array(registry):
    def table(n):
        positions = ops.range(0, n, 1)
        return np.sin(positions / n) * np.float32([0.5]) + (positions >= 2)

    op = opsreg.define(lambda x: x * table(ops.shape_of(x)[0]), name="op", registry=registry)
    for n in SIZES:
        np.testing.assert_array_equal(op(np.ones(n, "float32")), table(n), strict=True)


def test_a_function_may_catch_the_error_of_an_op(registry):
    @opsreg.define(registry=registry)
    def paired(x):
        try:
            return ops.reshape(x, (-1, 2))
        except OpError:
            return x[:, None]

    session = session_of(paired, ("N",))
    for n in SIZES:
        expected = (n, 1) if n % 2 else (n // 2, 2)
        assert paired(ramp(n)).shape == session.run({"x": ramp(n)})["y"].shape == expected


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_an_attribute_has_the_precision_of_a_literal(registry, dtype, kernel):
    op = opsreg.define(lambda x, *, a=1.0: x * a / a * a * 1e4, name="op", registry=registry)
    x = ramp(5, dtype=dtype)
    for a in (0.5, 0.1, 1e-8):
        expected = x.astype("float64") * a * 1e4
        np.testing.assert_allclose(op(x, a=a, kernel=kernel), expected, 3 * np.finfo(dtype).eps)


def in_heads(x):
    n, d = x.shape
    return ops.reshape(ops.reshape(x, (n * 2, -1)), (-1, d))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: ops.reshape(x, (*x.shape, 1)) / x.shape[0], ("N", 6, 1)),
        (lambda x: ops.reshape(ops.reshape(x, (-1,)), (-1, 6)), ("N", 6)),
        (lambda x: ops.reshape(ops.concat(x, x), (2, -1, 6)), (2, "N", 6)),
        (lambda x: ops.reshape(x * 2, ops.shape_of(x)), ("N", 6)),
        (lambda x: ops.range(0, x.shape[0], 1), ("N",)),
        (lambda x: ops.fill((3, x.shape[0]), 1.0), (3, "N")),
        (lambda x: x[::-1], ("N", 6)),
        (lambda x: x[: x.shape[0] // 2], (None, 6)),
        (lambda x: x[: min(x.shape[0], 5000)], (None, 6)),
        (lambda x: ops.range(0, 1 + x.shape[0] // 5000, 1), (None,)),
        (lambda x: x * 2 if x.shape[0] > 5000 else x, ("N", 6)),
        (lambda x: x[:, :2] if x.shape[0] == 7 else x, ("N", None)),
        (lambda x: np.ones((1, 6), "float32") if x.shape[0] == 1 else x, ("N", 6)),
        (in_heads, ("N", 6)),
        (lambda x: x / len(x) / math.sqrt(x.shape[0]) * float(max(x.shape[0], 1)), ("N", 6)),
        (lambda x: x[: int(x.shape[0])] * np.sin(np.arange(len(x), dtype="f"))[:, None], ("N", 6)),
        (lambda x: ops.concat(x, np.zeros((len(x), 2), x.dtype), axis=1), ("N", 8)),
    ],
)
def test_infer_keeps_what_can_be_proved_and_no_more(registry, function, shape):
    op = opsreg.define(function, name="op", registry=registry)
    assert opsreg.infer(op, spec("N", 6)).shape == shape
    assert opsreg.infer(op, spec(None, 6)).shape == tuple(None if n == "N" else n for n in shape)


def test_unnamed_sizes_are_not_taken_to_be_equal(registry):
    op = opsreg.define(lambda x, w: x[:, : 1 + (x.shape == w.shape)], name="op", registry=registry)
    assert opsreg.infer(op, spec("N", 6), spec("N", 6)).shape == ("N", 2)
    assert opsreg.infer(op, spec(None, 6), spec(None, 6)).shape == (None, None)


def swallowing(x):
    try:
        return x[: math.isqrt(x.shape[0])]
    except Exception:
        return x[:, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[None] if x.shape[0] == 7 else x,
        lambda x: x[:, : len(str(x.shape[0] * 3))],
        lambda x: x[:, : math.isqrt(x.shape[0])],
        swallowing,
    ],
)
def test_what_only_the_actual_sizes_decide_waits_for_them(registry, function):
    op = opsreg.define(function, name="op", registry=registry)
    with refused("op: ", "not fixed"):
        opsreg.infer(op, spec("N", 6))
    session = session_of(op, ("N", 6))
    for n in (2, 7):
        expected, found = function(ramp(n, 6)), session.run({"x": ramp(n, 6)})
        np.testing.assert_array_equal(found["y"], expected, strict=True)
        assert found["mean"] == pytest.approx(expected.mean())


def few_rows(x):
    """x has at most 2,048 rows."""
    if isinstance(x.shape[0], int) and x.shape[0] > 2048:
        raise Mismatch("x", "at most 2048 rows", x.shape[0])
    return x


def checked_in_the_body(x):
    few_rows(x)
    return x * 2


@pytest.mark.parametrize(
    "options",
    [
        {"constraints": [few_rows]},
        {"constraints": [lambda x: x.shape[0] != 3000]},
        {"constraints": [lambda x: (x.size or 0) < 10000]},
        {"infer": few_rows},
        {"function": checked_in_the_body},
    ],
)
def test_a_session_makes_a_check_once_the_size_is_known(registry, options):
    options = dict(options)
    function = options.pop("function", lambda x: x * 2)
    session = session_of(opsreg.define(function, name="op", registry=registry, **options), ("N", 4))
    assert session.run({"x": np.ones((5, 4))})["mean"] == 2
    with pytest.raises(OpError) as error:
        session.run({"x": np.ones((3000, 4))})
    assert error.value.op == "op"


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_check_that_no_open_size_can_fail_does_not_stop_fusion(name):
    g = Builder()
    x = g.input("x", ("N", "T", 8))
    graph = g.build(y=g.op(name, x + x, np.ones(8, "float32")))
    nodes = optimized(graph, [x.spec], Runtime(passes=tuple(PASSES))).nodes
    assert len(nodes) == 1


def test_attention_in_a_definition_is_still_one_step(registry, monkeypatch):
    graphs = []

    def noted(*arguments):
        graphs.append(optimized(*arguments))
        return graphs[-1]

    monkeypatch.setattr(sharing, "optimized", noted)

    @opsreg.define(registry=registry)
    def attend(q, k, v):
        return ops.softmax(q @ k / q.shape[-1] ** 0.5) @ v

    for n in (3, 5):
        q = ramp(n, 4, dtype="float32") / 20
        weights = np.exp(q @ q.T / 2)
        np.testing.assert_allclose(attend(q, q.T, q), weights / weights.sum(1)[:, None] @ q, 1e-5)
    assert [len(graph.nodes) for graph in graphs] == [1]


def test_a_constraint_that_remembers_its_last_shape_still_checks(registry):
    accepted = []

    def remembering(x):
        if x.shape not in accepted:
            few_rows(x)
            accepted[:] = [x.shape] if isinstance(x.shape[0], int) else []

    op = opsreg.define(lambda x: x * 2, name="op", registry=registry, constraints=[remembering])
    with refused("at most 2048 rows"):
        session_of(op, ("N", 4)).run({"x": np.ones((3000, 4))})


def test_a_kernel_added_later_is_used_at_a_size_that_shares_a_graph(registry):
    outer = opsreg.define(lambda x: ops.relu(x) + x, name="outer", registry=registry)
    assert outer(np.ones(2), kernel="cpu").tolist() == [2, 2]
    opsreg.register_kernel("relu", lambda x, **_: x * 10, name="tenfold", registry=registry)
    assert outer(np.ones(3), kernel="cpu").tolist() == [11] * 3


def test_sums_products_and_floor_divisions_are_simplified():
    n, m, two = Size.of("n"), Size.of("m"), Size.of(2)
    assert (n + m) * (n - m) == n * n - m * m
    assert (n * m * two + m * two) // m == (n + Size.of(1)) * two
    assert (n * two % two).constant == 0
    assert n // two * two != n and (n // two).is_natural
    assert (n - m) // two is None
